#include "van/zmq/channel.h"

#include "van/zmq/source.h"

#include <inttypes.h>
#include <stdio.h>

#define MAX_PART (VAN_MAX_BODY + 64) /* with room for CURVE's envelope */
#define MAX_UNREAD_EVENTS 16384      /* beyond which the I/O thread waits for `poll` */
#define EVENTS                                                                                     \
  (ZMQ_EVENT_CONNECTED | ZMQ_EVENT_CONNECT_RETRIED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED |               \
   ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_ACCEPT_FAILED | ZMQ_EVENT_DISCONNECTED)

void zeromq_init_channel(struct zeromq_endpoint *endpoint, struct zeromq_channel *channel) {
  *channel = (struct zeromq_channel){.endpoint = endpoint};
  list_init(&channel->data.entry);
  list_init(&channel->monitor.entry);
  list_init(&channel->unclaimed);
}

bool zeromq_open_channel(struct zeromq_channel *channel, int type, zeromq_serve *serve_data,
                         zeromq_serve *serve_monitor) {
  channel->data.serve = serve_data;
  channel->monitor.serve = serve_monitor;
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

/* The I/O thread holds the monitor's lock while it waits for room for an event, or for a reader.
 * So this function first makes room, then ends the monitoring, and closes the reader last. */
void zeromq_close_channel(struct zeromq_channel *channel) {
  for (zmq_msg_t part; channel->monitor.socket && zeromq_read(&channel->monitor, &part, 1) > 0;)
    zmq_msg_close(&part);
  if (channel->data.socket)
    (void)zmq_socket_monitor(channel->data.socket, NULL, 0);
  zeromq_close_source(channel->endpoint, &channel->monitor);
  zeromq_close_source(channel->endpoint, &channel->data);
}
