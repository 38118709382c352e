/* Explains why memory could not be pinned, and what the user can do. Gathering the facts is
 * separate from judging them, so that tests can supply the facts. An explanation may have several
 * lines. The later lines are indented, and the last one has no newline. */
#ifndef PSLITE_MEMORY_REFUSAL_H
#define PSLITE_MEMORY_REFUSAL_H

#include "memory/budget.h"
#include "memory/launch_environment.h"

#define REFUSAL_CAPACITY 1024

struct refusal {
  const char *call;
  size_t size;
  size_t margin; /* how much more than `size` may have been charged when the call failed */
  int number;    /* the call's errno */

  struct memlock memlock;
  bool lifted;           /* the process may pin more than its limit */
  unsigned domain_count; /* how many devices the memory was to be registered with */
  size_t mappings, max_mappings;
  size_t regions, max_regions, max_region_size; /* of the device that refused */
  enum launch_environment environment;
};

/* Returns the present facts about a call that failed on the domain's device. */
struct refusal refusal_gather(const struct budget *budget, const struct domain *domain,
                              const char *call, size_t size, int number);

void refusal_explain(const struct refusal *refusal, char *text, size_t capacity);

/* Gathers the facts about a registration that failed, and explains them. */
void refusal_explain_pin(const struct budget *budget, const struct pin_result *result, char *text,
                         size_t capacity);

/* Explains why `call` was not tried for a region of `size` bytes: the region does not fit into the
 * budget. `pool_share` is budget_for_slabs if that was the bound, and otherwise 0. */
void refusal_explain_budget(const struct budget *budget, const char *call, size_t size,
                            size_t pool_share, char *text, size_t capacity);

/* Explains that the domain's device has too few regions left for a node that has `regions`. */
void refusal_explain_regions(const struct domain *domain, size_t regions, char *text,
                             size_t capacity);

/* See memory_describe_limit. */
void refusal_describe_limit(const struct memlock *memlock, char *text, size_t capacity);

#endif
