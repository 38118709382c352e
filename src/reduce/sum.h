/* The sum of one piece, to which workers add densely, a part at a time, or in packed blocks. It has
 * the bits that it would have if all had sent it densely. Not thread-safe. */
#ifndef PSLITE_REDUCE_SUM_H
#define PSLITE_REDUCE_SUM_H

#include "reduce/blocks.h"
#include "reduce/overflow.h"

struct sum {
  const struct type_loops *type;
  char *sums;
  size_t size;   /* of the piece as it travels; so are all offsets */
  size_t filled; /* how much of the sums, from their start, has been written densely */
  bool has_blocks;
  struct blocks any, all; /* that any packed contribution has, and that all have */
  uint64_t divisor;
  struct overflow overflow;
};

/* The loops for a sum of `type` that will be divided by `divisor`. */
const struct type_loops *sum_choose_loops(const struct loops *loops, pslite_type type,
                                          uint64_t divisor);

/* `sums` is aligned, and has room for the piece in the type that accumulates it. */
void sum_init(struct sum *sum, const struct type_loops *type, uint64_t divisor, size_t size,
              void *sums);
void sum_destroy(struct sum *sum);

/* Each worker's parts come in order. */
void sum_add(struct sum *sum, size_t offset, const char *bytes, size_t size);

/* `blocks` are of the same size as any before. */
void sum_add_blocks(struct sum *sum, const struct blocks *blocks, const char *bytes);

/* Divides, and rounds to the type that travels. If any worker sent the piece densely, `sums` then
 * starts with the result. Returns the size of the packed result, or 0 if nobody sent blocks. */
size_t sum_finish(struct sum *sum);

void sum_pack(const struct sum *sum, char *packed);

#endif
