/* Enhanced connection establishment (ECE), by which two devices of one vendor agree on that
 * vendor's options, such as selective retransmission. librdmacm does this only for queue pairs that
 * it has created itself. Both calls do nothing if the device or the libraries lack ECE. */
#ifndef PSLITE_VAN_VERBS_ECE_H
#define PSLITE_VAN_VERBS_ECE_H

#include "van/verbs/rdma.h"

/* Puts the queue pair's options into the connect or the accept that follows. */
pslite_status rdma_ece_offer(const struct rdma_link *link, struct error *error);

/* Gives the peer's options to the queue pair. At its next change of state, the device keeps those
 * that it supports. */
pslite_status rdma_ece_adopt(const struct rdma_link *link, struct error *error);

#endif
