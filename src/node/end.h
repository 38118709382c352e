/* Ending a node: finishing the job, leaving it, and freeing the node. */
#ifndef PSLITE_NODE_END_H
#define PSLITE_NODE_END_H

#include "node/node.h"

/* Stops the node's threads and frees the node, even if it has only partly started. It blocks. If
 * the node is still in the job, the others see it as lost, with `reason` unless that is NULL. */
void node_destroy(pslite_node *node, const char *reason);

#endif
