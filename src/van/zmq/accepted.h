/* Finds the accepted link that a message or a monitor event belongs to.
 *
 * A message names its connection only by ZeroMQ's descriptor number, and a newer connection may
 * have that number by the time the message is read. So the listener counts the connections that
 * have arrived, and stamps the messages of each connection with the count at its handshake. Only
 * one connection had that number at that count. */
#ifndef PSLITE_VAN_ZMQ_ACCEPTED_H
#define PSLITE_VAN_ZMQ_ACCEPTED_H

#include "van/zmq/zeromq.h"

/* Adds a link under its connection's number. Returns false if there is no memory. */
bool zeromq_add_accepted(struct zeromq_listener *listener, struct zeromq_link *link);

/* Does nothing if the link was never added. */
void zeromq_remove_accepted(struct zeromq_listener *listener, const struct zeromq_link *link);

/* Returns the link that is connected through ZeroMQ's descriptor `number` now, or NULL. */
struct zeromq_link *zeromq_connected_link(struct zeromq_listener *listener, int number);

/* Returns the link that `part` came over, or NULL if that link has been closed. */
struct zeromq_link *zeromq_sender(struct zeromq_listener *listener, zmq_msg_t *part);

#endif
