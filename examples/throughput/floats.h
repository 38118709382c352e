/* The values that are pushed, and the sums that they must make. Sizes count bytes.
 *
 * A key's values are a fixed pattern of small whole numbers, so its sum is a multiple of that
 * pattern. Every few thousand pushes the values change sign, which keeps the sum exact in float32
 * however long the run. */
#ifndef THROUGHPUT_FLOATS_H
#define THROUGHPUT_FLOATS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TALLY_PEAK 4096

/* What a key's pushes have added up to. Starts as zeros. */
struct tally {
  int multiple;
  bool falling;
};

void floats_add(float *restrict sums, const float *restrict values, size_t size);
void floats_negate(float *values, size_t size);
void floats_fill(float *values, size_t size, uint64_t key, int multiple);

/* Prints the first wrong value, if there is one. */
bool floats_check(const float *values, size_t size, uint64_t key, int multiple);

/* Counts a completed push of `values`, and readies them for the next. */
static inline void tally_push(struct tally *tally, float *values, size_t size) {
  tally->multiple += tally->falling ? -1 : 1;
  if (tally->multiple == (tally->falling ? 1 : TALLY_PEAK)) {
    tally->falling = !tally->falling;
    floats_negate(values, size);
  }
}

#endif
