/* The scheduler that runs inside the process of worker 0 when PSLITE_EMBED_SCHEDULER is set. It
 * does what pslite-scheduler does, on a thread of its own. Worker 0 joins it as any other node
 * does. */
#ifndef PSLITE_NODE_EMBEDDED_H
#define PSLITE_NODE_EMBEDDED_H

#include "base/error.h"
#include "node/node.h"

struct embedded;

/* Returns how many descriptors a node with these settings needs for the scheduler, or 0 if that
 * node does not run it. */
size_t embedded_descriptors(const struct settings *settings);

/* Returns once the scheduler listens. Sets `*result` to NULL if this node does not run it. Call
 * embedded_end even after a failure. */
pslite_status embedded_start(const pslite_node *node, int64_t deadline, struct embedded **result,
                             struct error *error);

/* Stops and frees the scheduler, after the node's own control plane has stopped. If the job has not
 * ended, the other nodes lose their scheduler. It blocks until they know, for a few seconds at
 * most. NULL is allowed. */
void embedded_end(struct embedded *embedded, bool has_departed, const char *reason);

#endif
