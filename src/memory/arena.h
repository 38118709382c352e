/* An arena allocates runs of whole chunks from a part of a region. It takes the lowest free
 * addresses, so that reused memory is likely to be in the cache. The arena's owner does any
 * locking. */
#ifndef PSLITE_MEMORY_ARENA_H
#define PSLITE_MEMORY_ARENA_H

#include "base/error.h"
#include "memory/region.h"
#include "pslite/status.h"

#define CHUNK_SIZE (4 * KIB)

struct arena {
  struct region *region; /* the arena holds no reference to it */
  char *base;
  size_t size;
  size_t used;
  size_t committed; /* how many bytes from `base` are known to have pages */
  uint64_t *taken;  /* a bit for each chunk */
  uint64_t *parked; /* the taken chunks that were given back during a quarantine */
  size_t parked_size;
  size_t first_free; /* no chunk below this one is free */
};

/* `offset` and `size` must be multiples of CHUNK_SIZE. */
pslite_status arena_init(struct arena *arena, struct region *region, size_t offset, size_t size,
                         struct error *error);

/* Does nothing for a zeroed arena. */
void arena_destroy(struct arena *arena);

/* Allocates `size` bytes. Returns NULL if `size` is 0, if no free run is large enough, or if the
 * host has no pages for it. */
void *arena_take(struct arena *arena, size_t size);

/* Whether arena_take would now give a run of `size` bytes that has its pages already. */
bool arena_has_committed_run(struct arena *arena, size_t size);

/* Frees a run. `size` must be what arena_take was given. If the region is quarantined, the run is
 * not reused until the quarantine ends. */
void arena_give(struct arena *arena, void *address, size_t size);

/* Whether no run is in use or held by a quarantine. */
bool arena_empty(struct arena *arena);

#endif
