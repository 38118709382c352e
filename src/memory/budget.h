/* The budget estimates how much memory a node may still pin under RLIMIT_MEMLOCK. One budget covers
 * all domains, because the kernel charges each registration to the process. Only a registration
 * shows whether an estimate was right.
 *
 * The budget's owner makes one call at a time, unless a function says otherwise. */
#ifndef PSLITE_MEMORY_BUDGET_H
#define PSLITE_MEMORY_BUDGET_H

#include "memory/registry.h"

static inline size_t saturating_subtract(size_t a, size_t b) {
  return a > b ? a - b : 0;
}

/* The process's RLIMIT_MEMLOCK, where SIZE_MAX means no limit, and the bytes that it has pinned. */
struct memlock {
  size_t soft;
  size_t hard;
  size_t pinned;
};

/* Any thread may call. */
struct memlock budget_read_memlock(void);

/* Whether the kernel enforces the limit. CAP_IPC_LOCK lifts the limit, except in a user namespace,
 * so the only way to know is to try a registration above it. */
enum enforcement { LIMIT_UNTRIED, LIMIT_ENFORCED, LIMIT_LIFTED };

struct budget {
  struct registry *registry;
  _Atomic enum enforcement enforcement; /* any thread may read it */
};

/* Raises the soft limit to the hard limit. Call this before the first domain is attached. */
void budget_start(struct budget *budget);

/* As budget_read_memlock, but counts at least this node's own regions as pinned. Any thread may
 * call. */
struct memlock budget_memlock(const struct budget *budget);

/* Returns the sum of what the domains have set aside. */
size_t budget_set_aside(const struct budget *budget);

/* Returns the limit minus what is pinned, or SIZE_MAX if no limit is enforced. `charge` is what the
 * caller is about to add, or 0. Trying a high limit pins much memory, so it is tried only when
 * `charge` brings the process near it. */
size_t budget_room(struct budget *budget, size_t charge);

/* Whether `charge` more bytes fit into that room, beside what is set aside. */
bool budget_allows(struct budget *budget, size_t charge);

/* Returns the size that all pinned slabs together may have, or SIZE_MAX. A quarter of the budget
 * is left to the application. `wanted` is the size of the next slab, or 0. */
size_t budget_for_slabs(struct budget *budget, size_t wanted);

/* Whether the domain's device can hold `count` more regions, beside a few that its van needs. */
bool budget_has_regions(const struct domain *domain, size_t count);

/* Returns an attached domain that cannot hold `count` more regions, or NULL. */
const struct domain *budget_find_full_domain(const struct budget *budget, size_t count);

#endif
