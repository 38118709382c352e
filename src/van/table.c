/* The table of vans. */
#include "van/van.h"

#include <string.h>

extern const struct van_ops shm_van, rdma_van, tcp_van, zmq_van;

const struct van_ops *const van_table[] = {&shm_van, &rdma_van, &tcp_van, &zmq_van, NULL};

const struct van_ops *van_named(const char *name) {
  for (const struct van_ops *const *van = van_table; *van; van++)
    if (strcmp((*van)->name, name) == 0)
      return *van;
  return NULL;
}
