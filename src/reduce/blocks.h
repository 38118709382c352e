/* The sparse form of a piece of a tensor. The piece is divided into blocks of one size, and a block
 * is "set" if it is not all zeros. A packed piece consists of the piece's size in 8 bytes, one bit
 * for each block in words of 8 bytes, and then the blocks that are set. */
#ifndef PSLITE_REDUCE_BLOCKS_H
#define PSLITE_REDUCE_BLOCKS_H

#include "base/util.h"

/* A tensor is sent in pieces of at most this size, so that a piece stays in the cache. */
#define MAX_PIECE_SIZE (512 * KIB)
#define MIN_BLOCK_SIZE ((size_t)64)
#define MAX_BLOCK_SIZE (64 * KIB)
#define MAX_BLOCK_WORDS (MAX_PIECE_SIZE / MIN_BLOCK_SIZE / 64)
#define MAX_BLOCKS_HEADER_SIZE ((1 + MAX_BLOCK_WORDS) * sizeof(uint64_t))

struct blocks {
  size_t size, block_size;
  size_t words; /* how many words of `bits` are in use */
  uint64_t bits[MAX_BLOCK_WORDS];
};

/* A range of bytes. */
struct extent {
  size_t offset, size;
};

/* Describes a piece of `size` bytes in which no block is set. */
void blocks_init(struct blocks *blocks, size_t size, size_t block_size);

/* Moves `extent` to the next range of blocks whose bits equal `set`. `extent` starts zeroed.
 * Returns false after the last range. */
bool blocks_next(const struct blocks *blocks, bool set, struct extent *extent);

/* These return the size of the header of the packed piece, and the size of the blocks in it. */
size_t blocks_header_size(const struct blocks *blocks);
size_t blocks_set_size(const struct blocks *blocks);

/* Writes the packed piece. Each range of set blocks is read from `piece` at `stride` times its
 * offset. `widening` is 1, or 2 if the blocks hold sums that are twice as wide as their numbers. */
void blocks_pack(const struct blocks *blocks, const char *piece, size_t stride, size_t widening,
                 char *packed);

/* Reads a header. Returns where the blocks start, or NULL if `packed` is malformed. */
const char *blocks_read(struct blocks *blocks, size_t block_size, size_t widening,
                        const char *packed, size_t size);

#endif
