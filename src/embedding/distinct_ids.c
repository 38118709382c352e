#include "embedding/distinct_ids.h"

#include "embedding/declaration.h"

#include <string.h>

/* The hash table is a power of two, and at most half full. */
static size_t slot_count_for(size_t count) {
  return (size_t)2 << (64 - __builtin_clzll(max_size(count, 8) - 1));
}

size_t distinct_ids_size(size_t count) {
  return round_up(count * (sizeof(uint64_t) + sizeof(uint32_t)) +
                      slot_count_for(count) * sizeof(uint32_t),
                  CACHE_LINE);
}

struct distinct_ids distinct_ids_find(const uint64_t *ids, size_t count, void *memory) {
  struct distinct_ids found = {.ids = memory};
  found.indices = (uint32_t *)(found.ids + count);
  size_t mask = slot_count_for(count) - 1;
  /* A slot holds an index plus 1, or 0. */
  uint32_t *slots = memset(found.indices + count, 0, (mask + 1) * sizeof *slots);
  /* Whether an id is new is hard to predict, so the loop has no branch on that: it writes each id
   * as if it were new, and counts it only if it is. */
  for (size_t i = 0; i < count; i++) {
    uint64_t id = found.ids[found.count] = ids[i];
    size_t slot = mix_bits(id) & mask, index = min_size(slots[slot] - 1, found.count);
    while (UNLIKELY(found.ids[index] != id)) {
      slot = (slot + 1) & mask;
      index = min_size(slots[slot] - 1, found.count);
    }
    slots[slot] = (uint32_t)index + 1;
    found.indices[i] = (uint32_t)index;
    found.count += index == found.count;
  }
  return found;
}

/* Distinct ids are numbered as they first appear, so an id is new if its index is the next one. */
void distinct_ids_gather(struct row_gathering *gathering, const uint32_t *indices, const char *rows,
                         size_t count) {
  const struct type_loops *type = gathering->type;
  sum_loop repeat = gathering->adds ? type->add : type->set;
  size_t dim = gathering->dim, begun_count = gathering->begun_count;
  for (size_t i = 0; i < count; i++) {
    bool is_new = indices[i] == begun_count;
    begun_count += is_new;
    (is_new ? type->set : repeat)(gathering->sums[indices[i]], rows + i * dim * type->size, dim);
  }
  gathering->begun_count = begun_count;
}
