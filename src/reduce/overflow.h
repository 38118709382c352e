/* Keeps the average of finite numbers finite. When a sum would overflow, it is scaled down by a
 * power of two, and stays scaled. Every other sum has the bits that plain addition gives it. */
#ifndef PSLITE_REDUCE_OVERFLOW_H
#define PSLITE_REDUCE_OVERFLOW_H

#include "reduce/loops.h"

/* Tracks an array of `count` sums, each of `addends` numbers. The other fields start as zeros. */
struct overflow {
  const struct type_loops *type; /* must have `add_finite` */
  size_t count;
  uint64_t addends;
  bool *is_scaled; /* one flag for each sum; NULL until one has overflowed */
  bool lacks_memory;
};

/* Adds `count` numbers of `type` to the array `sums`, from its index `first`. `type` must have
 * `add_finite`, and the same `sum_type` as the overflow's own. */
void overflow_add(struct overflow *overflow, const struct type_loops *type, void *sums,
                  size_t first, const char *numbers, size_t count);

/* Turns `count` sums into means of the same type. Call it only if `is_scaled` is not NULL. */
void overflow_divide(const struct overflow *overflow, void *sums, size_t first, size_t count);

#endif
