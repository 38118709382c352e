/* Checks the frames of the messages that arrive, and gives them to the sink. */
#ifndef PSLITE_VAN_ZMQ_RECEIVE_H
#define PSLITE_VAN_ZMQ_RECEIVE_H

#include "van/zmq/zeromq.h"

/* The `serve` function of a channel's DEALER or ROUTER socket. */
bool zeromq_serve_data(struct zeromq_source *source);

#endif
