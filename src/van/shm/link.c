/* A link's life once it exists: the packets on its socket, its failure, and its end.
 *
 * Stopping and closing are told apart. A stop is a flag in shared memory and a doorbell; after it
 * the stopped end may still be reading what it was lent. A close shuts down the socket's sending
 * half, which the peer sees just as it would see a death. */
#include "van/shm/link.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#define PACKETS_PER_POLL 64
#define MAX_QUEUED_PACKETS 65536 /* far more than a socket's buffer holds */

#if defined(__SANITIZE_THREAD__) && !defined(__clang__) && __GNUC__ >= 11
#pragma GCC diagnostic ignored "-Wtsan" /* the fences order accesses of two processes */
#endif

pslite_status shm_link_create(struct shm_endpoint *endpoint, int socket, enum shm_state state,
                              struct shm_link **created, struct error *error) {
  struct shm_link *link = calloc(1, sizeof *link);
  if (!link) {
    close(socket);
    return FAIL_ERRNO(error, ENOMEM, "cannot make a shm link");
  }
  link->base.max_head = SHM_MAX_HEAD;
  link->state = state;
  link->endpoint = endpoint;
  link->socket = socket;
  link->shared_fd = -1;
  link->slots.next_sweep = NEVER;
  list_init(&link->poll_entry);
  list_append(&endpoint->links, &link->entry);
  *created = link;
  return PSLITE_OK;
}

static void release_memory(struct shm_link *link) {
  shm_views_unmap(link);
  free(link->views);
  free(link->slots.entries);
  if (link->shared)
    munmap(link->shared, sizeof *link->shared);
  if (link->shared_fd >= 0)
    close(link->shared_fd);
  link->views = NULL;
  link->slots.entries = NULL;
  link->shared = NULL;
  link->shared_fd = -1;
}

void shm_link_destroy(struct shm_link *link) {
  release_memory(link);
  /* A forked child may hold the socket too, and then closing it alone would do neither of these. */
  (void)shm_endpoint_watch(link->endpoint, EPOLL_CTL_DEL, link->socket, 0, NULL);
  shutdown(link->socket, SHUT_RDWR);
  close(link->socket);
  list_remove(&link->poll_entry);
  list_remove(&link->entry);
  failure_clear(&link->failure);
  free(link);
}

/* ---- Failing ---- */

void shm_link_break(struct shm_link *link) {
  if (link->state >= SHM_BROKEN)
    return;
  link->state = SHM_BROKEN;
  link->out.limit = 0;
  failure_record(&link->failure, PSLITE_SYSTEM, pslite_last_error());
  shm_endpoint_schedule(link->endpoint, clock_now());
}

