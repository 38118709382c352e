/* Open addressing with linear probing. The table is at most half full. */
#include "base/hash_table.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_CAPACITY 16

struct slot {
  uint64_t key;
  bool is_used;
  uint64_t value[];
};

static size_t slot_size(const struct hash_table *table) {
  return sizeof(struct slot) + round_up(table->value_size, sizeof(uint64_t));
}

static struct slot *slot_at(const struct hash_table *table, size_t index) {
  return (void *)(table->slots + (index & (table->capacity - 1)) * slot_size(table));
}

/* Returns the index of the slot that holds the key, or of the unused slot where it belongs. */
static size_t search(const struct hash_table *table, uint64_t key) {
  size_t index = (key * UINT64_C(0x9e3779b97f4a7c15)) >> (64 - __builtin_ctzll(table->capacity));
  while (slot_at(table, index)->is_used && slot_at(table, index)->key != key)
    index++;
  return index;
}

static bool grow(struct hash_table *table) {
  struct hash_table grown = *table;
  grown.capacity = max_size(2 * table->capacity, FIRST_CAPACITY);
  grown.slots = calloc(grown.capacity, slot_size(table));
  if (!grown.slots)
    return false;
  for (size_t index = 0; index < table->capacity; index++) {
    const struct slot *slot = slot_at(table, index);
    if (slot->is_used)
      memcpy(slot_at(&grown, search(&grown, slot->key)), slot, slot_size(table));
  }
  free(table->slots);
  table->slots = grown.slots;
  table->capacity = grown.capacity;
  return true;
}

void *hash_table_find(const struct hash_table *table, uint64_t key) {
  struct slot *slot = table->count ? slot_at(table, search(table, key)) : NULL;
  return slot && slot->is_used ? slot->value : NULL;
}

bool hash_table_put(struct hash_table *table, uint64_t key, const void *value) {
  if (2 * table->count >= table->capacity && !grow(table))
    return false;
  struct slot *slot = slot_at(table, search(table, key));
  table->count += !slot->is_used;
  slot->key = key;
  slot->is_used = true;
  memcpy(slot->value, value, table->value_size);
  return true;
}

void hash_table_remove(struct hash_table *table, uint64_t key) {
  if (!hash_table_find(table, key))
    return;
  size_t index = search(table, key);
  slot_at(table, index)->is_used = false;
  table->count--;
  /* A search would stop at the gap, so each key that follows it is inserted again. */
  for (struct slot *slot = slot_at(table, ++index); slot->is_used; slot = slot_at(table, ++index)) {
    slot->is_used = false;
    struct slot *home = slot_at(table, search(table, slot->key));
    memmove(home, slot, slot_size(table));
    home->is_used = true;
  }
}

void *hash_table_next(const struct hash_table *table, size_t *position, uint64_t *key) {
  while (*position < table->capacity) {
    struct slot *slot = slot_at(table, (*position)++);
    if (!slot->is_used)
      continue;
    if (key)
      *key = slot->key;
    return slot->value;
  }
  return NULL;
}

void hash_table_clear(struct hash_table *table) {
  free(table->slots);
  *table = (struct hash_table){.value_size = table->value_size};
}
