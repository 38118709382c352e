/* Times a sample of the requests, into a histogram that is exact to 1%. */
#ifndef THROUGHPUT_LATENCY_H
#define THROUGHPUT_LATENCY_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define HISTOGRAM_STEP_BITS 6 /* each power of two is cut into 64 buckets */
#define HISTOGRAM_BUCKETS (64 << HISTOGRAM_STEP_BITS)

/* Starts as zeros. Any thread may add to it. */
struct histogram {
  _Atomic uint64_t counts[HISTOGRAM_BUCKETS];
};

/* For one chain of requests, each issued when the last has completed. Starts as zeros. */
struct stopwatch {
  unsigned skips;  /* before the next request that is timed */
  int64_t started; /* 0: the request in flight is not timed */
};

/* Monotonic nanoseconds. */
int64_t latency_now(void);

/* The time `seconds` from now. */
int64_t latency_deadline(double seconds);

double latency_seconds_since(int64_t start);

void histogram_add(struct histogram *histogram, int64_t nanoseconds);

/* The microseconds within which `fraction` of the samples lie; 0 without samples. */
double histogram_quantile(const struct histogram *histogram, double fraction);

/* Reading the clock would slow small requests down, so one in 17 is timed: a prime, which falls in
 * step with no batch. */
static inline void stopwatch_start(struct stopwatch *stopwatch, size_t request_size) {
  if (stopwatch->skips) {
    stopwatch->skips--;
    stopwatch->started = 0;
  } else {
    stopwatch->skips = request_size < 65536 ? 16 : 0;
    stopwatch->started = latency_now();
  }
}

/* Returns the time, or 0 if this request was not timed. */
static inline int64_t stopwatch_stop(const struct stopwatch *stopwatch,
                                     struct histogram *histogram) {
  if (!stopwatch->started)
    return 0;
  int64_t now = latency_now();
  histogram_add(histogram, now - stopwatch->started);
  return now;
}

#endif
