/* Summing servers and groups on a job, and numbers of each type worked out without the library. */
#ifndef PSLITE_TESTS_AGGREGATE_RIG_H
#define PSLITE_TESTS_AGGREGATE_RIG_H

#include "pslite/aggregate.h"
#include "support/job.h"
#include "support/requests.h"

#define TYPES 5
#define SUMMING(...)                                                                               \
  (pslite_aggregate_options) {                                                                     \
    .struct_size = sizeof(pslite_aggregate_options), __VA_ARGS__                                   \
  }
#define COLLECTIVE(...)                                                                            \
  (&(pslite_collective){.struct_size = sizeof(pslite_collective), __VA_ARGS__})
#define IN_PLACE(address, bytes) .values = (address), .out = (address), .size = (bytes)

/* A new application. Keys are placed by remainder. */
struct rig {
  struct job *job;
  uint32_t app;
  pslite_group *groups[JOB_MAX_RANKS];
  pslite_worker *workers[JOB_MAX_RANKS];
};

struct rig rig_open(struct job *job, pslite_aggregate_options options);
pslite_group *rig_open_group(const struct rig *rig, pslite_node *node, uint32_t flags);

/* Each asserts that the call starts. */
pslite_ticket *start_reduce(const struct rig *rig, int rank, const pslite_collective *collective);
pslite_ticket *start_broadcast(const struct rig *rig, int rank,
                               const pslite_collective *collective);
pslite_ticket *start_round(const struct rig *rig, int rank, const pslite_transfer *transfer);

void assert_all_succeed(pslite_ticket **tickets, int count);

/* Returns once every server has handled what this worker has sent so far. */
void rig_flush(const struct rig *rig, int rank);

/* Of a key with one float32. */
float pull_float(const struct rig *rig, uint64_t key);

size_t size_of(pslite_type type);
double number_at(pslite_type type, const void *numbers, size_t index);

/* Rounds to nearest even; an int32 towards zero. */
void set_number(pslite_type type, void *numbers, size_t index, double number);

/* Test memory with whole numbers from -20 to 20, whose sums are exact in every type. */
void *small_numbers(pslite_type type, size_t count, uint64_t seed);

/* The next of a repeatable series. */
uint64_t next_random(uint64_t *state);

#endif
