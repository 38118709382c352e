/* The index finds regions by address. Regions may overlap. Any thread may call. */
#ifndef PSLITE_MEMORY_INDEX_H
#define PSLITE_MEMORY_INDEX_H

#include "base/error.h"
#include "memory/region.h"
#include "pslite/status.h"

#include <pthread.h>

struct index_entry {
  uintptr_t start;
  uintptr_t reach; /* the highest end address of this entry and the entries before it */
  struct region *region;
};

struct index {
  /* All regions lie between these addresses. They are read without the lock. */
  atomic_uintptr_t low;
  atomic_uintptr_t high;
  _Alignas(CACHE_LINE) pthread_rwlock_t lock; /* also held while regions lose REGION_PINNED */
  struct index_entry *entries;                /* sorted by `start` */
  size_t count;
  size_t capacity;
};

void index_init(struct index *index);
void index_destroy(struct index *index);

/* The index takes no reference, so remove a region before dropping it. */
pslite_status index_add(struct index *index, struct region *region, struct error *error);
void index_remove(struct index *index, struct region *region);

/* See memory_find. */
struct region *index_find(struct index *index, const void *address, unsigned traits);

#endif
