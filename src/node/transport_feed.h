/* Keeps the transports' own lists of peers in step with the cluster, in both directions. */
#ifndef PSLITE_NODE_TRANSPORT_FEED_H
#define PSLITE_NODE_TRANSPORT_FEED_H

#include "node/node.h"
#include "transport/transport.h"

/* Sets the callbacks through which a transport reports what its links find. */
void transport_feed_configure(struct transport_config *config);

/* For the cluster's observer. */
void transport_feed_change(pslite_node *node, const struct member *member,
                           enum member_change change);

void transport_feed_cut(struct transport *transport, const struct cut *cut);

/* Wakes the threads that sleep in transport_wait, so that they check their conditions again. It
 * does nothing inside a callback of that transport, whose driver checks them afterwards anyway. */
void transport_feed_wake_waiters(struct transport *transport);

#endif
