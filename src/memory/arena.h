/* Cuts a part of a region into runs of whole chunks, lowest address first so that reused memory is
 * still in cache. It has no lock: its owner provides one. */
#ifndef PSLITE_MEMORY_ARENA_H
#define PSLITE_MEMORY_ARENA_H

#include "base/error.h"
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
  uint64_t *parked; /* the taken chunks that were given back during a quarantine */
  size_t parked_size;
  size_t first_free; /* no chunk below this one is free */
};

/* `offset` and `size` are multiples of CHUNK_SIZE. */
pslite_status arena_init(struct arena *arena, struct region *region, size_t offset, size_t size,
                         struct error *error);

/* Harmless for a zeroed arena. */
void arena_destroy(struct arena *arena);

/* The first free run that holds `size` bytes (not 0). NULL if there is none, or no pages for it. */
void *arena_take(struct arena *arena, size_t size);

/* `size` is the one that was asked for. While the region is quarantined, the run stays in use. */
void arena_give(struct arena *arena, void *address, size_t size);

/* Whether nothing is in use, counting as free what an ended quarantine held. */
bool arena_empty(struct arena *arena);

#endif
