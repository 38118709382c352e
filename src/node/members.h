/* The node's observer of its cluster. It tells the transports and the application when a member is
 * lost, is replaced or has finished. */
#ifndef PSLITE_NODE_MEMBERS_H
#define PSLITE_NODE_MEMBERS_H

#include "node/node.h"

/* Returns the observer to pass to cluster_create. */
struct cluster_observer members_observer(pslite_node *node);

#endif
