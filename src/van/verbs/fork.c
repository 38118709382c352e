#include "van/verbs/fork.h"

#include "base/forking.h"

enum { FORK_DISABLED, FORK_ENABLED, FORK_UNNEEDED }; /* enum ibv_fork_status */

/* libibverbs knows what the kernel does only from rdma-core 35 on, and a container often has an
 * older one. ibv_fork_init fails once the application has registered memory. The choice was then
 * the application's. */
bool rdma_fork_protect(const struct verbs_calls *verbs) {
  int status = verbs->is_fork_initialized ? verbs->is_fork_initialized() : FORK_DISABLED;
  if (status != FORK_DISABLED)
    return status == FORK_ENABLED;
  return !forking_copies_pinned_pages() && verbs->fork_init() == 0;
}
