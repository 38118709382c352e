/* How much a node may still pin. It is an estimate: the registration is the truth. The owner makes
 * one call at a time. */
#ifndef PSLITE_MEMORY_BUDGET_H
#define PSLITE_MEMORY_BUDGET_H

#include "memory/registry.h"

static inline size_t saturating_subtract(size_t a, size_t b) {
  return a > b ? a - b : 0;
}

/* The process's RLIMIT_MEMLOCK (SIZE_MAX: none) and VmPin. */
struct memlock {
  size_t soft;
  size_t hard;
  size_t pinned;
};

struct memlock budget_read_memlock(void);

/* CAP_IPC_LOCK lifts the limit, but not in a user namespace, so only a trial tells. */
enum binding { LIMIT_UNTRIED, LIMIT_BINDS, LIMIT_LIFTED };

struct budget {
  struct registry *registry;
  _Atomic enum binding binding; /* any thread may read it */
  atomic_size_t set_aside;      /* and may write this */
};

/* For a new registrar: raises the soft limit to the hard one. */
void budget_start(struct budget *budget);

/* As budget_read_memlock, with at least this node's own regions counted as pinned. Any thread. */
struct memlock budget_memlock(const struct budget *budget);

/* The limit less what is pinned; SIZE_MAX if no limit binds. `wanted` is what the caller is about
 * to pin, or 0: a trial pins more than the limit, so a high one is tried only when in the way. */
size_t budget_room(struct budget *budget, size_t wanted);

/* That room, less what is set aside. */
size_t budget_available(struct budget *budget, size_t wanted);

/* What all slabs together may pin, leaving a quarter to the application; or SIZE_MAX. */
size_t budget_for_slabs(struct budget *budget, size_t wanted);

/* Whether the device has `count` more regions, beside a few that are kept for the van. */
bool budget_has_regions(const struct budget *budget, size_t count);

#endif
