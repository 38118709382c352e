/* Reads an endpoint's completion queue, and keeps its shared receive queue filled. Messages go
 * to the inboxes of their links. Nothing here calls the sink. */
#ifndef PSLITE_VAN_VERBS_COMPLETIONS_H
#define PSLITE_VAN_VERBS_COMPLETIONS_H

#include "van/verbs/rdma.h"

/* Gives receive slots to the device. Returns 0 or an errno value. */
int rdma_completions_post_receives(struct rdma_endpoint *endpoint, const unsigned *slots,
                                   unsigned count);

/* Handles one batch of completions, and returns how many it took from the queue. */
int rdma_completions_take(struct rdma_endpoint *endpoint);

/* Handles every completion that is in the queue now. */
void rdma_completions_drain(struct rdma_endpoint *endpoint);

/* Retires the SENDs and READs that have completed, unless it did so a moment ago. It leaves the
 * inboxes' frames alone, so it may run while the sink is reading one. */
void rdma_completions_retire_sends(struct rdma_endpoint *endpoint);

#endif
