/* Reads an endpoint's completion queue, and keeps its receive queues filled. Messages go
 * to the inboxes of their links. Nothing here calls the sink. */
#ifndef PSLITE_VAN_VERBS_COMPLETIONS_H
#define PSLITE_VAN_VERBS_COMPLETIONS_H

#include "van/verbs/rdma.h"

/* Handles one batch of completions, and returns how many it took from the queue. */
int rdma_completions_take(struct rdma_endpoint *endpoint);

/* Handles every completion that is in the queue now. */
void rdma_completions_drain(struct rdma_endpoint *endpoint);

/* Retires the SENDs and READs that have completed and takes the credits that have come, unless it
 * did so a moment ago. It leaves the inboxes' frames alone, so it may run while the sink is reading
 * one. */
void rdma_completions_retire_sends(struct rdma_endpoint *endpoint);

#endif
