/* Exports the keys of a store as they were at one moment, while the store goes on serving. The
 * export walks through the positions in order. A value that is about to change is put out of turn
 * first, so no value is ever held twice. The caller holds the store's lock. */
#ifndef PSLITE_TABLE_STORE_EXPORT_H
#define PSLITE_TABLE_STORE_EXPORT_H

#include "snapshot/server/source.h"
#include "table/store.h"

/* The columns are the keys, the lengths, under PSLITE_AVERAGE the counts of pushes, and the numbers
 * as the store keeps them. A long double differs between processors, so it is given as the 16 bytes
 * of an IEEE binary128. */
struct record_layout store_record_layout(const struct store *store);

#define BINARY128_SIZE 16

static inline bool store_keeps_long_doubles(const struct store *store) {
  return store->type == &wide_loops[PSLITE_FLOAT64];
}

#if __LDBL_MANT_DIG__ == 113
typedef long double binary128;
#else
typedef __float128 binary128;
#endif

/* Leaves out the tentative keys. No push may be partly applied. */
pslite_status store_begin_export(struct store *store, const struct shard_set *shards,
                                 struct sink *sink, struct error *error);

/* Puts about PIECE_SIZE bytes. Returns false if the export is complete. */
bool store_export_piece(struct store *store);

/* Does nothing if no export is open. */
void store_end_export(struct store *store);

/* Puts those of the keys that an open export still lacks. Call this before they change or move. It
 * blocks while the sink is full. */
void store_export_first(struct store *store, const struct run *runs, size_t count);

#endif
