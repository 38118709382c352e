/* The loops that convert, add and divide arrays of numbers. There is one set of loops for each
 * instruction set. All sets give the same bits, except for the payload of a sum of two NaNs. No
 * pointer needs to be aligned. The loops keep no state, so any thread may call them. */
#ifndef PSLITE_REDUCE_LOOPS_H
#define PSLITE_REDUCE_LOOPS_H

#include "base/util.h"
#include "pslite/aggregate.h"

#define TYPE_COUNT 5

typedef void (*sum_loop)(void *sums, const void *numbers, size_t count);

/* The loops of one type. "Numbers" have the type that workers send. "Sums" have the type in which
 * those are accumulated, which may be wider. */
struct type_loops {
  const char *name;
  size_t size, sum_size;
  pslite_type sum_type;
  sum_loop set, add; /* sums = numbers, and sums += numbers */
  /* Sets numbers = sums / divisor. The two arrays may start at the same address. */
  void (*get)(void *numbers, const void *sums, size_t count, uint64_t divisor);
  /* Does what `add` does, but may stop early, and always stops before a sum that is not finite.
   * Returns how many numbers it added. It is NULL if the sums cannot overflow to infinity. */
  size_t (*add_finite)(void *sums, const void *numbers, size_t count);
};

struct loops {
  const char *name;
  struct type_loops types[TYPE_COUNT];
  /* Sets bit i of `bits` if block i is not all zeros. `bits` must start clear. `block_size` is a
   * multiple of 64, and the last block may be short. */
  void (*scan)(uint64_t *bits, const void *bytes, size_t size, size_t block_size);
};

extern const struct loops portable_loops, avx2_loops, avx512_loops;

/* The loops of loops_wide.c. Their `sum_type` is the type in which `update` sees a mean. It is not
 * the type of their sums. */
extern const struct type_loops wide_loops[TYPE_COUNT];

/* These add partial sums of `wide_loops[PSLITE_INT32]` to each other. */
extern const struct type_loops int64_loops;

/* Returns the sets that this processor can run, the fastest at index 0, and NULL after the last. */
const struct loops *loops_available(size_t index);

#endif
