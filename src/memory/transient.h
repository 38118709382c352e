/* Pins a piece of the caller's memory for just the time of its transfer. Such a region is never
 * listed in the index and never used by a later request, so it cannot become stale.
 *
 * That pays only if pinning is much faster than copying. The kernel pins small pages about as fast
 * as a core copies them, and huge pages many times faster; devices differ too. So every pin is
 * timed, and after a slow one the node stages for a while.
 *
 * The owner makes one call at a time, unless a function says otherwise. */
#ifndef PSLITE_MEMORY_TRANSIENT_H
#define PSLITE_MEMORY_TRANSIENT_H

#include "memory/budget.h"

struct transients {
  struct budget *budget;
  struct log *log;
  enum transient_pins mode;
  _Atomic int64_t paused_until;
  unsigned generation; /* of the registry, when `is_fork_safe` was found out */
  bool is_fork_safe;
  size_t allowance;      /* the most that the transient regions may be charged together */
  int64_t allowance_end; /* when that must be worked out again */
};

/* Whether transients_pin is worth a call. Any thread may call. */
bool transients_are_wanted(const struct transients *transients);

/* Returns a pinned region of exactly that range with one reference, or NULL. */
struct region *transients_pin(struct transients *transients, char *address, size_t size,
                              unsigned traits);

#endif
