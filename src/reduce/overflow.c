#include "reduce/overflow.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

/* When the vector loop stops, this many numbers are added singly before it is tried again. */
#define BATCH 64

/* Returns the largest power of two that is at most 1 / addends. */
static double scale_of(const struct overflow *overflow) {
  double scale = 1;
  while (scale * (double)overflow->addends > 1)
    scale /= 2;
  return scale;
}

static bool is_scaled(const struct overflow *overflow, size_t index) {
  return overflow->is_scaled && overflow->is_scaled[index];
}

static void note_scaled(struct overflow *overflow, size_t index) {
  if (!overflow->is_scaled && !overflow->lacks_memory)
    overflow->is_scaled = calloc(overflow->count, sizeof(bool));
  if (overflow->is_scaled)
    overflow->is_scaled[index] = true;
  else
    overflow->lacks_memory = true;
}

/* Rounding can push the mean of very large numbers just past `largest`, so results are clamped. */
// NOLINTBEGIN(bugprone-macro-parentheses): `real` is a type
#define DEFINE_FOR(real, largest)                                                                  \
  static void add_##real(struct overflow *overflow, const struct type_loops *type, real *sums,     \
                         size_t first, const char *numbers, size_t count) {                        \
    real wide[BATCH], scale = (real)scale_of(overflow);                                            \
    type->set(wide, numbers, count);                                                               \
    for (size_t i = 0, at = first; i < count; i++, at++) {                                         \
      real sum = sums[at] + (is_scaled(overflow, at) ? wide[i] * scale : wide[i]);                 \
      if (isinf(sum) && isfinite(sums[at]) && isfinite(wide[i]) && !is_scaled(overflow, at)) {     \
        note_scaled(overflow, at);                                                                 \
        sum = sums[at] * scale + wide[i] * scale;                                                  \
      }                                                                                            \
      sums[at] = isinf(sum) && isfinite(sums[at]) && isfinite(wide[i])                             \
                     ? (sum < 0 ? -(largest) : (largest))                                          \
                     : sum;                                                                        \
    }                                                                                              \
  }                                                                                                \
  static void divide_##real(const struct overflow *overflow, real *sums, size_t first,             \
                            size_t count) {                                                        \
    real by = (real)overflow->addends, scaled_by = by * (real)scale_of(overflow);                  \
    for (size_t at = first; at < first + count; at++) {                                            \
      real mean = sums[at] / (overflow->is_scaled[at] ? scaled_by : by);                           \
      sums[at] = isinf(mean) && isfinite(sums[at]) ? (mean < 0 ? -(largest) : (largest)) : mean;   \
    }                                                                                              \
  }
// NOLINTEND(bugprone-macro-parentheses)

DEFINE_FOR(float, FLT_MAX)
DEFINE_FOR(double, DBL_MAX)

void overflow_add(struct overflow *overflow, const struct type_loops *type, void *sums,
                  size_t first, const char *numbers, size_t count) {
  for (size_t done = 0; done < count;) {
    if (!overflow->is_scaled)
      done += type->add_finite((char *)sums + (first + done) * type->sum_size,
                               numbers + done * type->size, count - done);
    size_t batch = min_size(count - done, BATCH);
    if (batch && type->sum_type == PSLITE_FLOAT64)
      add_double(overflow, type, sums, first + done, numbers + done * type->size, batch);
    else if (batch)
      add_float(overflow, type, sums, first + done, numbers + done * type->size, batch);
    done += batch;
  }
}

void overflow_divide(const struct overflow *overflow, void *sums, size_t first, size_t count) {
  if (overflow->type->sum_type == PSLITE_FLOAT64)
    divide_double(overflow, sums, first, count);
  else
    divide_float(overflow, sums, first, count);
}
