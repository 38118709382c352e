/* Keeps enough of the limit on pinned memory free for the endpoints and links that the node has
 * yet to open. */
#ifndef PSLITE_VAN_VERBS_BUDGET_H
#define PSLITE_VAN_VERBS_BUDGET_H

#include "van/verbs/rdma.h"

/* Adds to the counts of open endpoints and links; a negative number subtracts. Any thread may
 * call it. */
void rdma_budget_account(struct rdma_van *van, int endpoints, int links);

/* Pins the caller's existing buffers, the first time that it is called. Call it before an endpoint
 * opens. By then the vans of all rails are open, and each has set aside what it needs. */
void rdma_budget_pin_existing(struct rdma_van *van);

#endif
