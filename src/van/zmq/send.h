/* Starts and stops the sending of frames over the zmq van. Each message can wake two I/O threads,
 * so heads are collected into a batch until a body or a flush. */
#ifndef PSLITE_VAN_ZMQ_SEND_H
#define PSLITE_VAN_ZMQ_SEND_H

#include "van/zmq/zeromq.h"

/* The van's operations of the same names. */
void *zeromq_reserve(struct van_link *base, size_t head_size);
void zeromq_send(struct van_link *base, size_t head_size, const struct span *body);
void zeromq_flush(struct van_link *base);

/* The van's `stop` operation. It waits only for the I/O thread, never for the peer. */
bool zeromq_stop(struct van_link *base);

#endif
