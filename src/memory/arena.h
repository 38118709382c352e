/* Cuts a part of a region into runs of whole chunks, lowest address first so that reused memory is
 * still in cache. It has no lock: its owner provides one. */
#ifndef PSLITE_MEMORY_ARENA_H
#define PSLITE_MEMORY_ARENA_H

#include "memory/region.h"
#include "pslite/status.h"

#define CHUNK_SIZE (4 * KIB)

struct arena {
  struct region *region; /* borrowed */
  char *base;
  size_t size;
  size_t used;
  size_t committed; /* of a shared region, the part that has been given pages */
  uint64_t *taken;  /* a bit for each chunk */
};

/* `offset` and `size` are multiples of CHUNK_SIZE. */
pslite_status arena_init(struct arena *arena, struct region *region, size_t offset, size_t size);

/* Harmless for a zeroed arena. */
void arena_destroy(struct arena *arena);

/* The first free run that holds `size` bytes (not 0), or NULL. */
void *arena_take(struct arena *arena, size_t size);

/* `size` is the one that was asked for. */
void arena_give(struct arena *arena, void *address, size_t size);

#endif
