/* A set of shards, as runs of consecutive numbers. A server's shards usually form few runs. */
#ifndef PSLITE_EMBEDDING_SHARD_RUNS_H
#define PSLITE_EMBEDDING_SHARD_RUNS_H

#include "base/util.h"

struct shard_run {
  uint32_t first, end;
};

/* The runs are in rising order, and none is empty. */
struct shard_runs {
  const struct shard_run *all;
  size_t count;
};

#define EACH_SHARD(number, runs)                                                                   \
  for (size_t number##_run = 0; number##_run < (runs).count; number##_run++)                       \
    for (uint32_t number = (runs).all[number##_run].first;                                         \
         (number) < (runs).all[number##_run].end; (number)++)

static inline size_t shard_runs_total(struct shard_runs runs) {
  size_t total = 0;
  for (size_t i = 0; i < runs.count; i++)
    total += runs.all[i].end - runs.all[i].first;
  return total;
}

#endif
