/* A socket with its monitor, and what the monitor's events mean for the links' connections. */
#include "van/zmq/zeromq.h"

#include "base/forking.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#define MAX_PART (VAN_MAX_BODY + 64) /* with room for CURVE's envelope */
#define MAX_UNREAD_EVENTS 16384      /* beyond which the I/O thread waits for `poll` */
#define EVENTS                                                                                     \
  (ZMQ_EVENT_CONNECTED | ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED |               \
   ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_ACCEPT_FAILED | ZMQ_EVENT_DISCONNECTED)

static void note_gone(struct zeromq_link *link) {
  if (!link || link->connection.gone)
    return;
  struct zeromq_channel *channel = link->channel;
  link->connection.gone = true;
  link->connection.last_arrival = channel->endpoint->listener.arrivals;
  link->last_received = channel->received;
  link->last_emptied = channel->emptied;
  list_remove(&link->unclaimed_entry);
  zeromq_release_handle(link);
  zeromq_mark_pending(channel->endpoint, &channel->data);
  zeromq_mark_changed(link);
}

static void apply_to_dealer(struct zeromq_link *link, int event, int value) {
  if (event == ZMQ_EVENT_CONNECTED) {
    link->connection.number = value;
    list_append(&link->channel->unclaimed, &link->unclaimed_entry);
  } else if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
    link->connection.shook_hands = true;
    zeromq_mark_changed(link);
  } else {
    note_gone(link);
  }
}

static void apply_to_router(struct zeromq_endpoint *endpoint, int event, int value) {
  if (event == ZMQ_EVENT_ACCEPTED)
    zeromq_note_arrival(endpoint, value);
  else if (event == ZMQ_EVENT_DISCONNECTED)
    note_gone(zeromq_connected_link(&endpoint->listener, value));
  else if (event == ZMQ_EVENT_ACCEPT_FAILED && (value == EMFILE || value == ENFILE))
    endpoint->listener.starved = true;
}

static bool apply_events(struct zeromq_channel *channel) {
  bool any = false;
  for (zmq_msg_t part; zeromq_read(&channel->monitor, &part, 1) > 0; any = true) {
    uint16_t event;
    int32_t value;
    memcpy(&event, zmq_msg_data(&part), sizeof event);
    memcpy(&value, (char *)zmq_msg_data(&part) + sizeof event, sizeof value);
    zmq_msg_close(&part);
    if (!channel->link)
      apply_to_router(channel->endpoint, event, value);
    else if (!channel->link->connection.gone)
      apply_to_dealer(channel->link, event, value);
  }
  return any;
}

/* Without a handle a link could not be stopped, so it must end before it begins. */
static void refuse_connection(struct zeromq_link *link, int cause) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  link->error = cause;
  bool copied = dup3(link->connection.number, endpoint->reserve, O_CLOEXEC) >= 0;
  (void)apply_events(link->channel);
  if (copied && !link->connection.gone)
    (void)shutdown(endpoint->reserve, SHUT_RDWR);
  (void)dup3(endpoint->bell, endpoint->reserve, O_CLOEXEC);
}

/* ZeroMQ may close its descriptor at any time, and the number may then name anything. But it
 * reports the disconnection first, so a copy is the right one if no such event precedes it. */
static void claim_connection(struct zeromq_link *link) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  int handle = fcntl(link->connection.number, F_DUPFD_CLOEXEC, 0);
  int cause = errno;
  if (handle < 0 && cause == EMFILE &&
      sockets_make_room(&endpoint->base, endpoint->van->config.log, cause, &endpoint->warned))
    handle = fcntl(link->connection.number, F_DUPFD_CLOEXEC, 0);
  if (handle < 0) {
    refuse_connection(link, cause);
    return;
  }
  (void)apply_events(link->channel);
  if (link->connection.gone) {
    close(handle);
    return;
  }
  link->connection.handle = handle;
  forking_note(handle);
  forking_note_copy(link->connection.number, handle);
}

bool zeromq_read_monitor(struct zeromq_channel *channel) {
  bool any = apply_events(channel);
  for (struct list *entry; (entry = list_pop(&channel->unclaimed));)
    claim_connection(CONTAINER_OF(entry, struct zeromq_link, unclaimed_entry));
  if (channel->endpoint->listener.starved)
    zeromq_relieve_starvation(channel->endpoint);
  return any;
}

static bool serve_monitor(struct zeromq_source *source) {
  return zeromq_read_monitor(CONTAINER_OF(source, struct zeromq_channel, monitor));
}

void zeromq_init_channel(struct zeromq_endpoint *endpoint, struct zeromq_channel *channel) {
  *channel = (struct zeromq_channel){
      .endpoint = endpoint, .data.serve = zeromq_serve_data, .monitor.serve = serve_monitor};
  list_init(&channel->data.entry);
  list_init(&channel->monitor.entry);
  list_init(&channel->unclaimed);
}

bool zeromq_open_channel(struct zeromq_channel *channel, int type) {
  struct zeromq_endpoint *endpoint = channel->endpoint;
  const int64_t max_part = MAX_PART;
  char name[48];
  (void)snprintf(name, sizeof name, "inproc://monitor-%" PRIu64, endpoint->monitor_count++);
  return zeromq_open_source(endpoint, &channel->data, type) &&
         zmq_setsockopt(channel->data.socket, ZMQ_MAXMSGSIZE, &max_part, sizeof max_part) == 0 &&
         zmq_socket_monitor(channel->data.socket, name, EVENTS) == 0 &&
         zeromq_open_source(endpoint, &channel->monitor, ZMQ_PAIR) &&
         zeromq_set(channel->monitor.socket, ZMQ_RCVHWM, MAX_UNREAD_EVENTS) &&
         zmq_connect(channel->monitor.socket, name) == 0;
}

/* The I/O thread waits for room for an event, or for a reader, while it holds the monitor's lock.
 * So make room, then end the monitoring, and only then close the reader. */
void zeromq_close_channel(struct zeromq_channel *channel) {
  for (zmq_msg_t part; channel->monitor.socket && zeromq_read(&channel->monitor, &part, 1) > 0;)
    zmq_msg_close(&part);
  if (channel->data.socket)
    (void)zmq_socket_monitor(channel->data.socket, NULL, 0);
  zeromq_close_source(channel->endpoint, &channel->monitor);
  zeromq_close_source(channel->endpoint, &channel->data);
}
