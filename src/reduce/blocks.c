#include "reduce/blocks.h"

#include <string.h>

static size_t count_blocks(const struct blocks *blocks) {
  return (blocks->size + blocks->block_size - 1) / blocks->block_size;
}

void blocks_init(struct blocks *blocks, size_t size, size_t block_size) {
  blocks->size = size;
  blocks->block_size = block_size;
  blocks->words = (count_blocks(blocks) + 63) / 64;
  memset(blocks->bits, 0, blocks->words * sizeof(uint64_t));
}

/* Returns the first block from `from` on whose bit equals `set`, or the end of the last word. */
static size_t find(const struct blocks *blocks, size_t from, bool set) {
  for (; from < blocks->words * 64; from = round_down(from, 64) + 64) {
    uint64_t word = blocks->bits[from / 64];
    word = (set ? word : ~word) >> from % 64;
    if (word)
      return from + (size_t)__builtin_ctzll(word);
  }
  return from;
}

bool blocks_next(const struct blocks *blocks, bool set, struct extent *extent) {
  size_t from = extent->offset + extent->size;
  if (from >= blocks->size)
    return false;
  size_t first = find(blocks, from >> __builtin_ctzl(blocks->block_size), set);
  size_t offset = first * blocks->block_size;
  if (offset >= blocks->size)
    return false;
  size_t end = min_size(find(blocks, first, !set) * blocks->block_size, blocks->size);
  *extent = (struct extent){offset, end - offset};
  return true;
}

size_t blocks_header_size(const struct blocks *blocks) {
  return (1 + blocks->words) * sizeof(uint64_t);
}

size_t blocks_set_size(const struct blocks *blocks) {
  size_t size = 0;
  for (struct extent extent = {0}; blocks_next(blocks, true, &extent);)
    size += extent.size;
  return size;
}

void blocks_pack(const struct blocks *blocks, const char *piece, size_t stride, size_t widening,
                 char *packed) {
  uint64_t size = blocks->size;
  memcpy(packed, &size, sizeof size);
  memcpy(packed + sizeof size, blocks->bits, blocks->words * sizeof(uint64_t));
  packed += blocks_header_size(blocks);
  for (struct extent extent = {0}; blocks_next(blocks, true, &extent);
       packed += widening * extent.size)
    memcpy(packed, piece + stride * extent.offset, widening * extent.size);
}

const char *blocks_read(struct blocks *blocks, size_t block_size, size_t widening,
                        const char *packed, size_t size) {
  uint64_t piece_size = 0;
  if (size < sizeof piece_size || block_size < MIN_BLOCK_SIZE || block_size > MAX_BLOCK_SIZE)
    return NULL;
  memcpy(&piece_size, packed, sizeof piece_size);
  if (piece_size > MAX_PIECE_SIZE)
    return NULL;
  blocks_init(blocks, piece_size, block_size);
  size_t header_size = blocks_header_size(blocks);
  if (size < header_size)
    return NULL;
  memcpy(blocks->bits, packed + sizeof piece_size, blocks->words * sizeof(uint64_t));
  return size == header_size + widening * blocks_set_size(blocks) ? packed + header_size : NULL;
}
