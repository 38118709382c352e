/* Opens and closes an RDMA endpoint, with its slabs, its queues and its sources of events. If
 * the device refuses the planned sizes, the endpoint opens with smaller ones and logs that. */
#ifndef PSLITE_VAN_VERBS_ENDPOINT_H
#define PSLITE_VAN_VERBS_ENDPOINT_H

#include "van/verbs/rdma.h"

/* The van's `open_endpoint` and `close_endpoint` operations. */
pslite_status rdma_endpoint_open(struct van *van, const struct van_endpoint_config *config,
                                 struct van_endpoint **opened, struct error *error);
void rdma_endpoint_close(struct van_endpoint *base);

#endif
