/* Removes shards from a store in short steps, between which the store serves requests and its round
 * stays open. The keys that remain move down, so that the freed memory is at the end, and can go
 * back to the system. The caller holds the store's lock. */
#ifndef PSLITE_TABLE_STORE_DROP_H
#define PSLITE_TABLE_STORE_DROP_H

#include "table/store.h"

/* No export may be open, and `shards` must stay valid, until store_drop_step has returned false. */
void store_begin_drop(struct store *store, const struct shard_set *shards);

/* Does about a millisecond of work, or moves one larger value. Returns false if none was left. */
bool store_drop_step(struct store *store);

/* Does a whole drop. No round may be open. */
void store_drop_at_once(struct store *store, const struct shard_set *shards);

/* Whether the store has a key of the shards that is not tentative. No drop may be under way. */
bool store_has_keys_in(const struct store *store, const struct shard_set *shards);

/* For this folder only: removes at once the keys that a drop has yet to remove. */
void store_finish_removing(struct store *store);

#endif
