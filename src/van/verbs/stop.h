/* Stops and frees RDMA links. Nothing here calls the sink. */
#ifndef PSLITE_VAN_VERBS_STOP_H
#define PSLITE_VAN_VERBS_STOP_H

#include "van/verbs/rdma.h"

/* The van's `stop` and `close` operations. */
bool rdma_stop_link(struct van_link *base);
bool rdma_close_link(struct van_link *base);

/* Stops and frees a link that the transport does not own. */
void rdma_discard_link(struct rdma_link *link);

#endif
