#include "throughput/latency.h"

#include <math.h>
#include <time.h>

#define STEPS (1 << HISTOGRAM_STEP_BITS)

int64_t latency_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

int64_t latency_deadline(double seconds) {
  return latency_now() + (int64_t)(seconds * 1e9);
}

double latency_seconds_since(int64_t start) {
  return (double)(latency_now() - start) / 1e9;
}

/* A bucket's number is like a float's bits: an exponent, then the time's leading digits. */
void histogram_add(struct histogram *histogram, int64_t nanoseconds) {
  uint64_t time = (uint64_t)nanoseconds;
  int shift = time < STEPS ? 0 : 63 - __builtin_clzll(time) - HISTOGRAM_STEP_BITS;
  atomic_fetch_add(&histogram->counts[(uint64_t)shift * STEPS + (time >> shift)], 1);
}

static double middle_of(int bucket) {
  int shift = bucket < STEPS ? 0 : bucket / STEPS - 1;
  return ldexp(bucket - shift * STEPS + 0.5, shift);
}

double histogram_quantile(const struct histogram *histogram, double fraction) {
  uint64_t total = 0;
  for (int i = 0; i < HISTOGRAM_BUCKETS; i++)
    total += histogram->counts[i];
  uint64_t seen = 0;
  for (int i = 0; i < HISTOGRAM_BUCKETS; i++) {
    seen += histogram->counts[i];
    if (seen > 0 && (double)seen >= fraction * (double)total)
      return middle_of(i) / 1e3;
  }
  return 0;
}
