#include "table/store_round.h"

#include "table/store_drop.h"
#include "table/store_export.h"

#include <string.h>

/* A round is applied and cleared in steps of this many numbers, which fit in the cache. */
#define ROUND_STEP ((size_t)4096)

/* Returns how many flags in a row equal the first one, up to `most`. */
static size_t count_equal_flags(const char *flags, size_t most) {
  const char *end = most > 1 ? memchr(flags, !flags[0], most) : NULL;
  return end ? (size_t)(end - flags) : most;
}

pslite_status store_add_to_round(struct store *store, const struct selection *selection,
                                 struct error *error) {
  if (!mapped_array_reserve(&store->sums, store_size(store)) ||
      !mapped_array_reserve(&store->is_in_round, store->table.count))
    return store_refuse_growth(store, error);
  char *is_in_round = store->is_in_round.address;
  for (size_t i = 0; i < selection->count; i++) {
    struct run rest = selection->runs[i];
    while (rest.count && rest.position != ABSENT) {
      struct run run = {rest.position,
                        (uint32_t)count_equal_flags(is_in_round + rest.position, rest.count)};
      if (!is_in_round[run.position]) {
        if (!selection_add(&store->round_keys, run))
          return store_refuse_growth(store, error);
        memset(is_in_round + run.position, 1, run.count);
      }
      rest = (struct run){rest.position + run.count, rest.count - run.count};
    }
  }
  return PSLITE_OK;
}

void store_sum(struct store *store, const struct selection *selection, struct progress *progress,
               const void *bytes, size_t size) {
  store_write(store, &store->sums, store->type->add, selection, progress, bytes, size);
}

void store_leave_out_of_round(struct store *store, const struct shard_set *shards) {
  const uint64_t *keys = store->table.keys.address;
  char *is_in_round = store->is_in_round.address;
  for (size_t i = 0; i < min_size(store->table.count, store->is_in_round.capacity); i++)
    if (is_in_round[i] && shard_set_has_key(shards, keys[i])) {
      is_in_round[i] = 0;
      memset(store_address(store, &store->sums, i), 0,
             table_length(&store->table, i) * store->type->sum_size);
      store->has_stale_round_keys = true;
    }
}

pslite_status store_list_round(struct store *store, struct error *error) {
  if (LIKELY(!store->has_stale_round_keys))
    return PSLITE_OK;
  const char *is_in_round = store->is_in_round.address;
  size_t end = min_size(store->table.count, store->is_in_round.capacity);
  store->round_keys.count = 0;
  for (size_t position = 0, count; position < end; position += count) {
    count = count_equal_flags(is_in_round + position, end - position);
    if (is_in_round[position] &&
        !selection_add(&store->round_keys, (struct run){(uint32_t)position, (uint32_t)count}))
      return store_refuse_growth(store, error);
  }
  store->has_stale_round_keys = false;
  return PSLITE_OK;
}

void *store_address_for_update(const struct store *store, size_t position) {
  if (store->rule != PSLITE_AVERAGE)
    return store_address(store, &store->values, position);
  return (char *)store_address(store, &store->sums, position) +
         table_length(&store->table, position) * store->sum_type->size;
}

void store_take_means(struct store *store, uint64_t worker_count) {
  for (size_t i = 0; store->rule == PSLITE_AVERAGE && i < store->round_keys.count; i++) {
    struct run run = store->round_keys.runs[i];
    for (uint32_t position = run.position; position < run.position + run.count; position++) {
      void *sums = store_address(store, &store->sums, position);
      store->sum_type->get(sums, sums, table_length(&store->table, position), worker_count);
      store_read(store, store->sum_type, (struct run){position, 1},
                 store_address_for_update(store, position));
    }
  }
}

/* Stores the round's means as the keys' values. Each then counts as one push. */
static void keep_means(struct store *store, struct run run, enum round_outcome outcome) {
  for (uint32_t position = run.position; position < run.position + run.count; position++) {
    store->sum_type->set(store_address(store, &store->values, position),
                         outcome == ROUND_BY_UPDATE ? store_address_for_update(store, position)
                                                    : store_address(store, &store->sums, position),
                         table_length(&store->table, position));
    ((uint64_t *)store->push_counts.address)[position] = 1;
  }
}

/* Removes the tentative keys. The values of the later keys move down, as their positions do. */
static void drop_tentative(struct store *store) {
  const char *is_tentative = store->is_tentative.address;
  uint64_t *push_counts = store->push_counts.address;
  size_t count = store->table.count, kept = store->first_tentative;
  store_export_first(store, &(struct run){(uint32_t)kept, (uint32_t)(count - kept)}, 1);
  char *to = store_address(store, &store->values, kept);
  for (size_t position = kept; position < count; position++) {
    if (is_tentative[position])
      continue;
    size_t size = table_length(&store->table, position) * store->type->sum_size;
    to = (char *)memmove(to, store_address(store, &store->values, position), size) + size;
    if (push_counts)
      push_counts[kept] = push_counts[position];
    kept++;
  }
  memset(to, 0, (size_t)((char *)store_address(store, &store->values, count) - to));
  if (push_counts)
    memset(push_counts + kept, 0, (count - kept) * sizeof *push_counts);
  table_drop(&store->table, store->first_tentative, is_tentative);
  store->layout++;
}

void store_end_round(struct store *store, enum round_outcome outcome) {
  const struct type_loops *type = store->sum_type;
  bool applies = outcome == ROUND_BY_RULE && store->rule != PSLITE_AVERAGE;
  sum_loop loop = store->rule == PSLITE_ADD ? type->add : type->set;
  if (UNLIKELY(store->has_stale_round_keys)) {
    mapped_array_free(&store->sums);
    mapped_array_free(&store->is_in_round);
    store->round_keys.count = 0;
    store->has_stale_round_keys = false;
  }
  for (size_t i = 0; i < store->round_keys.count; i++) {
    store_prefetch(store, &store->values, &store->round_keys, i);
    struct run run = store->round_keys.runs[i];
    if (store->rule == PSLITE_AVERAGE && outcome >= ROUND_BY_RULE)
      keep_means(store, run, outcome);
    char *values = store_address(store, &store->values, run.position);
    char *sums = store_address(store, &store->sums, run.position);
    for (size_t done = 0, all = table_extent(&store->table, run); done < all; done += ROUND_STEP) {
      size_t count = min_size(all - done, ROUND_STEP), offset = done * type->sum_size;
      if (applies)
        loop(values + offset, sums + offset, count);
      memset(sums + offset, 0, count * type->sum_size);
    }
    memset((char *)store->is_in_round.address + run.position, 0, run.count);
  }
  store->round_keys.count = 0;
  if (!store_has_tentative(store) || outcome == ROUND_REPEATS)
    return;
  if (outcome == ROUND_FAILED && store->first_tentative < store->table.gap_end)
    store_finish_removing(store);
  size_t count = store->table.count;
  if (outcome == ROUND_FAILED)
    drop_tentative(store);
  memset((char *)store->is_tentative.address + store->first_tentative, 0,
         count - store->first_tentative);
  store->first_tentative = SIZE_MAX;
}
