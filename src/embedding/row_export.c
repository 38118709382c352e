#include "embedding/row_export.h"

#include <stdlib.h>
#include <string.h>

/* The caller holds the shard's lock. Returns how many rows it has marked. */
static size_t mark_rows(struct row_store *store, struct stored_shard *shard,
                        const struct shard_set *shards) {
  const struct row_set *set = &shard->set;
  shard->unexported_end = set->count;
  if (!shards->has && !set->has_stamps) {
    memset(shard->unexported, 0xff, (set->count + 7) / 8);
    return set->count;
  }
  uint64_t steps = atomic_load(&store->steps);
  size_t count = 0;
  for (size_t position = 0; position < set->count; position++) {
    bool is_wanted = !row_has_expired(store, set, position, steps) &&
                     (!shards->has || shard_set_has_key(shards, row_set_ids(set)[position]));
    shard->unexported[position / 64] |= (uint64_t)is_wanted << position % 64;
    count += is_wanted;
  }
  return count;
}

pslite_status row_export_begin(struct row_store *store, const struct shard_set *shards,
                               struct sink *sink, struct error *error) {
  store->sink = sink;
  store->exported_shards = 0;
  store->export_position = 0;
  uint64_t count = 0;
  for (struct stored_shard *shard = store->held; shard < store->held + store->held_count; shard++) {
    pthread_mutex_lock(&shard->lock);
    bool has_memory = (shard->unexported = calloc(shard->set.count / 64 + 1, sizeof(uint64_t)));
    count += has_memory ? mark_rows(store, shard, shards) : 0;
    pthread_mutex_unlock(&shard->lock);
    if (!has_memory)
      return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  sink->count = count;
  sink->size = count * (sizeof(uint64_t) + store->row_size +
                        (store->declaration.expire_after ? sizeof(uint32_t) : 0));
  return PSLITE_OK;
}

void row_export_put(const struct row_store *store, struct stored_shard *shard, size_t first,
                    size_t count) {
  const struct row_set *set = &shard->set;
  struct records records = {.count = count, .columns = {row_set_ids(set) + first}};
  size_t column = 1;
  for (size_t offset = 0; offset < store->row_size; column++) {
    records.columns[column] = row_set_row(set, first) + offset;
    records.strides[column] = store->row_size;
    offset += row_store_part_size(store, offset);
  }
  if (set->has_stamps)
    records.columns[column] = row_set_stamps(set) + first;
  store->sink->put(store->sink, &records);
  for (size_t position = first; position < first + count; position++)
    shard->unexported[position / 64] &= ~(UINT64_C(1) << position % 64);
}

bool row_export_piece(struct row_store *store) {
  if (store->exported_shards == store->held_count)
    return false;
  struct stored_shard *shard = &store->held[store->exported_shards];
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
  for (struct stored_shard *shard = store->held; shard < store->held + store->held_count; shard++) {
    pthread_mutex_lock(&shard->lock);
    free(shard->unexported);
    shard->unexported = NULL;
    shard->unexported_end = 0;
    pthread_mutex_unlock(&shard->lock);
  }
}
