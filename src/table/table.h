/* Gives each key a position, in the order in which keys first came, and its value a place after the
 * one before. A request that repeats an earlier order is then a few long runs, found without
 * hashing and summed in vectors. A zeroed struct is an empty table. Not thread-safe. */
#ifndef PSLITE_TABLE_TABLE_H
#define PSLITE_TABLE_TABLE_H

#include "base/error.h"
#include "pslite/server.h"
#include "table/mapped_array.h"

struct table {
  size_t count;
  struct mapped_array keys;
  bool is_ragged;             /* the values differ in length */
  size_t each;                /* otherwise, how many numbers each has */
  struct mapped_array starts; /* if ragged: count + 1 offsets, in numbers */
  /* The hash index. Until there is one, the keys are sorted. */
  struct mapped_array slots;
  unsigned slot_bits;
  size_t bisections; /* what searching has cost without it */
};

#define ABSENT UINT32_MAX

/* Keys that follow each other in a request and in the table, or that are all ABSENT from it. */
struct run {
  uint32_t position, count;
};

/* A request's keys. Zeroed when new, and may be filled again and again. */
struct selection {
  struct run *runs;
  size_t count, capacity;
};

/* Finds a request's keys. A push adds those that are new and have a value that is not empty, after
 * its lengths have been checked against `number_size` and the lengths that its keys have. A failure
 * adds none. */
pslite_status table_select(struct table *table, const pslite_request *request, size_t number_size,
                           struct selection *selection, struct error *error);

/* Where a position's value starts, in numbers; `position` may be the count. */
static inline size_t table_start(const struct table *table, size_t position) {
  return table->is_ragged ? ((const size_t *)table->starts.address)[position]
                          : position * table->each;
}

/* How many numbers the run has. */
static inline size_t table_extent(const struct table *table, struct run run) {
  return table_start(table, (size_t)run.position + run.count) - table_start(table, run.position);
}

/* Forgets the latest keys, leaving `count`. */
void table_truncate(struct table *table, size_t count);

/* Forgets the keys from position `first` on whose byte in `drops` is set. The others close up. */
void table_drop(struct table *table, size_t first, const char *drops);

void table_free(struct table *table);

/* Appends a run, or lengthens the last one. False if there is no memory. */
bool selection_add(struct selection *selection, struct run run);

void selection_free(struct selection *selection);

#endif
