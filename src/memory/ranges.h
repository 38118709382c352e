/* Keeps and pins the ranges of host memory that the caller has given to pslite_register. The owner
 * makes one call at a time. */
#ifndef PSLITE_MEMORY_RANGES_H
#define PSLITE_MEMORY_RANGES_H

#include "base/error.h"
#include "memory/budget.h"
#include "memory/index.h"

struct ranges {
  struct budget *budget;
  struct index *index;
  struct log *log;
  void *tree; /* a tree for tsearch, sorted by address and size */
};

/* The contracts are those of pslite_register and pslite_deregister. */
pslite_status ranges_add(struct ranges *ranges, const void *address, size_t size,
                         struct error *error);
pslite_status ranges_remove(struct ranges *ranges, const void *address, size_t size,
                            struct error *error);

/* Pins the ranges that are not pinned yet, as far as the budget allows. */
void ranges_pin_all(struct ranges *ranges);

void ranges_destroy(struct ranges *ranges);

#endif
