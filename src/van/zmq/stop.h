/* Stops a link of the zmq van. ZeroMQ cannot take a message back, and it frees the messages of a
 * dead connection only much later. But once the monitor has reported the end of a connection,
 * the I/O thread reads none of its bodies. Stopping therefore ends the connection and waits for
 * that report. */
#ifndef PSLITE_VAN_ZMQ_STOP_H
#define PSLITE_VAN_ZMQ_STOP_H

#include "van/zmq/zeromq.h"

/* The van's `stop` operation. It waits only for the I/O thread, never for the peer. */
bool zeromq_stop(struct van_link *base);

#endif
