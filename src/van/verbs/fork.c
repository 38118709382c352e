#include "van/verbs/fork.h"

#include <stdlib.h>
#include <sys/utsname.h>

enum { FORK_DISABLED, FORK_ENABLED, FORK_UNNEEDED }; /* enum ibv_fork_status */

/* libibverbs can tell only from rdma-core 35 on, and a container often has an older one. */
static bool kernel_copies_pinned_pages(void) {
  struct utsname host;
  if (uname(&host) != 0)
    return false;
  char *rest = NULL;
  long major = strtol(host.release, &rest, 10);
  return major > 5 || (major == 5 && *rest == '.' && strtol(rest + 1, NULL, 10) >= 12);
}

/* ibv_fork_init fails once the application has registered memory. The choice was then the
 * application's. */
bool rdma_fork_protect(const struct verbs_calls *verbs) {
  int status = verbs->is_fork_initialized ? verbs->is_fork_initialized() : FORK_DISABLED;
  if (status != FORK_DISABLED)
    return status == FORK_ENABLED;
  return !kernel_copies_pinned_pages() && verbs->fork_init() == 0;
}
