/* Passes what the cluster and the control plane report to the parts of the node that handle it. The
 * context of each function is the pslite_node. */
#ifndef PSLITE_NODE_EVENTS_H
#define PSLITE_NODE_EVENTS_H

#include "node/node.h"

/* The cluster's observer. It tells the transports and the application when a member is lost, is
 * replaced or has finished. */
void node_on_member_change(void *context, const struct member *member, enum member_change change);

extern const struct control_events node_control_events;

#endif
