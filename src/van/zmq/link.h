/* A link of the zmq van: its creation, its state and its end. Nothing here calls the sink. */
#ifndef PSLITE_VAN_ZMQ_LINK_H
#define PSLITE_VAN_ZMQ_LINK_H

#include "van/zmq/zeromq.h"

/* `channel` is the ROUTER for an accepted link, and NULL for an outgoing link, which has its own
 * DEALER. Returns NULL if there is no memory. */
struct zeromq_link *zeromq_link_create(struct zeromq_endpoint *endpoint,
                                       struct zeromq_channel *channel);

/* The only function that changes a link's state. */
void zeromq_set_state(struct zeromq_link *link, enum zeromq_state state);

/* Makes the next `poll` call zeromq_advance for the link. */
void zeromq_mark_changed(struct zeromq_link *link);

/* Shuts the connection down. `poll` reports `cause` once ZeroMQ has noticed that. */
void zeromq_break(struct zeromq_link *link, int cause);

/* Shuts down and closes the link's handle, if it has one. */
void zeromq_release_handle(struct zeromq_link *link);

/* The van's `close` operation. */
bool zeromq_close(struct van_link *base);

#endif
