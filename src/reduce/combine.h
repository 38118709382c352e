/* Combines several arrays of numbers, element by element, with any of a communicator's reductions.
 * The functions keep no state, so any thread may call them. No pointer needs to be aligned. */
#ifndef PSLITE_REDUCE_COMBINE_H
#define PSLITE_REDUCE_COMBINE_H

#include "base/error.h"
#include "pslite/communicator.h"
#include "reduce/loops.h"

/* Sets to = left (operator) right, for arrays of `size` bytes. `to` may be either operand. */
typedef void (*combine_loop)(char *to, const char *left, const char *right, size_t size);
typedef void (*divide_loop)(void *to, const void *from, size_t count, uint64_t divisor);

/* How to do one reduction on one type. A partial result is the combination of some of the arrays.
 * It has not been divided, and for a 16-bit float it consists of float32. */
struct combiner {
  size_t value_size;  /* of one value; a complex value has two numbers */
  size_t number_size; /* of one number */
  size_t widening;    /* how many times larger a partial result is than the values: 1 or 2 */
  combine_loop apply; /* works on partial results */
  divide_loop divide;
  const struct type_loops *floats; /* NULL for integers */
  pslite_type float_type;          /* valid if `floats` is */
  bool adds;
  uint64_t divisor;
};

/* Returns a word such as "sum". `reduction` must be valid. */
const char *reduction_name(pslite_reduction reduction);

/* `count` is the number of arrays of the whole reduction, by which an average is divided. Fails if
 * the type is unknown or lacks the reduction. */
pslite_status combiner_choose(const char *name, pslite_reduction reduction, uint64_t count,
                              struct combiner *combiner, struct error *error);

struct operand {
  char *address;
  bool is_partial;
};

static inline size_t operand_size(const struct combiner *combiner, bool is_partial, size_t size) {
  return is_partial ? size * combiner->widening : size;
}

/* Combines `count` operands, which are at least two, from the first to the last. Each stands for
 * `size` bytes of values. `result` may be one of the operands, if it has the same form. */
void combine(const struct combiner *combiner, const struct operand *operands, size_t count,
             size_t size, struct operand result);

#endif
