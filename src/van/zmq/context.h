/* Starts ZeroMQ for an endpoint. ZeroMQ aborts the process if it cannot get a thread, a
 * descriptor or memory, so this file first checks that all three are available. */
#ifndef PSLITE_VAN_ZMQ_CONTEXT_H
#define PSLITE_VAN_ZMQ_CONTEXT_H

#include "van/zmq/zeromq.h"

/* Sets `endpoint->context`. It blocks briefly. */
pslite_status zeromq_start_context(struct zeromq_endpoint *endpoint, struct error *error);

#endif
