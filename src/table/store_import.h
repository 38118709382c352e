/* Puts exported records into a store, and removes shards from it. The caller holds the store's
 * lock. */
#ifndef PSLITE_TABLE_STORE_IMPORT_H
#define PSLITE_TABLE_STORE_IMPORT_H

#include "table/store_export.h"

/* Imports those of the records that arrive on thread `thread` of `thread_count`. They have the
 * layout of store_record_layout. */
pslite_status store_import(struct store *store, const struct records *records, unsigned thread,
                           unsigned thread_count, struct error *error);

/* Whether the store has a key of the shards that is not tentative. */
bool store_has_keys_in(const struct store *store, const struct shard_set *shards);

/* No round may be open. */
pslite_status store_drop(struct store *store, const struct shard_set *shards, struct error *error);

#endif
