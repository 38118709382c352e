#include "control/channel.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <zmq.h>

bool control_socket_set(void *socket, int option, int value) {
  return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

void control_socket_skip_frames(void *socket) {
  int more = 0;
  size_t size = sizeof more;
  char nothing;
  while (zmq_getsockopt(socket, ZMQ_RCVMORE, &more, &size) == 0 && more)
    if (zmq_recv(socket, &nothing, 0, ZMQ_DONTWAIT) < 0)
      break;
}

/* No queue has a high-water mark: a control message may be neither dropped nor waited for, and the
 * scheduler bounds the only ones that can pile up, the commands. */
static bool configure(void *socket, const char *host, int64_t max_size) {
  return control_socket_set(socket, ZMQ_LINGER, 0) && control_socket_set(socket, ZMQ_SNDHWM, 0) &&
         control_socket_set(socket, ZMQ_RCVHWM, 0) &&
         control_socket_set(socket, ZMQ_IPV6, strchr(host, ':') != NULL) &&
         control_socket_set(socket, ZMQ_HANDSHAKE_IVL, GREETING_SECONDS * 1000) &&
         zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &max_size, sizeof max_size) == 0;
}

/* With a high-water mark, a full monitor would stall ZeroMQ's thread. */
static bool attach_monitor(struct channel *channel, void *context, int events) {
  char name[48];
  (void)snprintf(name, sizeof name, "inproc://monitor-%u", channel->openings++);
  channel->monitor = zmq_socket(context, ZMQ_PAIR);
  return channel->monitor && control_socket_set(channel->monitor, ZMQ_LINGER, 0) &&
         control_socket_set(channel->monitor, ZMQ_RCVHWM, 0) &&
         zmq_socket_monitor(channel->socket, name, events) == 0 &&
         zmq_connect(channel->monitor, name) == 0;
}

pslite_status control_channel_open(struct channel *channel, void *context, int type, int events,
                                   const char *host, size_t max_size) {
  channel->socket = zmq_socket(context, type);
  if (channel->socket && configure(channel->socket, host, (int64_t)max_size) &&
      attach_monitor(channel, context, events))
    return PSLITE_OK;
  int number = errno;
  control_channel_close(channel, 0);
  return FAIL_ERRNO(number, "could not make a ZeroMQ socket for the control plane");
}

void control_channel_close(struct channel *channel, int linger) {
  if (channel->socket) {
    zmq_socket_monitor(channel->socket, NULL, 0);
    control_socket_set(channel->socket, ZMQ_LINGER, linger);
    zmq_close(channel->socket);
  }
  if (channel->monitor)
    zmq_close(channel->monitor);
  channel->socket = channel->monitor = NULL;
}

bool control_channel_next_event(struct channel *channel, struct channel_event *event) {
  uint16_t kind;
  int32_t value;
  char bytes[sizeof kind + sizeof value];
  if (zmq_recv(channel->monitor, bytes, sizeof bytes, ZMQ_DONTWAIT) != sizeof bytes)
    return false;
  control_socket_skip_frames(channel->monitor);
  memcpy(&kind, bytes, sizeof kind);
  memcpy(&value, bytes + sizeof kind, sizeof value);
  *event = (struct channel_event){kind, value};
  return true;
}

struct channel_endpoint control_channel_endpoint(const char *host, int port) {
  struct channel_endpoint endpoint;
  (void)snprintf(endpoint.text, sizeof endpoint.text, "tcp://%s", net_join(host, port).text);
  return endpoint;
}
