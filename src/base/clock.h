/* Monotonic time. Every time and duration inside the library is in nanoseconds. */
#ifndef PSLITE_BASE_CLOCK_H
#define PSLITE_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define NEVER INT64_MAX

static inline int64_t clock_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * SECOND + now.tv_nsec;
}

/* Returns a number that changes at each of the kernel's ticks, every 1 to 10 ms. It is several
 * times cheaper than clock_now. */
static inline int64_t clock_tick(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * SECOND + now.tv_nsec;
}

/* Returns the time that lies `seconds` from now. Returns NEVER for a negative or huge number. */
static inline int64_t clock_after(double seconds) {
  return seconds >= 0 && seconds < 4e9 ? clock_now() + (int64_t)(seconds * 1e9) : NEVER;
}

static inline int64_t clock_earlier(int64_t a, int64_t b) {
  return a < b ? a : b;
}

static inline struct timespec clock_timespec(int64_t time) {
  return (struct timespec){.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
}

#endif
