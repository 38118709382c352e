/* Asks the sink where the bodies of received frames should go, and starts the READs that bring
 * them there. */
#ifndef PSLITE_VAN_VERBS_FETCH_H
#define PSLITE_VAN_VERBS_FETCH_H

#include "van/verbs/rdma.h"

/* Returns whether it placed any body. It sets `*deferred` if the sink asked it to try again
 * later. Only `poll` calls it. */
bool rdma_fetch_bodies(struct rdma_link *link, bool *deferred);

#endif
