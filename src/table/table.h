/* Maps keys to positions. Positions are given out in the order in which the keys first arrive, and
 * the values are laid out in the same order. A request that repeats an earlier order of keys then
 * covers a few long runs of positions. Those are found without hashing, and summed with vector
 * instructions. A zeroed struct is an empty table. The owner does any locking. */
#ifndef PSLITE_TABLE_TABLE_H
#define PSLITE_TABLE_TABLE_H

#include "base/error.h"
#include "pslite/server.h"
#include "table/table_index.h"

struct table {
  size_t count;
  struct mapped_array keys;
  bool is_ragged;             /* the values differ in length */
  size_t each;                /* if not ragged: how many numbers each value has */
  struct mapped_array starts; /* if ragged: count + 1 offsets, in numbers */
  /* The index is built only when needed. Until then, the keys are in sorted order. */
  struct table_index index;
  size_t bisections; /* measures what searches have cost without the index */
  /* A large index is filled in steps, from the last position down. It lacks the first `unindexed`
   * positions. Those are in `old_index`, or in sorted order if that has no slots. */
  size_t unindexed;
  struct table_index old_index;
  /* While keys are being removed, the positions from `gap_start` up to `gap_end` hold no key. They
   * are part of `count`. Both are 0 at other times. */
  size_t gap_start, gap_end;
};

#define ABSENT UINT32_MAX

/* Keys that follow each other in a request and in the table, or that are all ABSENT from it. */
struct run {
  uint32_t position, count;
};

/* The positions of a request's keys. A new selection is zeroed, and it can be reused. */
struct selection {
  struct run *runs;
  size_t count, capacity;
};

/* Finds a request's keys. A push also adds its new keys, except those with an empty value. Each
 * length in a push must be a multiple of `number_size`, and must equal the length that the key
 * already has. After a failure, no key has been added. */
pslite_status table_select(struct table *table, const pslite_request *request, size_t number_size,
                           struct selection *selection, struct error *error);

/* Returns the offset of a position's value, in numbers. `position` may equal the table's count. */
static inline size_t table_start(const struct table *table, size_t position) {
  return table->is_ragged ? ((const size_t *)table->starts.address)[position]
                          : position * table->each;
}

/* Returns how many numbers the run's values have. */
static inline size_t table_extent(const struct table *table, struct run run) {
  return table_start(table, (size_t)run.position + run.count) - table_start(table, run.position);
}

/* Returns how many numbers the value at `position` has. */
static inline size_t table_length(const struct table *table, size_t position) {
  return table_start(table, position + 1) - table_start(table, position);
}

/* Removes the newest keys, so that `count` remain. */
void table_truncate(struct table *table, size_t count);

/* Removes each key from position `first` on whose byte in `drops` is set. Later keys move down. */
void table_drop(struct table *table, size_t first, const char *drops);

/* Removing keys in steps. The gap starts empty at position 0, and travels through the table. Any
 * selection may be made between two of these calls. */

/* Does a step of the work on the index, if any is left, and returns whether there was. Keys can
 * pass the gap only while there is none. */
bool table_index_more(struct table *table);

/* Moves the key behind the gap to the front of it, or removes that key. */
void table_pass_gap(struct table *table, bool keeps);

/* Gives up the positions from `count` on, which belong to a gap at the end of the table. When the
 * gap is gone, a smaller index may be begun. */
void table_trim_gap(struct table *table, size_t count);

void table_free(struct table *table);

/* Appends a run, or lengthens the last one. Returns false if there is no memory. */
bool selection_add(struct selection *selection, struct run run);

void selection_free(struct selection *selection);

#endif
