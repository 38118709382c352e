/* The arithmetic on one row of an embedding table: its initial values, and a step of the optimiser.
 * A row is its values, followed by the optimiser's state. There is one set of functions for each
 * instruction set, and all sets give the same bits on x86-64 and on arm64. Any thread may call. */
#ifndef PSLITE_EMBEDDING_ROW_MATH_H
#define PSLITE_EMBEDDING_ROW_MATH_H

#include "embedding/declaration.h"

/* What all rows of one step have in common. */
struct update {
  size_t dim;
  double step_size, eps;
  double rate1, rate2; /* one minus each of Adam's betas */
};

typedef void (*update_function)(void *row, const void *gradient, const struct update *update);

/* The first index of each array is 0 for float32, and 1 for float64. */
struct row_math {
  /* Writes the values, and no state. */
  void (*initialize[2])(void *row, const struct declaration *declaration, uint64_t id);
  update_function update[2][PSLITE_ADAM + 1];
};

/* Returns the sets that this processor can run, the fastest at index 0, and NULL after the last. */
const struct row_math *row_math_available(size_t index);

/* Sets the optimiser's state to that of a new row. */
void row_reset_state(void *row, const struct declaration *declaration);

/* `step` counts from 1. */
struct update update_for_step(const struct declaration *declaration, double lr, uint64_t step);

#endif
