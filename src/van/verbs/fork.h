/* Keeps registered memory intact across fork. Before Linux 5.12, a parent that writes to a pinned
 * page after a fork may get a copy of it, while the device keeps the original. libibverbs prevents
 * that by leaving every page that a registration touches out of the children. */
#ifndef PSLITE_VAN_VERBS_FORK_H
#define PSLITE_VAN_VERBS_FORK_H

#include "van/verbs/library.h"

/* Turns that protection on if the kernel needs it, and returns whether it is on. The first call
 * must come before any device is opened. */
bool rdma_fork_protect(const struct verbs_calls *verbs);

#endif
