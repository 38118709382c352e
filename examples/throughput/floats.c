#include "throughput/floats.h"

#include <inttypes.h>
#include <stdio.h>

/* A prime, so that a piece that lands in the wrong place doesn't match there. */
#define PERIOD 251

_Static_assert(TALLY_PEAK < (1 << 24) / PERIOD, "sums must be exact in float32");

static inline __attribute__((always_inline)) void add(float *restrict sums,
                                                      const float *restrict values, size_t count) {
  for (size_t i = 0; i < count; i++)
    sums[i] += values[i];
}

/* Chosen by hand: target_clones needs a resolver, which runs before ThreadSanitizer is ready. */
#ifdef __x86_64__
__attribute__((target("avx2"))) static void add_avx2(float *restrict sums,
                                                     const float *restrict values, size_t count) {
  add(sums, values, count);
}
#endif

void floats_add(float *restrict sums, const float *restrict values, size_t size) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    add_avx2(sums, values, size / sizeof(float));
    return;
  }
#endif
  add(sums, values, size / sizeof(float));
}

void floats_negate(float *values, size_t size) {
  for (size_t i = 0; i < size / sizeof(float); i++)
    values[i] = -values[i];
}

static int first_of(uint64_t key) {
  return 1 + (int)(key % PERIOD);
}

static int after(int number) {
  return number == PERIOD ? 1 : number + 1;
}

void floats_fill(float *values, size_t size, uint64_t key, int multiple) {
  int number = first_of(key);
  for (size_t i = 0; i < size / sizeof(float); i++, number = after(number))
    values[i] = (float)(number * multiple);
}

bool floats_check(const float *values, size_t size, uint64_t key, int multiple) {
  int number = first_of(key);
  for (size_t i = 0; i < size / sizeof(float); i++, number = after(number)) {
    if (values[i] != (float)(number * multiple)) {
      fprintf(stderr, "float %zu of key %" PRIu64 " is %.9g, and should be %d\n", i, key, values[i],
              number * multiple);
      return false;
    }
  }
  return true;
}
