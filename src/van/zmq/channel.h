/* Opens and closes a channel: a DEALER or ROUTER socket together with its monitor socket. */
#ifndef PSLITE_VAN_ZMQ_CHANNEL_H
#define PSLITE_VAN_ZMQ_CHANNEL_H

#include "van/zmq/zeromq.h"

/* Makes a channel that is not open, and that is safe to close. */
void zeromq_init_channel(struct zeromq_endpoint *endpoint, struct zeromq_channel *channel);

/* `type` is ZMQ_DEALER or ZMQ_ROUTER. On failure it sets errno, and the caller must still close
 * the channel. */
bool zeromq_open_channel(struct zeromq_channel *channel, int type, zeromq_serve *serve_data,
                         zeromq_serve *serve_monitor);

/* Does nothing if the channel is not open. */
void zeromq_close_channel(struct zeromq_channel *channel);

#endif
