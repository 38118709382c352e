/* The loops that touch every number, for each instruction set. No pointer need be aligned. Every
 * set gives the same bits, but for the payload of a sum of two NaNs. */
#ifndef PSLITE_REDUCE_LOOPS_H
#define PSLITE_REDUCE_LOOPS_H

#include "base/util.h"
#include "pslite/aggregate.h"

#define TYPE_COUNT 5

typedef void (*sum_loop)(void *sums, const void *numbers, size_t count);

/* Numbers have the type that travels, and sums the type that accumulates it. */
struct type_loops {
  const char *name;
  size_t size, sum_size;
  pslite_type sum_type;
  sum_loop set, add;
  /* Divides sums into numbers, which may start where the sums do. */
  void (*get)(void *numbers, const void *sums, size_t count, uint64_t divisor);
  /* As `add`, but may stop early, and does before a sum that is not finite. Returns how many it
   * added. NULL where sums can't overflow to infinity. */
  size_t (*add_finite)(void *sums, const void *numbers, size_t count);
};

struct loops {
  const char *name;
  struct type_loops types[TYPE_COUNT];
  /* Sets bit i of `bits`, which are clear, if block i is not all zeros. `block_size` is a multiple
   * of 64, and the last block may be short. */
  void (*scan)(uint64_t *bits, const void *bytes, size_t size, size_t block_size);
};

extern const struct loops portable_loops, avx2_loops, avx512_loops;

/* Their `sum_type` is the type of a mean as `update` sees it, and not that of their sums. */
extern const struct type_loops wide_loops[TYPE_COUNT];

/* Those that this processor runs, fastest first; NULL after the last. */
const struct loops *loops_available(size_t index);

#endif
