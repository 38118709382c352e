/* What the programs of this benchmark share. Each prints a line of JSON with median times. */
#ifndef BENCH_AGGREGATE_TIMING_H
#define BENCH_AGGREGATE_TIMING_H

#include <pslite/pslite.h>

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define MAX_REPEATS 100

static inline void fail(const char *message) {
  fprintf(stderr, "%s\n", message);
  exit(EXIT_FAILURE);
}

static inline void check(pslite_status status) {
  if (status != PSLITE_OK)
    fail(pslite_last_error());
}

static inline void *allocate(size_t size) {
  void *memory = aligned_alloc(4096, (size / 4096 + 1) * 4096);
  if (!memory)
    fail("out of memory");
  return memory;
}

static inline size_t parse_count(const char *text, size_t most) {
  char *end;
  size_t count = strtoull(text, &end, 10);
  if (*end || !count || count > most)
    fail("a count is out of range");
  return count;
}

static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Waits for the ticket, and returns the time since `start`. */
static inline double time_until(pslite_ticket *ticket, double start) {
  check(pslite_wait(ticket, PSLITE_FOREVER));
  pslite_release(ticket);
  return now() - start;
}

static inline int compare_times(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double median(double *times, size_t count) {
  qsort(times, count, sizeof *times, compare_times);
  return times[count / 2];
}

/* Joins the job; a server sums. */
static inline pslite_node *start_summing(void) {
  pslite_node *node;
  check(pslite_start(NULL, &node));
  if (pslite_roles(node) & PSLITE_SERVER)
    check(pslite_aggregate(node, NULL));
  return node;
}

#endif
