#include "table/store_drop.h"

#include "table/store_answer.h"

#include <string.h>

/* A step handles this many bytes of values. A key counts as KEY_COST more. */
#define STEP_SIZE (2 * MIB)
#define KEY_COST ((size_t)256)

static size_t value_size(const struct store *store, size_t position) {
  return table_length(&store->table, position) * store->type->sum_size;
}

/* Clears a key's flag, and returns what it was. An array of flags may end before the table does. */
static bool take_flag(const struct mapped_array *array, size_t position) {
  char *flags = array->address;
  if (position >= array->capacity || !flags[position])
    return false;
  flags[position] = 0;
  return true;
}

/* The sums outside the round's keys must be zeros. */
static void pass_sums(struct store *store, size_t from, size_t to, bool keeps) {
  char *old = store_address(store, &store->sums, from),
       *new = store_address(store, &store->sums, to);
  size_t size = value_size(store, from), stale = size;
  if (keeps) {
    memmove(new, old, size);
    stale = min_size(size, (size_t)(old - new));
    ((char *)store->is_in_round.address)[to] = 1;
  }
  memset(old + size - stale, 0, stale);
  store->has_stale_round_keys = true;
}

/* Moves all that the store has for the key behind the gap to the front of the gap, or removes it.
 */
static void pass_key(struct store *store, size_t from, size_t to, bool keeps) {
  store_make_way(store, &(struct selection){&(struct run){(uint32_t)from, 1}, 1, 1});
  if (take_flag(&store->is_in_round, from))
    pass_sums(store, from, to, keeps);
  if (take_flag(&store->is_tentative, from) && keeps) {
    ((char *)store->is_tentative.address)[to] = 1;
    store->first_tentative = min_size(store->first_tentative, to);
  }
  uint64_t *push_counts = store->push_counts.address;
  if (keeps && push_counts)
    push_counts[to] = push_counts[from];
  if (keeps)
    memmove(store_address(store, &store->values, to), store_address(store, &store->values, from),
            value_size(store, from));
  store->layout++;
}

/* Returns the cost. */
static size_t advance_gap(struct store *store) {
  struct table *table = &store->table;
  size_t from = table->gap_end, cost = KEY_COST;
  bool keeps = !shard_set_has_key(store->dropped, ((const uint64_t *)table->keys.address)[from]);
  if (!keeps || from != table->gap_start) {
    cost += value_size(store, from);
    pass_key(store, from, table->gap_start, keeps);
  }
  table_pass_gap(table, keeps);
  return cost;
}

/* Gives up a step's worth of a gap that is at the end of the table. Freeing is faster than copying.
 */
static void trim_gap(struct store *store) {
  struct table *table = &store->table;
  size_t count = table->count, size = store->type->sum_size;
  for (size_t cost = 0; count > table->gap_start && cost < 4 * STEP_SIZE;)
    cost += 2 * sizeof(uint64_t) + value_size(store, --count);
  size_t start = table_start(table, count) * size, end = store_size(store);
  mapped_array_trim(&store->values, start, end);
  mapped_array_trim(&store->sums, start, end);
  mapped_array_trim(&store->push_counts, count * sizeof(uint64_t), table->count * sizeof(uint64_t));
  mapped_array_trim(&store->is_in_round, count, table->count);
  mapped_array_trim(&store->is_tentative, count, table->count);
  if (store_has_tentative(store))
    store->first_tentative = min_size(store->first_tentative, count);
  if (count == table->gap_start)
    store->dropped = NULL;
  table_trim_gap(table, count);
}

static void remove_more(struct store *store) {
  struct table *table = &store->table;
  if (table_index_more(table))
    return;
  for (size_t cost = 0; cost < STEP_SIZE && table->gap_end < table->count;)
    cost += advance_gap(store);
  if (table->gap_end == table->count)
    trim_gap(store);
}

void store_finish_removing(struct store *store) {
  while (store->dropped)
    remove_more(store);
}

void store_begin_drop(struct store *store, const struct shard_set *shards) {
  store->dropped = shards;
}

bool store_drop_step(struct store *store) {
  if (!store->dropped)
    return table_index_more(&store->table);
  remove_more(store);
  return true;
}

void store_drop_at_once(struct store *store, const struct shard_set *shards) {
  store_finish_answer(store);
  if (shards->has) {
    store_begin_drop(store, shards);
    store_finish_removing(store);
  } else {
    store_clear(store);
  }
}

bool store_has_keys_in(const struct store *store, const struct shard_set *shards) {
  const uint64_t *keys = store->table.keys.address;
  const char *is_tentative = store->is_tentative.address;
  for (size_t position = 0; position < store->table.count; position++)
    if ((position < store->first_tentative || !is_tentative[position]) &&
        shard_set_has_key(shards, keys[position]))
      return true;
  return false;
}
