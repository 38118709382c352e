/* Creates the queue pair of an RDMA link, and ends the link by destroying that pair. Nothing here
 * calls the sink. */
#ifndef PSLITE_VAN_VERBS_PAIR_H
#define PSLITE_VAN_VERBS_PAIR_H

#include "van/verbs/rdma.h"

/* Creates the link's queue pair. If the device refuses the planned depth, it tries smaller ones
 * and logs that. */
pslite_status rdma_pair_create(struct rdma_link *link, struct error *error);

/* The van's `stop` and `close` operations. Stopping may block for a few milliseconds. */
bool rdma_stop_link(struct van_link *base);
bool rdma_close_link(struct van_link *base);

/* Stops and frees a link that the transport does not own. */
void rdma_discard_link(struct rdma_link *link);

#endif
