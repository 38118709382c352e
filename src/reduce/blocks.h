/* Which blocks of a piece are set, and its packed form: the piece's size in 8 bytes, a bit for each
 * block in words of 8 bytes, and then the blocks that are set. */
#ifndef PSLITE_REDUCE_BLOCKS_H
#define PSLITE_REDUCE_BLOCKS_H

#include "base/util.h"

/* A tensor travels in pieces of at most this size, which stay in cache from end to end. */
#define MAX_PIECE_SIZE (512 * KIB)
#define MIN_BLOCK_SIZE ((size_t)64)
#define MAX_BLOCK_SIZE (64 * KIB)
#define MAX_BLOCK_WORDS (MAX_PIECE_SIZE / MIN_BLOCK_SIZE / 64)

struct blocks {
  size_t size, block_size;
  size_t words; /* of `bits` that are in use */
  uint64_t bits[MAX_BLOCK_WORDS];
};

/* Bytes of a piece. */
struct extent {
  size_t offset, size;
};

/* With none set. */
void blocks_init(struct blocks *blocks, size_t size, size_t block_size);

/* Moves `extent`, which starts zeroed, to the next stretch of blocks that are set, or that are
 * clear. False after the last. */
bool blocks_next(const struct blocks *blocks, bool set, struct extent *extent);

size_t blocks_header_size(const struct blocks *blocks);
size_t blocks_set_size(const struct blocks *blocks);

/* Writes the header and the blocks. Block b is read from `piece` at `spread` times its offset. */
void blocks_pack(const struct blocks *blocks, const char *piece, size_t spread, char *packed);

/* Reads a header. Returns where the blocks start, or NULL if `packed` is malformed. */
const char *blocks_read(struct blocks *blocks, size_t block_size, const char *packed, size_t size);

#endif
