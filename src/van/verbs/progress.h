/* Polls an RDMA endpoint. A poll first handles events and completions, which never call the
 * sink. It then gives each ready link a turn with the sink. */
#ifndef PSLITE_VAN_VERBS_PROGRESS_H
#define PSLITE_VAN_VERBS_PROGRESS_H

#include "van/verbs/rdma.h"

/* The van's `poll` and `arm` operations. */
bool rdma_progress_poll(struct van_endpoint *base, bool thorough);
bool rdma_progress_arm(struct van_endpoint *base);

#endif
