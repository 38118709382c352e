/* The all-reduce of a group, for a caller inside the library. */
#ifndef PSLITE_COLLECTIVE_WORKER_ALL_REDUCE_H
#define PSLITE_COLLECTIVE_WORKER_ALL_REDUCE_H

#include "collective/worker_group.h"

/* Does what pslite_all_reduce does, for a valid call for which gpu_reduction_is_possible holds. The
 * workers may make such calls in different orders, because each has a `number` on which they have
 * agreed. The numbers start at 1, and the group must get no calls without one. */
pslite_status all_reduce_with_number(pslite_group *group, const pslite_collective *call,
                                     uint64_t number, pslite_ticket **ticket, struct error *error);

#endif
