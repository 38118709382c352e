/* Creates and destroys the queue pair of an RDMA link. */
#ifndef PSLITE_VAN_VERBS_PAIR_H
#define PSLITE_VAN_VERBS_PAIR_H

#include "van/verbs/rdma.h"

/* Creates the link's queue pair. If the device refuses the planned depth, it tries smaller ones
 * and logs that. */
pslite_status rdma_pair_create(struct rdma_link *link, struct error *error);

/* After this call, the device neither serves the peer's READs nor completes this node's. It may
 * block for a few milliseconds. */
void rdma_pair_destroy(struct rdma_link *link);

#endif
