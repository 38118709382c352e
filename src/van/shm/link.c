#include "van/shm/link.h"

#include "base/clock.h"
#include "van/shm/events.h"
#include "van/shm/packet.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#if defined(__SANITIZE_THREAD__) && !defined(__clang__) && __GNUC__ >= 11
#pragma GCC diagnostic ignored "-Wtsan" /* the fences order accesses of two processes */
#endif

void shm_link_set_state(struct shm_link *link, enum shm_state state) {
  struct shm_endpoint *endpoint = link->endpoint;
  endpoint->ungreeted_count -= link->state == SHM_AWAITING_HELLO;
  link->state = state;
  link->out.limit = state == SHM_OPEN ? SHM_RING_SIZE : 0; /* only an open link has room to send */
  switch (state) {
  case SHM_AWAITING_HELLO:
    endpoint->ungreeted_count++;
    break;
  case SHM_OPEN:
    list_append(&endpoint->busy, &link->poll_entry);
    break;
  case SHM_BROKEN:
    shm_events_schedule(endpoint, clock_now());
    break;
  case SHM_FAILED:
  case SHM_STOPPED:
    list_remove(&link->poll_entry);
    /* epoll always reports a hang-up. With EPOLLONESHOT it does so only once. */
    (void)shm_events_watch(endpoint, EPOLL_CTL_MOD, link->socket, EPOLLONESHOT, link);
    break;
  case SHM_LINGERING:
    link->owes_doorbell = false;
    (void)shm_events_watch(endpoint, EPOLL_CTL_MOD, link->socket, EPOLLRDHUP, link);
    break;
  default:
    break;
  }
}

pslite_status shm_link_create(struct shm_endpoint *endpoint, int socket, enum shm_state state,
                              struct shm_link **created, struct error *error) {
  struct shm_link *link = calloc(1, sizeof *link);
  if (!link) {
    close(socket);
    return FAIL_ERRNO(error, ENOMEM, "cannot make a shm link");
  }
  link->base.max_head = SHM_MAX_HEAD;
  link->endpoint = endpoint;
  link->socket = socket;
  link->shared_fd = -1;
  link->slots.next_sweep = NEVER;
  list_init(&link->poll_entry);
  list_append(&endpoint->links, &link->entry);
  shm_link_set_state(link, state);
  *created = link;
  return PSLITE_OK;
}

/* ---- Failing ---- */

void shm_link_break(struct shm_link *link, const char *format, ...) {
  if (link->state >= SHM_BROKEN)
    return;
  char reason[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  failure_record(&link->failure, PSLITE_SYSTEM, reason);
  shm_link_set_state(link, SHM_BROKEN);
}

void shm_link_reject(struct shm_link *link, const char *format, ...) {
  char violation[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(violation, sizeof violation, format, arguments);
  va_end(arguments);
  shm_link_break(link,
                 "%s broke the shm protocol: %s. It may run another version of pslite, or have "
                 "overwritten its own memory",
                 link->peer, violation);
}

/* ---- The socket ---- */

void shm_link_ring_doorbell(struct shm_link *link) {
  int number = shm_packet_send(link->socket, (struct shm_packet){.kind = SHM_PACKET_DOORBELL}, -1);
  /* A full socket needs no doorbell, because it wakes the peer, which then checks everything. */
  link->owes_doorbell = number && number != EAGAIN && !shm_packet_peer_gone(number);
  if (link->owes_doorbell)
    shm_events_retry_soon(link->endpoint);
}

static void fail_receiving(struct shm_link *link, int number) {
  struct error error = {0};
  (void)shm_packet_explain(number, &error);
  shm_link_break(link, "lost the shm link to %s: %s", link->peer, error.text);
}

enum shm_receipt shm_link_read_packet(struct shm_link *link, struct shm_packet *packet, int *fd) {
  enum shm_receipt receipt = shm_packet_receive(link->socket, packet, fd);
  if (receipt == SHM_GARBLED)
    shm_link_reject(link, "it sent a malformed packet");
  else if (receipt == SHM_RECEIVE_FAILED)
    fail_receiving(link, errno);
  if (receipt != SHM_RECEIVED || packet->kind == SHM_PACKET_DOORBELL ||
      packet->kind == SHM_PACKET_REGION || packet->kind == SHM_PACKET_RETIRE)
    return receipt;
  shm_link_reject(link, "it sent a packet of kind %u", (unsigned)packet->kind);
  if (*fd >= 0)
    close(*fd);
  *fd = -1;
  return SHM_GARBLED;
}

bool shm_link_peer_has_closed(const struct shm_link *link) {
  struct pollfd socket = {.fd = link->socket, .events = POLLRDHUP};
  return poll(&socket, 1, 0) == 1 && socket.revents & (POLLRDHUP | POLLHUP);
}

/* ---- Ending ---- */

bool shm_link_intact(struct van_link *base) {
  /* This pairs with the fence in shm_link_stop. A reader that saw a changed byte of a body also
   * sees the flag. */
  atomic_thread_fence(memory_order_acquire);
  return !atomic_load(&shm_link_of(base)->theirs->stopped);
}

/* This end stores `stopped` and then loads `reading`. The peer stores `reading` and then loads
 * `stopped`. So a peer that is not reading now will find the link stopped before it uses another
 * body. */
bool shm_link_peer_is_reading(struct van_link *base) {
  const struct shm_link *link = shm_link_of(base);
  return link->has_lent && atomic_load(&link->theirs->reading) && !shm_link_peer_has_closed(link);
}

bool shm_link_stop(struct van_link *base) {
  struct shm_link *link = shm_link_of(base);
  if (link->state == SHM_STOPPED)
    return true;
  shm_link_set_state(link, SHM_STOPPED);
  if (!link->shared)
    return true;
  atomic_store(&link->ours->stopped, 1);
  atomic_thread_fence(memory_order_seq_cst);
  if (link->shared_fd < 0)
    shm_link_ring_doorbell(link);
  return true;
}
