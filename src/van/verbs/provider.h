/* What the van must know of a vendor's devices and cannot ask them. The facts come from the
 * providers in rdma-core. */
#ifndef PSLITE_VAN_VERBS_PROVIDER_H
#define PSLITE_VAN_VERBS_PROVIDER_H

#include "van/verbs/plan.h"

struct rdma_provider {
  uint32_t vendor; /* as ibv_query_device gives it */
  bool has_unsafe_srq;
  bool has_unsafe_resize; /* of a completion queue */
  /* Unless a queue pair is told which operations it will post, each entry of its send queue is
   * twice as large as `costs` says. */
  bool needs_operations;
  struct rdma_queue_costs costs;
};

/* A vendor that is not known gets mlx5's costs and no quirks. */
struct rdma_provider rdma_provider_find(uint32_t vendor);

#endif
