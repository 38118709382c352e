/* Says why memory could not be pinned, and what to do. Gathering the facts is apart from judging
 * them. Each text is a line or a few, the later ones indented, and has no final newline. */
#ifndef PSLITE_MEMORY_REFUSAL_H
#define PSLITE_MEMORY_REFUSAL_H

#include "memory/budget.h"
#include "memory/launch_environment.h"

#define REFUSAL_CAPACITY 1024

struct refusal {
  const char *call;
  size_t size;
  size_t margin; /* how much more than `size` the call may have been charged */
  int number;

  struct memlock memlock;
  bool lifted; /* the process may pin beyond its limit */
  size_t mappings, max_mappings;
  size_t regions, max_regions, max_region_size; /* the device's */
  enum launch_environment environment;
};

/* The facts as they are now. */
struct refusal refusal_gather(const struct budget *budget, const char *call, size_t size,
                              int number);

void refusal_explain(const struct refusal *refusal, char *text, size_t capacity);

/* Both of those, for the registrar's own call. */
void refusal_explain_pin(const struct budget *budget, size_t size, int number, char *text,
                         size_t capacity);

/* For a registration that was not tried, because it passes the budget or the device's regions.
 * `pool_share` is budget_for_slabs where that is the bound, and otherwise 0. */
void refusal_explain_budget(const struct budget *budget, size_t size, size_t pool_share, char *text,
                            size_t capacity);
void refusal_explain_regions(const struct budget *budget, char *text, size_t capacity);

void refusal_describe_limit(const struct memlock *memlock, char *text, size_t capacity);

#endif
