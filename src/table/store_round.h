/* The open round of a store. The workers' values are added to sums that pulls do not see. When the
 * round ends, the sums are applied to the stored values or discarded. The caller holds the store's
 * lock. */
#ifndef PSLITE_TABLE_STORE_ROUND_H
#define PSLITE_TABLE_STORE_ROUND_H

#include "table/store.h"

/* Makes the selected keys part of the round, and makes room for their sums. */
pslite_status store_add_to_round(struct store *store, const struct selection *selection,
                                 struct error *error);

/* Adds the next `size` bytes of a push to the sums. The keys must be part of the round. */
void store_sum(struct store *store, const struct selection *selection, struct progress *progress,
               const void *bytes, size_t size);

/* Under PSLITE_AVERAGE, turns the sums into means of `sum_type`, and puts a copy of each key's
 * stored mean behind its new mean. Under the other rules it does nothing. */
void store_take_means(struct store *store, uint64_t worker_count);

/* Returns where `update` reads and changes a key's value. Call store_take_means first. */
void *store_address_for_update(const struct store *store, size_t position);

/* Takes the keys of `shards` out of the round. Call store_list_round next. */
void store_leave_out_of_round(struct store *store, const struct shard_set *shards);

/* Brings `round_keys` up to date. Call this before store_take_means, because a drop may have moved
 * the keys. */
pslite_status store_list_round(struct store *store, struct error *error);

enum round_outcome {
  ROUND_FAILED,
  ROUND_REPEATS, /* it is not applied, but will come again, so its new keys stay tentative */
  ROUND_BY_RULE,
  ROUND_BY_UPDATE /* the application's `update` has already changed the values */
};

/* Applies the round if the outcome says so, and clears it. */
void store_end_round(struct store *store, enum round_outcome outcome);

#endif
