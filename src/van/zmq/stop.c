#include "van/zmq/stop.h"

#include "base/clock.h"
#include "van/zmq/channel.h"
#include "van/zmq/link.h"
#include "van/zmq/monitor.h"
#include "van/zmq/send.h"
#include "van/zmq/source.h"

#include <poll.h>

/* How long the I/O thread gets to pass on what was flushed, before the connection is cut. */
#define FLUSH_TIMEOUT (500 * MILLISECOND)
#define CHECK_INTERVAL (100 * MICROSECOND)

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
  zeromq_send_batch(link, &marker);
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