void shm_link_reject(struct shm_link *link, const char *format, ...) {
  char offence[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(offence, sizeof offence, format, arguments);
  va_end(arguments);
  error_set(&thread_error,
            "%s broke the shm protocol: %s. It may run another version of pslite, or have "
            "overwritten its own memory",
            link->peer, offence);
  shm_link_break(link);
}

/* Stops polling it. A hang-up can't be masked, but this way it is reported once at most. */
static void silence(struct shm_link *link, enum shm_state state) {
  link->state = state;
  link->out.limit = 0;
  list_remove(&link->poll_entry);
  (void)shm_endpoint_watch(link->endpoint, EPOLL_CTL_MOD, link->socket, EPOLLONESHOT, link);
}

static void report_failure(struct shm_link *link) {
  silence(link, SHM_FAILED);
  const char *reason = link->failure.message ? link->failure.message : "a shm link failed";
  link->endpoint->sink->failed(link->owner, reason, link->absent);
}

/* ---- The socket ---- */

void shm_link_ring_doorbell(struct shm_link *link) {
  int number = shm_packet_send(link->socket, (struct shm_packet){.kind = SHM_PACKET_DOORBELL}, -1);
  /* A full socket is as good as a doorbell: the peer looks at everything once it has read it. */
  link->owes_doorbell = number && number != EAGAIN && !shm_packet_peer_gone(number);
  if (link->owes_doorbell)
    shm_endpoint_retry_soon(link->endpoint);
}

/* With `in_order`, the frames sent before a change of slot are delivered ahead of it. */
static enum shm_receipt read_packet(struct shm_link *link, bool in_order) {
  struct shm_packet packet;
  int fd;
  enum shm_receipt receipt = shm_packet_receive(link->socket, &packet, &fd);
  if (receipt == SHM_GARBLED) {
    shm_link_reject(link, "it sent a malformed packet");
  } else if (receipt == SHM_RECEIVE_FAILED) {
    error_set(&thread_error, "lost the shm link to %s: %s", link->peer, pslite_last_error());
    shm_link_break(link);
  } else if (receipt != SHM_RECEIVED || packet.kind == SHM_PACKET_DOORBELL) {
    return receipt;
  } else if (packet.kind == SHM_PACKET_REGION || packet.kind == SHM_PACKET_RETIRE) {
    if (in_order)
      shm_ring_deliver(link, packet.position);
    shm_views_update(link, &packet, fd);
  } else {
    shm_link_reject(link, "it sent a packet of kind %u", (unsigned)packet.kind);
  }
  if (fd >= 0)
    close(fd);
  return receipt;
}

/* A packet is sent before the first frame that needs it is published, so there is no waiting. */
bool shm_link_await_slot(struct shm_link *link, unsigned slot, uint16_t generation) {
  for (int i = 0; i < MAX_QUEUED_PACKETS; i++) {
    if (read_packet(link, false) != SHM_RECEIVED || link->state != SHM_OPEN)
      break;
    if (link->views[slot].generation == generation)
      return true;
  }
  shm_link_reject(link, "it lends from a region that it has not passed, in slot %u", slot);
  return false;
}

static void attend_open(struct shm_link *link) {
  enum shm_receipt receipt = SHM_RECEIVED;
  for (int i = 0; i < PACKETS_PER_POLL && receipt == SHM_RECEIVED && link->state == SHM_OPEN; i++)
    receipt = read_packet(link, true);
  bool stopped = atomic_load(&link->theirs->stopped);
  if (receipt != SHM_HUNG_UP && !stopped)
    return;
  shm_ring_deliver(link, UINT64_MAX);
  error_set(&thread_error, "%s %s", link->peer,
            stopped ? "has closed the shm link" : "has died, or left its shm link unclosed");
  shm_link_break(link);
}

static bool peer_has_closed(const struct shm_link *link) {
  struct pollfd socket = {.fd = link->socket, .events = POLLRDHUP};
  return poll(&socket, 1, 0) == 1 && socket.revents & (POLLRDHUP | POLLHUP);
}

static void attend_lingering(struct shm_link *link) {
  if (!peer_has_closed(link))
    return;
  const struct van_sink *sink = link->endpoint->sink;
  void *owner = link->owner;
  shm_link_destroy(link);
  sink->closed(owner);
}

void shm_link_attend(struct shm_link *link) {
  if (link->state < SHM_OPEN)
    shm_handshake(link);
  else if (link->state == SHM_OPEN)
    attend_open(link);
  else if (link->state == SHM_LINGERING)
    attend_lingering(link);
}

void shm_link_tick(struct shm_link *link, int64_t now) {
  if (link->state < SHM_OPEN) {
    shm_handshake(link);
    return;
  }
  if (link->owes_doorbell)
    shm_link_ring_doorbell(link);
  if (link->state == SHM_OPEN) {
    if (link->slots.transit == SHM_TRANSIT_OWED)
      shm_ring_flush(&link->base);
    shm_slots_sweep(link, now);
  } else if (link->state == SHM_BROKEN) {
    report_failure(link);
  }
}

/* ---- Ending ---- */

bool shm_link_intact(struct van_link *base) {
  /* Pairs with the fence in shm_link_stop: whoever read a changed byte then sees the flag. */
  atomic_thread_fence(memory_order_acquire);
  return !atomic_load(&shm_link_of(base)->theirs->stopped);
}

/* We store `stopped` and then load `reading`; the peer stores `reading` and then loads `stopped`.
 * So a peer that is not reading now will find the link stopped before it uses another body. */
bool shm_link_peer_is_reading(struct van_link *base) {
  const struct shm_link *link = shm_link_of(base);
  return link->has_lent && atomic_load(&link->theirs->reading) && !peer_has_closed(link);
}

bool shm_link_stop(struct van_link *base) {
  struct shm_link *link = shm_link_of(base);
  if (link->state == SHM_STOPPED)
    return true;
  silence(link, SHM_STOPPED);
  if (!link->shared)
    return true;
  atomic_store(&link->ours->stopped, 1);
  atomic_thread_fence(memory_order_seq_cst);
  if (link->shared_fd < 0)
    shm_link_ring_doorbell(link);
  return true;
}

bool shm_link_close(struct van_link *base) {
  struct shm_link *link = shm_link_of(base);
  if (!link->has_lent || peer_has_closed(link)) {
    shm_link_destroy(link);
    return true;
  }
  release_memory(link);
  shutdown(link->socket, SHUT_WR);
  link->state = SHM_LINGERING;
  link->owes_doorbell = false;
  (void)shm_endpoint_watch(link->endpoint, EPOLL_CTL_MOD, link->socket, EPOLLRDHUP, link);
  return false;
}
