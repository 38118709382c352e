/* Keeps the average of finite numbers finite. A sum that would overflow is kept scaled down by a
 * power of two from then on, so every other sum has the bits that plain addition gives it. */
#ifndef PSLITE_REDUCE_OVERFLOW_H
#define PSLITE_REDUCE_OVERFLOW_H

#include "reduce/loops.h"

/* Of an array of `count` sums, each of `addends` numbers. The rest starts as zeros. */
struct overflow {
  const struct type_loops *type; /* has `add_finite` */
  size_t count;
  uint64_t addends;
  bool *is_scaled; /* for each sum; NULL until one has overflowed */
  bool lacks_memory;
};

/* Adds `count` numbers to the array `sums`, from its index `first`. */
void overflow_add(struct overflow *overflow, void *sums, size_t first, const char *numbers,
                  size_t count);

/* Where `is_scaled` is set: turns those sums into means, in the sums' own type. */
void overflow_divide(const struct overflow *overflow, void *sums, size_t first, size_t count);

#endif
