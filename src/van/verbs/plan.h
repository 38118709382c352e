/* How large the slabs and queues may be within what can be pinned. Pure arithmetic.
 *
 * Hardware pins its queues too, and the kernel charges them to the same limit. On Soft-RoCE,
 * which charges nothing, that room simply stays unused. */
#ifndef PSLITE_VAN_VERBS_PLAN_H
#define PSLITE_VAN_VERBS_PLAN_H

#include "base/util.h"

#define FULL_DEPTH 64 /* work requests that a link may have outstanding */
#define MIN_DEPTH 4
#define MAX_READS (FULL_DEPTH / 2)
#define AMPLE_RECEIVE_SLOTS 64 /* fewer count as a shallow queue */

/* What a provider pins for a queue pair, whose send queue has a power of two of entries. */
struct rdma_queue_costs {
  size_t send_entry;    /* bytes */
  unsigned spare_sends; /* entries that it adds to those asked for */
  unsigned extra_pages; /* for each queue pair, and for each completion queue */
};

/* What a node has and wants. */
struct rdma_needs {
  size_t room;      /* that may be pinned; SIZE_MAX: no limit */
  size_t pool_size; /* 0: no cap */
  size_t window;
  size_t endpoint_count;
  size_t link_count;
  size_t rail_count; /* the vans that share `room` and `pool_size`; at least 1 */
  size_t page_size;
  bool shares_receives; /* false: each link has a receive queue of its own */
  struct rdma_queue_costs costs;
  size_t max_region;      /* the device's limits: on one registration, */
  size_t max_work;        /* on a send queue, */
  size_t max_receives;    /* on a receive queue */
  size_t max_completions; /* and on a completion queue */
};

/* One van's part of the node's budget, divided. With several rails, only the first van makes a
 * transit slab. Every van still plans for one, because each registers it and is charged for it. */
struct rdma_budget {
  unsigned depth;
  size_t link_charge;    /* for one link's queues */
  size_t endpoint_share; /* for one endpoint's slabs and queues; SIZE_MAX: no limit */
  size_t slab_cap;       /* for one endpoint's slabs, by the pool's size; SIZE_MAX: no cap */
};

/* One endpoint's. */
struct rdma_plan {
  size_t transit_size;
  size_t message_size; /* of the slab of slots */
  size_t slot_size;
  unsigned receive_slots; /* for all links */
  unsigned link_slots;    /* of those, for one link's own receive queue; 0 if the links share one */
  unsigned send_slots;
  unsigned depth;
  unsigned reads; /* that a link may have in flight */
  size_t completions;
};

/* The window for a port of that speed. It is never less than `usual`, which suits 100 Gbit/s. */
size_t rdma_plan_window(uint64_t bits_per_second, size_t usual);

struct rdma_budget rdma_plan_budget(const struct rdma_needs *needs);

/* The largest plan that fits the budget and has at most `ceiling` bytes of slabs, or else the
 * smallest plan that there is. */
struct rdma_plan rdma_plan_endpoint(const struct rdma_needs *needs,
                                    const struct rdma_budget *budget, size_t link_count,
                                    size_t ceiling);

static inline size_t rdma_plan_slabs(const struct rdma_plan *plan) {
  return plan->transit_size + plan->message_size;
}

/* What hardware pins for a link's queues, and for an endpoint's. */
size_t rdma_plan_link_charge(const struct rdma_needs *needs, unsigned depth);
size_t rdma_plan_endpoint_charge(const struct rdma_needs *needs, const struct rdma_plan *plan);

#endif
