/* Opens summing servers and groups on the nodes of a test job. */
#ifndef PSLITE_TESTS_COLLECTIVE_RIG_H
#define PSLITE_TESTS_COLLECTIVE_RIG_H

#include "pslite/aggregate.h"
#include "reduce/numbers.h"
#include "support/job.h"
#include "support/requests.h"

#define SUMMING(...)                                                                               \
  (pslite_aggregate_options) {                                                                     \
    .struct_size = sizeof(pslite_aggregate_options), __VA_ARGS__                                   \
  }
#define COLLECTIVE(...)                                                                            \
  (&(pslite_collective){.struct_size = sizeof(pslite_collective), __VA_ARGS__})
#define IN_PLACE(address, bytes) .values = (address), .out = (address), .size = (bytes)

/* One new application of the job. Its workers place keys by remainder. */
struct rig {
  struct job *job;
  uint32_t app;
  pslite_group *groups[JOB_MAX_RANKS];
  pslite_worker *workers[JOB_MAX_RANKS];
};

struct rig rig_open(struct job *job, pslite_aggregate_options options);
pslite_group *rig_open_group(const struct rig *rig, pslite_node *node, uint32_t flags);

/* Each of these starts a call on the group of worker `rank`, and asserts that it has started. */
pslite_ticket *start_reduce(const struct rig *rig, int rank, const pslite_collective *collective);
pslite_ticket *start_broadcast(const struct rig *rig, int rank,
                               const pslite_collective *collective);
pslite_ticket *start_round(const struct rig *rig, int rank, const pslite_transfer *transfer);

void assert_all_succeed(pslite_ticket **tickets, int count);

/* Returns once every server has handled what this worker has sent so far. */
void rig_flush(const struct rig *rig, int rank);

/* Pulls the value of a key that holds one float32. */
float pull_float(const struct rig *rig, uint64_t key);

/* Runs an all-reduce of `count` small numbers on every worker, and checks the result. */
void check_all_reduce(const struct rig *rig, pslite_type type, pslite_rule rule, size_t count);

/* Stretches of zeros, of negative zeros, and of numbers with NaNs and infinities among them. */
void *patchy_numbers(pslite_type type, size_t count, uint64_t seed);

/* Asserts that the numbers have the same bits, except that any NaN equals any other. */
void assert_same_numbers(pslite_type type, const char *a, const char *b, size_t count);

/* Starts a job whose nodes give several loopback addresses, and so count as several hosts. `hosts`
 * has one of the letters a to c for each of the job's members after the scheduler. */
struct job *job_start_on_hosts(const struct job_plan *plan, const char *hosts);

#endif
