/* Notices that the program has loaded a GPU driver. */
#include "gpu/backend.h"

#include <link.h>

_Atomic int64_t device_absent_at; /* the last tick in which the driver was found to be absent */

static atomic_bool is_found;
static atomic_ullong loads_seen; /* how many libraries the process had loaded at the last search */

static int count_loads(struct dl_phdr_info *info, size_t size, void *count) {
  (void)size;
  *(unsigned long long *)count = info->dlpi_adds;
  return 1;
}

bool device_look_for_driver(int64_t now) {
  if (atomic_load(&is_found))
    return true;
  unsigned long long loads = 0;
  dl_iterate_phdr(count_loads, &loads);
  if (loads != atomic_load(&loads_seen)) {
    if (gpu_backend()->adopt_loaded_driver()) {
      atomic_store(&is_found, true);
      return true;
    }
    atomic_store(&loads_seen, loads);
  }
  atomic_store(&device_absent_at, now);
  return false;
}

const struct device_terms *device_terms(void) {
  return gpu_backend()->terms;
}

const char *device_kind_name(enum device_kind kind) {
  return device_terms()->kinds[kind];
}
