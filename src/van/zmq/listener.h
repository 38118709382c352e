/* Opens an endpoint's ROUTER socket, and admits connections to it. Every ZeroMQ handshake waits
 * for an answer from this file's ZAP handler (ZAP is ZeroMQ's authentication protocol). The
 * answer checks the peer's key, and sets the stamp that accepted.h describes. */
#ifndef PSLITE_VAN_ZMQ_LISTENER_H
#define PSLITE_VAN_ZMQ_LISTENER_H

#include "van/zmq/zeromq.h"

/* Listens on `port`, or on any port if that is 0. It may block briefly. */
pslite_status zeromq_listen(struct zeromq_endpoint *endpoint, int port, struct error *error);

#endif
