/* The sum of one piece of a tensor. A worker adds its piece either densely, one chunk at a time, or
 * as packed blocks. The result has the same bits as if every worker had sent it densely. The owner
 * does any locking. */
#ifndef PSLITE_REDUCE_SUM_H
#define PSLITE_REDUCE_SUM_H

#include "reduce/blocks.h"
#include "reduce/overflow.h"

struct sum {
  const struct type_loops *type;
  char *sums;
  size_t size;   /* in bytes of the piece as workers send it, like all sizes and offsets here */
  size_t filled; /* the sums up to this offset have been written densely */
  bool has_blocks;
  struct blocks any, all; /* the blocks that are set in any packed piece, and in all of them */
  uint64_t divisor;
  struct overflow overflow;
};

/* Returns the loops for a sum of `type` that will be divided by `divisor`. */
const struct type_loops *sum_choose_loops(const struct loops *loops, pslite_type type,
                                          uint64_t divisor);

/* `sums` is aligned, and has room for the piece in the type that accumulates it. */
void sum_init(struct sum *sum, const struct type_loops *type, uint64_t divisor, size_t size,
              void *sums);
void sum_destroy(struct sum *sum);

/* Adds a dense chunk. The chunks of each worker must come in order. */
void sum_add(struct sum *sum, size_t offset, const char *bytes, size_t size);

/* Adds a packed piece. All packed pieces of one sum must have the same block size. */
void sum_add_blocks(struct sum *sum, const struct blocks *blocks, const char *bytes);

/* Divides, and rounds to the type that workers send. If any worker sent the piece densely, `sums`
 * then starts with the result. Returns the size of the packed result, or 0 if none sent blocks. */
size_t sum_finish(struct sum *sum);

/* Writes the packed result, after sum_finish. */
void sum_pack(const struct sum *sum, char *packed);

#endif
