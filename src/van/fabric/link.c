#include "van/fabric/link.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

struct fabric_link *fabric_link_create(struct fabric_endpoint *endpoint, int socket,
                                       const struct sockaddr *peer, enum fabric_link_state state) {
  struct fabric_link *link = calloc(1, sizeof *link);
  if (!link) {
    close(socket);
    errno = ENOMEM;
    return NULL;
  }
  link->base.max_head = VAN_MAX_HEAD;
  link->endpoint = endpoint;
  link->state = state;
  link->is_incoming = state != FABRIC_DIALING;
  link->socket = socket;
  link->peer.text = net_format(peer);
  list_init(&link->in_active);
  list_append(&endpoint->links, &link->in_links);
  randombytes_buf(&link->token, sizeof link->token);
  (void)setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  struct epoll_event event = {.events = link->is_incoming ? EPOLLIN : EPOLLOUT, .data.ptr = link};
  if (hash_table_put(&endpoint->links_by_token, link->token, (const void *)&link) &&
      epoll_ctl(endpoint->events, EPOLL_CTL_ADD, socket, &event) == 0)
    return link;
  int number = errno;
  fabric_link_free(link);
  errno = number;
  return NULL;
}

void fabric_link_close_socket(struct fabric_link *link) {
  if (link->socket < 0)
    return;
  (void)epoll_ctl(link->endpoint->events, EPOLL_CTL_DEL, link->socket, NULL);
  close(link->socket);
  link->socket = -1;
}

void fabric_link_free(struct fabric_link *link) {
  fabric_link_close_socket(link);
  hash_table_remove(&link->endpoint->links_by_token, link->token);
  list_remove(&link->in_links);
  list_remove(&link->in_active);
  failure_clear(&link->fault);
  free(link->outbox.buffer.bytes);
  free(link->inbox.buffer.bytes);
  free(link->inbox.early);
  free(link);
}

void fabric_wake_within(struct fabric_endpoint *endpoint, int64_t delay) {
  int64_t time = clock_now() + delay;
  if (endpoint->timer_at && endpoint->timer_at <= time)
    return;
  endpoint->timer_at = time;
  struct itimerspec setting = {.it_value = clock_timespec(time)};
  (void)timerfd_settime(endpoint->timer, TFD_TIMER_ABSTIME, &setting, NULL);
}

void fabric_link_activate(struct fabric_link *link) {
  struct fabric_endpoint *endpoint = link->endpoint;
  if (list_empty(&link->in_active))
    list_append(&endpoint->active, &link->in_active);
  endpoint->has_work = true;
  if (UNLIKELY(endpoint->is_asleep))
    fabric_wake_within(endpoint, 0);
}

void fabric_link_fail(struct fabric_link *link, const char *format, ...) {
  if (!fabric_link_is_sound(link))
    return;
  char cause[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  failure_format(&link->fault, PSLITE_LINK_BROKEN, "the fabric link %s %s on %s %s: %s",
                 link->is_incoming ? "from" : "to", link->peer.text.text,
                 link->endpoint->domain->name,
                 link->state < FABRIC_REACHED ? "could not connect" : "ended", cause);
  link->deadline = clock_now() + FABRIC_PEER_WAIT;
  fabric_link_activate(link);
}

void fabric_link_note_failure(struct fabric_link *link, const char *call, int result) {
  if (link->peer.state == PEER_STEADY && !link->failed_call) {
    link->failed_call = call;
    link->failed_result = result;
  }
  fabric_link_activate(link);
}

/* An address is never removed, because that is undefined while a send to it is in flight. A
 * provider keeps one entry for a name that is inserted twice. */
void fabric_link_resolve_peer(struct fabric_link *link) {
  const struct fabric_endpoint *endpoint = link->endpoint;
  int count =
      fi_av_insert(endpoint->queues.addresses, link->peer.name, 1, &link->peer.address, 0, NULL);
  if (count != 1)
    fabric_link_fail(
        link,
        "fi_av_insert refused the peer's address: %s.\n  EFA reaches only hosts in "
        "the same availability zone.",
        fabric_error_text(&endpoint->domain->provider.library, count < 0 ? count : EADDRNOTAVAIL)
            .text);
}

/* The buffer grows to twice what is needed, so that moving its bytes stays rare. */
bool fabric_link_make_room(struct fabric_link *link, struct fabric_buffer *buffer, uint64_t from,
                           uint64_t to, uint64_t end) {
  if (to > from)
    memmove(buffer->bytes, fabric_buffer_at(buffer, from), to - from);
  buffer->start = from;
  size_t needed = 2 * (end - from);
  if (needed <= buffer->capacity)
    return true;
  size_t capacity = min_size(max_size(needed, 2 * buffer->capacity), 2 * FABRIC_WINDOW);
  char *bytes = realloc(buffer->bytes, max_size(capacity, 2 * KIB));
  if (!bytes) {
    fabric_link_fail(link, "there is no memory for its frames");
    return false;
  }
  buffer->bytes = bytes;
  buffer->capacity = max_size(capacity, 2 * KIB);
  return true;
}
