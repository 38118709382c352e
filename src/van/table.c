/* The table of vans. To add a van called NAME:
 *
 * 1. Implement the `struct van_ops` of van.h in a new folder, van/NAME/. The build finds its files.
 *    Edit src/CMakeLists.txt only if the van needs a library.
 * 2. Add the van to `van_table` below, which holds at most MAX_VANS. PSLITE_VAN then accepts NAME.
 * 3. Add the folder to LAYERS in scripts/check_structure.py, and NAME to `fastest_first` in
 *    tools/doctor/outliers.c.
 * 4. Add NAME to tests/van/suite/CMakeLists.txt, which runs the tests that every van must pass.
 * 5. If a variable of ps-lite should select the van, edit the lists of vans in config/aliases.c and
 *    config/rules.c, and their help in config/table.c. */
#include "van/van.h"

#include <string.h>

extern const struct van_ops shm_van, rdma_van, fabric_van, tcp_van, zmq_van;

const struct van_ops *const van_table[] = {&shm_van, &rdma_van, &fabric_van,
                                           &tcp_van, &zmq_van,  NULL};

const struct van_ops *van_named(const char *name) {
  for (const struct van_ops *const *van = van_table; *van; van++)
    if (strcmp((*van)->name, name) == 0)
      return *van;
  return NULL;
}
