#include "memory/arena.h"

#include "base/error.h"
#include "base/text.h"

#include <stdlib.h>

#define WORD_BITS 64
/* Pages are committed this far ahead, so that small runs don't cost a system call each. */
#define COMMIT_STEP (64 * KIB)

static size_t chunks_in(size_t size) {
  return (size + CHUNK_SIZE - 1) / CHUNK_SIZE;
}

static size_t word_count(const struct arena *arena) {
  return arena->size / CHUNK_SIZE / WORD_BITS + 1;
}

/* Returns the first bit in [from, end) that has `value`, or `end` if there is none. */
static size_t find_bit(const uint64_t *bits, size_t from, size_t end, bool value) {
  uint64_t flip = value ? 0 : UINT64_MAX;
  while (from < end) {
    uint64_t word = (bits[from / WORD_BITS] ^ flip) >> (from % WORD_BITS);
    if (word)
      return min_size(from + (size_t)__builtin_ctzll(word), end);
    from = round_down(from, WORD_BITS) + WORD_BITS;
  }
  return end;
}

static void flip_bits(uint64_t *bits, size_t from, size_t count) {
  while (count) {
    size_t part = min_size(count, WORD_BITS - from % WORD_BITS);
    bits[from / WORD_BITS] ^= UINT64_MAX >> (WORD_BITS - part) << (from % WORD_BITS);
    from += part;
    count -= part;
  }
}

pslite_status arena_init(struct arena *arena, struct region *region, size_t offset, size_t size,
                         struct error *error) {
  *arena = (struct arena){.region = region, .base = region->address + offset, .size = size};
  arena->taken = calloc(2 * word_count(arena), sizeof *arena->taken);
  if (!arena->taken) {
    *arena = (struct arena){0};
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory for the map of a slab of %s",
                size_text(size).text);
  }
  arena->parked = arena->taken + word_count(arena);
  if (region_has(region, REGION_PINNED))
    arena->committed = size;
  return PSLITE_OK;
}

void arena_destroy(struct arena *arena) {
  free(arena->taken);
  *arena = (struct arena){0};
}

static void free_parked(struct arena *arena) {
  if (LIKELY(!arena->parked_size) || region_quarantined(arena->region))
    return;
  for (size_t i = 0; i < word_count(arena); i++) {
    arena->taken[i] &= ~arena->parked[i];
    arena->parked[i] = 0;
  }
  arena->used -= arena->parked_size;
  arena->parked_size = 0;
  arena->first_free = 0;
}

static bool commit_up_to(struct arena *arena, size_t end) {
  if (LIKELY(end <= arena->committed))
    return true;
  end = min_size(round_up(end, COMMIT_STEP), arena->size);
  size_t offset = (size_t)(arena->base - arena->region->address) + arena->committed;
  if (region_commit(arena->region, offset, end - arena->committed) != 0)
    return false;
  arena->committed = end;
  return true;
}

/* Returns the first chunk of the lowest free run of `count` chunks, or SIZE_MAX. */
static size_t find_run(struct arena *arena, size_t count) {
  size_t total = arena->size / CHUNK_SIZE;
  size_t start = find_bit(arena->taken, arena->first_free, total, false);
  arena->first_free = start;
  while (start + count <= total) {
    size_t end = find_bit(arena->taken, start, start + count, true);
    if (end == start + count)
      return start;
    start = find_bit(arena->taken, end, total, false);
  }
  return SIZE_MAX;
}

void *arena_take(struct arena *arena, size_t size) {
  free_parked(arena);
  if (!size || size > arena->size - arena->used)
    return NULL;
  size_t count = chunks_in(size);
  size_t start = find_run(arena, count);
  if (start == SIZE_MAX || !commit_up_to(arena, (start + count) * CHUNK_SIZE))
    return NULL;
  flip_bits(arena->taken, start, count);
  arena->used += count * CHUNK_SIZE;
  if (start == arena->first_free)
    arena->first_free += count;
  return arena->base + start * CHUNK_SIZE;
}

bool arena_has_committed_run(struct arena *arena, size_t size) {
  free_parked(arena);
  size_t start = size <= arena->size - arena->used ? find_run(arena, chunks_in(size)) : SIZE_MAX;
  return start != SIZE_MAX && (start + chunks_in(size)) * CHUNK_SIZE <= arena->committed;
}

void arena_give(struct arena *arena, void *address, size_t size) {
  size_t start = (size_t)((char *)address - arena->base) / CHUNK_SIZE;
  size_t count = chunks_in(size);
  if (UNLIKELY(region_quarantined(arena->region))) {
    flip_bits(arena->parked, start, count);
    arena->parked_size += count * CHUNK_SIZE;
    return;
  }
  flip_bits(arena->taken, start, count);
  arena->used -= count * CHUNK_SIZE;
  arena->first_free = min_size(arena->first_free, start);
}

bool arena_empty(struct arena *arena) {
  free_parked(arena);
  return arena->used == 0;
}
