/* The sum of one piece of a tensor. An addend is either one worker's numbers, or a partial sum of
 * several workers. A partial sum has the type in which the numbers are accumulated, so it has not
 * been rounded or divided. An addend comes densely, one chunk at a time, or as packed blocks. The
 * result has the same bits as if every addend had come densely. The owner does any locking. */
#ifndef PSLITE_REDUCE_SUM_H
#define PSLITE_REDUCE_SUM_H

#include "reduce/blocks.h"
#include "reduce/overflow.h"

enum addend { ADDEND_NUMBERS, ADDEND_PARTIAL_SUM };

struct sum {
  const struct loops *loops;
  const struct type_loops *type;
  char *sums;
  size_t size;   /* in bytes of the piece as workers hold it, like all sizes and offsets here */
  size_t filled; /* the sums up to this offset have been written densely */
  bool has_blocks;
  struct blocks any, all; /* the blocks that are set in any packed piece, and in all of them */
  uint64_t divisor;
  struct overflow overflow;
};

/* Returns the loops for a sum of `type` that will be divided by `divisor`. */
const struct type_loops *sum_choose_loops(const struct loops *loops, pslite_type type,
                                          uint64_t divisor);

/* Returns how many times larger an addend is than the numbers that it stands for. */
static inline size_t addend_widening(enum addend addend, const struct type_loops *type) {
  return addend == ADDEND_PARTIAL_SUM && type->sum_size != type->size ? 2 : 1;
}

/* `sums` is aligned, and has room for the piece as a partial sum. */
void sum_init(struct sum *sum, const struct loops *loops, const struct type_loops *type,
              uint64_t divisor, size_t size, void *sums);
void sum_destroy(struct sum *sum);

/* Adds a dense chunk. The chunks of each addend must come in order. Here `offset` and `size` count
 * the addend's own bytes. */
void sum_add(struct sum *sum, enum addend addend, size_t offset, const char *bytes, size_t size);

/* Adds a packed piece. All packed pieces of one sum must have the same block size. */
void sum_add_blocks(struct sum *sum, enum addend addend, const struct blocks *blocks,
                    const char *bytes);

/* Ends the sum, in the form of `result`. As numbers, it is divided and rounded. A partial sum must
 * not have overflowed. If any addend came densely, `sums` then starts with the result. */
void sum_finish(struct sum *sum, enum addend result);

/* Says that `sums` now starts with the final numbers, which were computed from this partial sum
 * elsewhere. A block stays set if it was set in any addend, even if it has become all zeros. */
void sum_adopt_result(struct sum *sum);

/* After one of those two: the size of the packed result, which is 0 if no addend was packed. */
size_t sum_packed_size(const struct sum *sum, enum addend result);
void sum_pack(const struct sum *sum, enum addend result, char *packed);

#endif
