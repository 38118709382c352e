#include "memory/index.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

void index_init(struct index *index) {
  /* The lock prefers writers, because a constant stream of lookups would otherwise starve them. */
  *index = (struct index){.lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
}

void index_destroy(struct index *index) {
  pthread_rwlock_destroy(&index->lock);
  free(index->entries);
}

static uintptr_t end_of(const struct region *region) {
  return (uintptr_t)region->address + region->size;
}

/* How many entries start at or below `address`. */
static size_t count_up_to(const struct index *index, uintptr_t address) {
  size_t low = 0;
  size_t high = index->count;
  while (low < high) {
    size_t middle = low + (high - low) / 2;
    if (index->entries[middle].start <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static void update_from(struct index *index, size_t position) {
  uintptr_t reach = position ? index->entries[position - 1].reach : 0;
  for (size_t i = position; i < index->count; i++) {
    reach = max_size(reach, end_of(index->entries[i].region));
    index->entries[i].reach = reach;
  }
  index->low = index->count ? index->entries[0].start : 0;
  index->high = reach;
}

static bool make_room(struct index *index) {
  if (index->count < index->capacity)
    return true;
  size_t capacity = max_size(2 * index->capacity, 16);
  struct index_entry *entries = realloc(index->entries, capacity * sizeof *entries);
  if (!entries)
    return false;
  index->entries = entries;
  index->capacity = capacity;
  return true;
}

pslite_status index_add(struct index *index, struct region *region, struct error *error) {
  pthread_rwlock_wrlock(&index->lock);
  bool room = make_room(index);
  if (room) {
    size_t position = count_up_to(index, (uintptr_t)region->address);
    struct index_entry *entry = &index->entries[position];
    memmove(entry + 1, entry, (index->count++ - position) * sizeof *entry);
    *entry = (struct index_entry){.start = (uintptr_t)region->address, .region = region};
    update_from(index, position);
  }
  pthread_rwlock_unlock(&index->lock);
  return room ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory for the index of regions");
}

static void remove_entry(struct index *index, const struct region *region) {
  for (size_t position = count_up_to(index, (uintptr_t)region->address); position--;) {
    struct index_entry *entry = &index->entries[position];
    if (entry->region == region) {
      memmove(entry, entry + 1, (--index->count - position) * sizeof *entry);
      update_from(index, position);
      return;
    }
  }
}

void index_remove(struct index *index, struct region *region) {
  pthread_rwlock_wrlock(&index->lock);
  remove_entry(index, region);
  pthread_rwlock_unlock(&index->lock);
}

struct region *index_find(struct index *index, const void *address, unsigned traits) {
  uintptr_t wanted = (uintptr_t)address;
  if (wanted >= index->high || wanted < index->low)
    return NULL;
  struct region *best = NULL;
  uintptr_t best_end = wanted;
  pthread_rwlock_rdlock(&index->lock);
  for (size_t i = count_up_to(index, wanted); i-- && index->entries[i].reach > best_end;) {
    struct region *region = index->entries[i].region;
    if (end_of(region) > best_end && region_has(region, traits)) {
      best = region;
      best_end = end_of(region);
    }
  }
  if (best)
    region_hold(best);
  pthread_rwlock_unlock(&index->lock);
  return best;
}
