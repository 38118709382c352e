/* A ZeroMQ socket with the monitor that tells of its connections. For one thread at a time; no call
 * blocks. Zero is a closed channel. */
#ifndef PSLITE_CONTROL_CHANNEL_H
#define PSLITE_CONTROL_CHANNEL_H

#include "base/error.h"
#include "base/net.h"

/* How long a connection may take to become a node's. */
#define GREETING_SECONDS 10

struct channel {
  void *socket;
  void *monitor;
  unsigned openings;
};

struct channel_event {
  int kind; /* ZMQ_EVENT_... */
  int value;
};

struct channel_endpoint {
  char text[sizeof "tcp://" + sizeof(struct address_text)];
};

/* The socket will be bound or connected to `host`. A larger frame than `max_size` ends the
 * connection that it comes on. */
pslite_status control_channel_open(struct channel *channel, void *context, int type, int events,
                                   const char *host, size_t max_size);

/* What is queued gets `linger` milliseconds to leave, in the background. */
void control_channel_close(struct channel *channel, int linger);

bool control_channel_next_event(struct channel *channel, struct channel_event *event);

struct channel_endpoint control_channel_endpoint(const char *host, int port);

/* These take any socket. */
bool control_socket_set(void *socket, int option, int value);
void control_socket_skip_frames(void *socket);

#endif
