/* Copies the keys and values of some shards out of a push. */
#ifndef PSLITE_SHARDS_PUSH_PART_H
#define PSLITE_SHARDS_PUSH_PART_H

#include "memory/memory.h"
#include "shards/shard_bits.h"

/* The arrays of a push, which the struct does not own. */
struct passed_push {
  const uint64_t *keys, *lengths;
  size_t key_count;
  const void *values;
  size_t values_size;
  struct region *region;
};

/* The keys of a push whose shards are in `bits`, or with `inverts` the others. */
struct push_filter {
  const struct passed_push *push;
  const uint64_t *bits;
  uint32_t shard_count;
  bool inverts;
};

/* Returns a push with only the counts of what the filter takes. */
struct passed_push push_part_measure(const struct push_filter *filter);

/* The size of the buffer that a measured part needs. */
size_t push_part_size(const struct passed_push *part);

/* Copies a measured part into such a buffer, and points `part` at the copy. */
void push_part_gather(const struct push_filter *filter, const struct buffer *buffer,
                      struct passed_push *part);

#endif
