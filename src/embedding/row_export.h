/* Exports the rows of a store as they were at one moment, while requests go on. A shard marks the
 * rows that have yet to be put to the sink. Whoever changes, moves or removes such a row puts it
 * first. */
#ifndef PSLITE_EMBEDDING_ROW_EXPORT_H
#define PSLITE_EMBEDDING_ROW_EXPORT_H

#include "embedding/row_store.h"
#include "snapshot/server/source.h"

/* No request may use the store from the first call until the last call of the second, which adds a
 * shard to the export, and its rows to the sink's count and size. The rows' stamps are put as if
 * the shard had taken `steps` steps. After a failure too, call row_export_end. */
void row_export_begin(struct row_store *store, struct sink *sink);
pslite_status row_export_add(struct row_store *store, struct stored_shard *shard, uint64_t steps,
                             struct error *error);

/* Puts about PIECE_SIZE bytes. Returns false if no row is left. */
bool row_export_piece(struct row_store *store);

void row_export_end(struct row_store *store);

/* For row_export_before_change. The caller holds the shard's lock. */
void row_export_put(const struct row_store *store, struct stored_shard *shard, size_t first,
                    size_t count);

static inline bool row_export_owes(const struct stored_shard *shard, size_t position) {
  return position < shard->unexported_end &&
         (shard->unexported[position / 64] >> position % 64 & 1);
}

/* The caller holds the shard's lock. */
static inline void row_export_before_change(const struct row_store *store,
                                            struct stored_shard *shard, size_t position) {
  if (UNLIKELY(row_export_owes(shard, position)))
    row_export_put(store, shard, position, 1);
}

#endif
