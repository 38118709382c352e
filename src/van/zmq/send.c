#include "van/zmq/send.h"

#include "base/clock.h"
#include "van/zmq/channel.h"
#include "van/zmq/link.h"
#include "van/zmq/monitor.h"
#include "van/zmq/source.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#define FIRST_CAPACITY (1 * KIB)
#define MAX_BATCH (32 * KIB)
/* How long the I/O thread gets to pass on what was flushed, before `stop` cuts the connection. */
#define FLUSH_TIMEOUT (500 * MILLISECOND)
#define CHECK_INTERVAL (100 * MICROSECOND)

static bool can_send(const struct zeromq_link *link) {
  return link->state == ZEROMQ_LINK_OPEN && !link->error && !link->connection.gone &&
         (link->has_route || link->channel->link);
}

/* Sends the batch, which may be empty, followed by `body` unless that is NULL. It closes `body`. */
static void send_batch(struct zeromq_link *link, zmq_msg_t *body) {
  struct zeromq_channel *channel = link->channel;
  zmq_msg_t parts[3];
  size_t count = 0;
  if (link->has_route)
    (void)zeromq_copy_part(&parts[count++], link->route, sizeof link->route);
  if (!zeromq_copy_part(&parts[count++], link->batch, link->batch_size))
    zeromq_break(link, ENOMEM);
  link->batch_size = 0;
  if (body) {
    zmq_msg_init(&parts[count]);
    zmq_msg_move(&parts[count++], body);
  }
  if (UNLIKELY(!can_send(link))) {
    zeromq_close_parts(parts, count);
    return;
  }
  link->has_sent = true;
  if (!zeromq_write(&channel->data, parts, count))
    zeromq_break(link, SOCKETS_CLOSED);
  zeromq_mark_pending(channel->endpoint, &channel->data);
}

void zeromq_flush(struct van_link *base) {
  struct zeromq_link *link = zeromq_link_of(base);
  if (link->batch_size > 0)
    send_batch(link, NULL);
}

static bool grow_batch(struct zeromq_link *link, size_t needed) {
  size_t capacity = max_size(link->batch_capacity, FIRST_CAPACITY);
  while (capacity < needed)
    capacity *= 2;
  char *batch = realloc(link->batch, capacity);
  if (!batch) {
    zeromq_break(link, ENOMEM);
    return false;
  }
  link->batch = batch;
  link->batch_capacity = capacity;
  return true;
}

void *zeromq_reserve(struct van_link *base, size_t head_size) {
  struct zeromq_link *link = zeromq_link_of(base);
  if (link->batch_size + FRAMING_PREFIX + head_size > MAX_BATCH)
    zeromq_flush(base);
  size_t needed = link->batch_size + FRAMING_PREFIX + head_size;
  if (UNLIKELY(!can_send(link) || (needed > link->batch_capacity && !grow_batch(link, needed))))
    return NULL;
  return link->batch + link->batch_size + FRAMING_PREFIX;
}

/* Without a function to free the body, ZeroMQ takes it without allocating memory. */
void zeromq_send(struct van_link *base, size_t head_size, const struct span *body) {
  struct zeromq_link *link = zeromq_link_of(base);
  framing_write(link->batch + link->batch_size, head_size, body ? body->size : 0);
  link->batch_size += FRAMING_PREFIX + head_size;
  if (!body)
    return;
  zmq_msg_t part;
  (void)zmq_msg_init_data(&part, body->address, body->size, NULL, NULL);
  send_batch(link, &part);
}

/* ---- Stopping ----
 *
 * ZeroMQ cannot take a message back, and it frees the messages of a dead connection only much
 * later. But once the monitor has reported the end of a connection, the I/O thread reads none of
 * its bodies. Stopping therefore ends the connection and waits for that report. */

/* A marker is a last message without frames, whose data pointer is only a serial number. ZeroMQ
 * frees it after sending all earlier messages. That may happen on any thread and long after the
 * wait, but always before the endpoint is freed. */
static void release_marker(void *serial, void *awaited) {
  uintptr_t expected = (uintptr_t)serial;
  atomic_compare_exchange_strong((atomic_uintptr_t *)awaited, &expected, 0);
}

static void await_event(struct zeromq_link *link, int64_t duration) {
  struct pollfd monitor = {.fd = zeromq_descriptor(&link->channel->monitor), .events = POLLIN};
  struct timespec timeout = clock_timespec(duration);
  (void)ppoll(&monitor, 1, &timeout, NULL);
  (void)zeromq_read_monitor(link->channel);
}

static bool kernel_has_room(const struct zeromq_link *link) {
  struct pollfd connection = {.fd = link->connection.handle, .events = POLLOUT};
  return poll(&connection, 1, 0) != 0;
}

/* Waits until the I/O thread has taken every flushed message. It gives up if the peer is not
 * reading. */
static void await_sending(struct zeromq_link *link, int64_t deadline) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  uintptr_t serial = ++endpoint->marker_count;
  zmq_msg_t marker;
  if (zmq_msg_init_data(&marker, (void *)serial, 0, release_marker, &endpoint->awaited_marker) != 0)
    return;
  atomic_store(&endpoint->awaited_marker, serial);
  link->batch_size = 0;
  send_batch(link, &marker);
  while (atomic_load(&endpoint->awaited_marker) != 0 && !link->connection.gone &&
         kernel_has_room(link) && clock_now() < deadline)
    await_event(link, CHECK_INTERVAL);
}

/* Shutting only the reading side lets the I/O thread finish the write that it is in. */
static void fence(struct zeromq_link *link) {
  int64_t deadline = clock_now() + FLUSH_TIMEOUT;
  if (!link->error)
    await_sending(link, deadline);
  while (!link->connection.gone) {
    (void)shutdown(link->connection.handle, clock_now() < deadline ? SHUT_RD : SHUT_RDWR);
    await_event(link, 10 * MILLISECOND);
  }
}

bool zeromq_stop(struct van_link *base) {
  struct zeromq_link *link = zeromq_link_of(base);
  if (link->state != ZEROMQ_LINK_ENDED)
    (void)zeromq_read_monitor(link->channel);
  if (link->has_sent && !link->connection.gone)
    fence(link);
  zeromq_release_handle(link);
  zeromq_close_channel(&link->dealer);
  zeromq_set_state(link, ZEROMQ_LINK_ENDED);
  return true;
}
