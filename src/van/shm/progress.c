#include "van/shm/progress.h"

#include "van/shm/close.h"
#include "van/shm/dial.h"
#include "van/shm/lending.h"
#include "van/shm/link.h"
#include "van/shm/listener.h"
#include "van/shm/receive.h"
#include "van/shm/send.h"
#include "van/shm/views.h"

#define PACKETS_PER_POLL 64

static void report_failure(struct shm_link *link) {
  shm_link_set_state(link, SHM_FAILED);
  link->endpoint->sink->failed(link->owner, failure_message(&link->failure), link->absent);
}

/* The frames that the peer sent before it changed a slot are delivered before that change. */
static enum shm_receipt read_packet(struct shm_link *link) {
  struct shm_packet packet;
  int fd;
  enum shm_receipt receipt = shm_link_read_packet(link, &packet, &fd);
  if (receipt == SHM_RECEIVED && packet.kind != SHM_PACKET_DOORBELL) {
    shm_receive_until(link, packet.position);
    shm_views_update(link, &packet, fd);
  }
  return receipt;
}

static void read_open_link(struct shm_link *link) {
  enum shm_receipt receipt = SHM_RECEIVED;
  for (int i = 0; i < PACKETS_PER_POLL && receipt == SHM_RECEIVED && link->state == SHM_OPEN; i++)
    receipt = read_packet(link);
  bool stopped = atomic_load(&link->theirs->stopped);
  if (receipt != SHM_HUNG_UP && !stopped)
    return;
  shm_receive_until(link, UINT64_MAX);
  shm_link_break(link, "%s %s", link->peer,
                 stopped ? "has closed the shm link" : "has died, or left its shm link unclosed");
}

static void check_lingering_link(struct shm_link *link) {
  if (!shm_link_peer_has_closed(link))
    return;
  const struct van_sink *sink = link->endpoint->sink;
  void *owner = link->owner;
  shm_close_now(link);
  sink->closed(owner);
}

static void continue_handshake(struct shm_link *link) {
  if (link->state == SHM_AWAITING_HELLO)
    shm_listener_read_hello(link);
  else
    shm_dial_continue(link);
}

void shm_progress_read_socket(struct shm_link *link) {
  if (link->state < SHM_OPEN)
    continue_handshake(link);
  else if (link->state == SHM_OPEN)
    read_open_link(link);
  else if (link->state == SHM_LINGERING)
    check_lingering_link(link);
}

void shm_progress_tick(struct shm_link *link, int64_t now) {
  if (link->state < SHM_OPEN) {
    continue_handshake(link);
    return;
  }
  if (link->owes_doorbell)
    shm_link_ring_doorbell(link);
  if (link->state == SHM_OPEN) {
    if (link->slots.transit == SHM_TRANSIT_OWED)
      shm_send_flush(&link->base);
    shm_lending_sweep(link, now);
  } else if (link->state == SHM_BROKEN) {
    report_failure(link);
  }
}
