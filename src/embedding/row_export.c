#include "embedding/row_export.h"

#include <stdlib.h>
#include <string.h>

#define SHIFTED_BATCH 1024 /* stamps */

/* The caller holds the shard's lock. Returns how many rows it has marked. A follower gets expired
 * rows too, because the next piece of a push may use a row that has expired in its step. */
static size_t mark_rows(struct row_store *store, struct stored_shard *shard) {
  const struct row_set *set = &shard->set;
  shard->unexported_end = set->count;
  if (!set->has_stamps || store->sink->is_follower) {
    memset(shard->unexported, 0xff, (set->count + 7) / 8);
    return set->count;
  }
  uint64_t steps = row_store_steps(store, shard->number);
  size_t count = 0;
  for (size_t position = 0; position < set->count; position++) {
    bool is_wanted = !row_has_expired(store, set, position, steps);
    shard->unexported[position / 64] |= (uint64_t)is_wanted << position % 64;
    count += is_wanted;
  }
  return count;
}

void row_export_begin(struct row_store *store, struct sink *sink) {
  store->sink = sink;
  store->exported_shards = 0;
  store->export_position = 0;
  sink->count = sink->size = 0;
}

pslite_status row_export_add(struct row_store *store, struct stored_shard *shard, uint64_t steps,
                             struct error *error) {
  pthread_mutex_lock(&shard->lock);
  shard->stamp_shift = (uint32_t)(steps - row_store_steps(store, shard->number));
  bool has_memory = (shard->unexported = calloc(shard->set.count / 64 + 1, sizeof(uint64_t)));
  size_t count = has_memory ? mark_rows(store, shard) : 0;
  pthread_mutex_unlock(&shard->lock);
  store->sink->count += count;
  store->sink->size +=
      count * (sizeof(uint64_t) + store->row_size + (store->has_stamps ? sizeof(uint32_t) : 0));
  return has_memory ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
}

static void put_rows(const struct row_store *store, const struct row_set *set, size_t first,
                     size_t count, const uint32_t *stamps) {
  struct records records =
      row_store_describe(store, count, row_set_ids(set) + first, row_set_row(set, first), stamps);
  store->sink->put(store->sink, &records);
}

static void put_shifted_rows(const struct row_store *store, const struct stored_shard *shard,
                             size_t first, size_t end) {
  for (uint32_t stamps[SHIFTED_BATCH]; first < end; first += SHIFTED_BATCH) {
    size_t count = min_size(end - first, SHIFTED_BATCH);
    for (size_t i = 0; i < count; i++)
      stamps[i] = row_set_stamps(&shard->set)[first + i] + shard->stamp_shift;
    put_rows(store, &shard->set, first, count, stamps);
  }
}

void row_export_put(const struct row_store *store, struct stored_shard *shard, size_t first,
                    size_t count) {
  const struct row_set *set = &shard->set;
  if (set->has_stamps && shard->stamp_shift)
    put_shifted_rows(store, shard, first, first + count);
  else
    put_rows(store, set, first, count, set->has_stamps ? row_set_stamps(set) + first : NULL);
  for (size_t position = first; position < first + count; position++)
    shard->unexported[position / 64] &= ~(UINT64_C(1) << position % 64);
}

bool row_export_piece(struct row_store *store) {
  struct stored_shard *shard = NULL;
  for (;; store->exported_shards++) {
    if (store->exported_shards >= store->shard_count)
      return false;
    shard = row_store_shard(store, store->exported_shards);
    if (shard && shard->unexported)
      break;
  }
  pthread_mutex_lock(&shard->lock);
  size_t first = store->export_position;
  size_t end = min_size(first + PIECE_SIZE / store->row_cost + 1, shard->unexported_end);
  while (first < end) {
    size_t count = 0;
    while (first + count < end && row_export_owes(shard, first + count))
      count++;
    if (count)
      row_export_put(store, shard, first, count);
    first += count + 1;
  }
  bool is_done = end == shard->unexported_end;
  pthread_mutex_unlock(&shard->lock);
  store->exported_shards += is_done;
  store->export_position = is_done ? 0 : end;
  return true;
}

void row_export_end(struct row_store *store) {
  EACH_STORED_SHARD (shard, store) {
    pthread_mutex_lock(&shard->lock);
    free(shard->unexported);
    shard->unexported = NULL;
    shard->unexported_end = 0;
    pthread_mutex_unlock(&shard->lock);
  }
}
