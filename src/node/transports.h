/* Builds a node's data plane. Both steps need the job's counts, so a guest takes them only when the
 * scheduler has welcomed it. */
#ifndef PSLITE_NODE_TRANSPORTS_H
#define PSLITE_NODE_TRANSPORTS_H

#include "node/node.h"

pslite_status transports_choose_vans(pslite_node *node, struct error *error);

/* Makes a transport for each of the node's roles. A server listens from here on. */
pslite_status transports_create(pslite_node *node, struct error *error);

#endif
