/* A set of shards as an array of words, with one bit for each shard. */
#ifndef PSLITE_SHARDS_SHARD_BITS_H
#define PSLITE_SHARDS_SHARD_BITS_H

#include "base/util.h"

/* The count of shards is a multiple of 64. */
static inline size_t bits_size(uint32_t shard_count) {
  return shard_count / 64 * sizeof(uint64_t);
}

static inline bool bits_have(const uint64_t *bits, uint32_t shard) {
  return bits[shard / 64] >> shard % 64 & 1;
}

static inline void bits_add(uint64_t *bits, uint32_t shard) {
  bits[shard / 64] |= UINT64_C(1) << shard % 64;
}

static inline void bits_remove(uint64_t *bits, uint32_t shard) {
  bits[shard / 64] &= ~(UINT64_C(1) << shard % 64);
}

/* Sets `common` to the shards that both sets have, and returns whether there are any. */
static inline bool bits_intersect(uint64_t *common, const uint64_t *a, const uint64_t *b,
                                  uint32_t shard_count) {
  uint64_t any = 0;
  for (uint32_t word = 0; word < shard_count / 64; word++)
    any |= common[word] = a[word] & b[word];
  return any != 0;
}

#endif
