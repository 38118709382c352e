/* Recognises the conditions under which libfabric aborts or crashes the process, so that the
 * van can refuse first. Any thread may call. */
#ifndef PSLITE_VAN_FABRIC_ABORTS_H
#define PSLITE_VAN_FABRIC_ABORTS_H

#include "van/fabric/library.h"

/* Call this before the first fi_getinfo. That call starts the EFA provider, which checks its
 * environment variables whichever provider is chosen. */
pslite_status fabric_check_environment(const struct fabric_library *library, struct error *error);

/* If it does not, a forked child lacks every page that is registered with an RDMA device. */
bool fabric_kernel_copies_on_fork(const struct fabric_library *library);

/* Whether the process could still fork after it had opened an EFA domain. */
bool fabric_efa_allows_fork(const struct fabric_library *library);

/* Without a shared receive queue, the layer ofi_rxm posts a receive to a connection that it has
 * freed, if a message arrives while that connection closes. Returns whether `info` would. */
bool fabric_rxm_may_crash(const struct fi_info *info);

#endif
