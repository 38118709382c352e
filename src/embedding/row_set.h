/* A set of rows of one size, found by their ids. The rows lie at the positions 0 to count - 1,
 * without gaps, and a hash table of 8-byte slots gives an id's position. Beyond its own bytes, a
 * row takes 8 bytes for its id, 4 for its stamp if it has one, about 12 in the hash table, and at
 * most 4 as room to grow. The owner does any locking. */
#ifndef PSLITE_EMBEDDING_ROW_SET_H
#define PSLITE_EMBEDDING_ROW_SET_H

#include "embedding/exact_array.h"

#define ROW_ABSENT UINT32_MAX

struct row_set {
  size_t row_size;
  bool has_stamps;
  /* Sets that grow at the same pace allocate and rebuild their hash tables at different times, if
   * their phases differ. */
  unsigned phase;

  size_t count, capacity;
  struct exact_array rows, ids, stamps; /* a stamp is a uint32_t for the owner's use */
  struct exact_array slots;
  size_t slot_count;
  uint64_t layout; /* rises whenever a row changes its position, or is removed */
};

static inline char *row_set_row(const struct row_set *set, size_t position) {
  return (char *)set->rows.address + position * set->row_size;
}

static inline uint64_t *row_set_ids(const struct row_set *set) {
  return set->ids.address;
}

static inline uint32_t *row_set_stamps(const struct row_set *set) {
  return set->stamps.address;
}

/* Writes the position of each id, or ROW_ABSENT. Returns how many are absent. */
size_t row_set_find(const struct row_set *set, const uint64_t *ids, size_t count,
                    uint32_t *positions);

/* Makes room for `count` rows in all. `allowance` may be NULL. */
pslite_status row_set_reserve(struct row_set *set, size_t count, struct allowance *allowance,
                              struct error *error);

/* Returns the position of the id's row. If the row is absent, the function adds it at the end, with
 * any bytes. There must be room for it. */
uint32_t row_set_add(struct row_set *set, uint64_t id);

/* The last row takes the position of the removed one. */
void row_set_remove(struct row_set *set, size_t position);

/* Removes all rows, and keeps the room. */
void row_set_clear(struct row_set *set);

/* Frees the room that is not needed for `count` rows, which are at least those of the set. With 0,
 * it frees everything. */
void row_set_trim(struct row_set *set, size_t count);

#endif
