/* The scheduler of PSLITE_EMBED_SCHEDULER, inside the process of worker 0. It does what
 * pslite-scheduler does, on a thread of its own, and the node joins it like any other. */
#ifndef PSLITE_NODE_EMBEDDED_H
#define PSLITE_NODE_EMBEDDED_H

#include "base/error.h"
#include "node/node.h"

struct embedded;

/* How many descriptors a node with these settings needs for it; 0 if it does not run it. */
size_t embedded_descriptors(const struct settings *settings);

/* Returns once it listens. `*result` is NULL where this node is not the one to run it. */
pslite_status embedded_start(const pslite_node *node, int64_t deadline, struct embedded **result,
                             struct error *error);

/* After the node's own control has stopped. Where the job has not ended, the others lose their
 * scheduler. Blocks until they know, for a few seconds at most. NULL is allowed. */
void embedded_end(struct embedded *embedded, bool has_departed, const char *reason);

#endif
