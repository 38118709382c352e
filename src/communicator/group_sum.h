/* Leaves a large all-reduce of GPU memory to a group of the summing server, if it involves the
 * whole job. A group sums straight from the other workers' tensors, so the GPUs need far fewer
 * copies and kernels than for pieces. The members first agree on the call as usual. Each says in
 * its announcement whether it can use the group, and they use it only if all can. */
#ifndef PSLITE_COMMUNICATOR_GROUP_SUM_H
#define PSLITE_COMMUNICATOR_GROUP_SUM_H

#include "communicator/state.h"

/* Sets the `group` and the `call.group_call` of a new exchange, if this member can use the group.
 */
void group_sum_offer(struct exchange *exchange);

/* Takes note of one member's announcement. */
static inline void group_sum_hear(struct exchange *exchange, const struct announcement *call) {
  if (!call->group_call)
    exchange->group = NULL;
  exchange->group_call = max_size(exchange->group_call, call->group_call);
}

/* Releases the lock for a while. */
void group_sum_start(struct exchange *exchange);

#endif
