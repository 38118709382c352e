#include "table/store_records.h"

/* Each of the columns of keys, lengths and pushes gets room for this many entries. An even number
 * keeps the numbers behind them aligned. */
static size_t column_length(const struct selection *keys) {
  size_t count = 0;
  for (size_t i = 0; i < keys->count; i++)
    count += keys->runs[i].count;
  return round_up(count, 2);
}

pslite_status store_reserve_records(const struct store *store, const struct selection *keys,
                                    struct mapped_array *memory, struct error *error) {
  size_t size = 3 * column_length(keys) * sizeof(uint64_t);
  for (size_t i = 0; i < keys->count; i++)
    if (keys->runs[i].position != ABSENT)
      size += table_extent(&store->table, keys->runs[i]) * store->type->sum_size;
  return mapped_array_reserve(memory, size)
             ? PSLITE_OK
             : FAIL(error, PSLITE_NO_MEMORY, "there is no memory to send %zu bytes to a replica",
                    size);
}

static void copy_value(const struct store *store, size_t position, void *to) {
  const void *value = store_address(store, &store->values, position);
  size_t length = table_length(&store->table, position);
  if (!store_keeps_long_doubles(store)) {
    memcpy(to, value, length * store->type->sum_size);
    return;
  }
  for (size_t i = 0; i < length; i++)
    ((binary128 *)to)[i] = (binary128)((const long double *)value)[i];
}

struct records store_gather_records(const struct store *store, const struct selection *keys,
                                    const struct mapped_array *memory) {
  const uint64_t *push_counts = store->push_counts.address;
  const char *is_tentative = store->is_tentative.address;
  size_t room = column_length(keys);
  uint64_t *out_keys = memory->address, *lengths = out_keys + room, *pushes = lengths + room;
  char *numbers = (char *)(pushes + room);
  struct records records = {.columns = {out_keys, lengths, numbers, numbers}};
  bool is_contiguous = keys->count == 1 && keys->runs->position != ABSENT &&
                       !store_has_tentative(store) && !store_keeps_long_doubles(store);
  if (is_contiguous)
    records.columns[2] = records.columns[3] =
        store_address(store, &store->values, keys->runs->position);
  if (store->rule == PSLITE_AVERAGE)
    records.columns[2] = pushes;
  for (const struct run *run = keys->runs; keys->count && run < keys->runs + keys->count; run++)
    for (size_t i = 0, position = run->position; run->position != ABSENT && i < run->count;
         i++, position++) {
      if (position >= store->first_tentative && is_tentative[position])
        continue;
      if (!is_contiguous)
        copy_value(store, position, numbers + records.values_size);
      out_keys[records.count] = ((const uint64_t *)store->table.keys.address)[position];
      lengths[records.count] = table_length(&store->table, position);
      if (push_counts)
        pushes[records.count] = push_counts[position];
      records.values_size += lengths[records.count++] * store->type->sum_size;
    }
  return records;
}
