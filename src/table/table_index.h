/* A table's hash index, which finds the position of a key in the table's array of keys. A zeroed
 * struct has no slots. */
#ifndef PSLITE_TABLE_TABLE_INDEX_H
#define PSLITE_TABLE_TABLE_INDEX_H

#include "table/mapped_array.h"

struct slot {
  uint32_t hash;
  uint32_t next_position; /* the position plus one; 0 in a free slot */
};

struct table_index {
  struct mapped_array slots;
  unsigned bits;
};

static inline uint32_t index_hash(uint64_t key) {
  key = (key ^ key >> 31) * UINT64_C(0x9e3779b97f4a7c15);
  return (uint32_t)((key ^ key >> 29) * UINT64_C(0xbf58476d1ce4e5b9) >> 32);
}

/* Three quarters of the slots may be used. */
static inline size_t index_most_keys(unsigned bits) {
  return (size_t)3 << (bits - 2);
}

static inline struct slot *index_home(const struct table_index *index, uint32_t hash) {
  return (struct slot *)index->slots.address + (hash >> (32 - index->bits));
}

/* Returns the key's slot, or the free slot where the key belongs. */
static inline struct slot *index_find(const struct table_index *index, const uint64_t *keys,
                                      uint64_t key, uint32_t hash) {
  struct slot *first = index->slots.address, *end = first + ((size_t)1 << index->bits);
  struct slot *slot = index_home(index, hash);
  while (slot->next_position && (slot->hash != hash || keys[slot->next_position - 1] != key))
    slot = slot + 1 == end ? first : slot + 1;
  return slot;
}

/* Records that `key` is at `position`. If the index has the key, `keys` still has it at its old
 * position. */
static inline void index_put(struct table_index *index, const uint64_t *keys, uint64_t key,
                             size_t position) {
  uint32_t hash = index_hash(key);
  *index_find(index, keys, key, hash) = (struct slot){hash, (uint32_t)position + 1};
}

/* Later slots move up if their search would otherwise end at the slot that becomes free. */
static inline void index_remove(struct table_index *index, const uint64_t *keys, uint64_t key) {
  struct slot *slots = index->slots.address;
  size_t mask = ((size_t)1 << index->bits) - 1;
  size_t hole = (size_t)(index_find(index, keys, key, index_hash(key)) - slots);
  for (size_t i = (hole + 1) & mask; slots[i].next_position; i = (i + 1) & mask)
    if (((i - (size_t)(index_home(index, slots[i].hash) - slots)) & mask) >= ((i - hole) & mask)) {
      slots[hole] = slots[i];
      hole = i;
    }
  slots[hole] = (struct slot){0};
}

#endif
