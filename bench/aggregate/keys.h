/* The keys of the benchmark of scalar values, for pslite's program and ps-lite's alike. */
#ifndef BENCH_AGGREGATE_KEYS_H
#define BENCH_AGGREGATE_KEYS_H

#include <stddef.h>
#include <stdint.h>

/* Writes sorted keys, spread over the whole range, and returns how many: all `count` of them if
 * `draw` is 0, and otherwise a random tenth that depends on it. */
static inline size_t choose_keys(uint64_t *keys, size_t count, uint64_t draw) {
  size_t chosen = 0;
  uint64_t state = draw;
  for (size_t i = 0; i < count; i++) {
    state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    if (!draw || (state >> 33) % 10 == 0)
      keys[chosen++] = UINT64_MAX / count * i;
  }
  return chosen;
}

#endif
