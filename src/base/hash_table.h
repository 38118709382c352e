/* A hash table from 64-bit keys to values of one size, which are stored in the table itself. It
 * allocates only when it grows. The table's owner does any locking. A pointer to a value is valid
 * until the next addition or removal. */
#ifndef PSLITE_BASE_HASH_TABLE_H
#define PSLITE_BASE_HASH_TABLE_H

#include "base/util.h"

struct hash_table {
  size_t value_size;
  size_t count;
  size_t capacity; /* 0 or a power of two */
  char *slots;
};

/* An empty table for values of `type`, which needs an alignment of at most 8 bytes. */
#define HASH_TABLE_OF(type) ((struct hash_table){.value_size = sizeof(type)})

/* Returns the key's value, or NULL if the table does not have the key. */
void *hash_table_find(const struct hash_table *table, uint64_t key);

/* Sets the key's value to a copy of `*value`. Returns false if there is no memory to grow. */
bool hash_table_put(struct hash_table *table, uint64_t key, const void *value);

/* Does nothing if the table does not have the key. */
void hash_table_remove(struct hash_table *table, uint64_t key);

/* Visits the values in no particular order: `*position` starts at 0, and NULL ends the walk. The
 * table must not change during a walk. `key` may be NULL. */
void *hash_table_next(const struct hash_table *table, size_t *position, uint64_t *key);

/* Frees the table's memory, and leaves it empty and usable. */
void hash_table_clear(struct hash_table *table);

#endif
