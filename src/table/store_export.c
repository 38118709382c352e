#include "table/store_export.h"

/* The most keys, and the most converted numbers, in one put. */
#define PUT_COUNT 512

/* An export of some shards counts their keys only in a store with at most this many. */
#define MOST_COUNTED_KEYS ((size_t)1 << 18)

struct store_export {
  struct sink *sink;
  struct shard_set shards;
  size_t count; /* later positions are newer than the export */
  size_t next;  /* every earlier position has been put */
  /* The value at `next` is too large for a piece, and this many of its numbers have been put. */
  size_t part_done;
  uint64_t is_put[]; /* a bit for each position */
};

struct record_layout store_record_layout(const struct store *store) {
  struct record_layout layout = {
      3, {{"keys", "U64", 0}, {"lengths", "I64", 0}, {"values", "", 0}}, true};
  const char *dtype = dtype_named(store->sum_type->name);
  if (store->rule == PSLITE_AVERAGE) {
    layout.columns[2] = (struct column){"pushes", "I64", 0};
    layout.columns[layout.count++] =
        (struct column){"sums", "", store_keeps_long_doubles(store) ? BINARY128_SIZE : 0};
    dtype = store->type == &wide_loops[PSLITE_INT32] ? "I64" : "F64";
  }
  struct column *numbers = &layout.columns[layout.count - 1];
  (void)snprintf(numbers->dtype, sizeof numbers->dtype, "%s", numbers->width ? "U8" : dtype);
  return layout;
}

/* Whether the key at `position` has been put, or is no part of the export. */
static bool is_done(const struct store *store, size_t position) {
  const struct store_export *export = store->export;
  return (export->is_put[position / 64] >> position % 64 & 1) ||
         !shard_set_has_key(&export->shards,
                            ((const uint64_t *)store->table.keys.address)[position]);
}

static void mark_put(struct store_export *export, size_t position) {
  export->is_put[position / 64] |= UINT64_C(1) << position % 64;
}

pslite_status store_begin_export(struct store *store, const struct shard_set *shards,
                                 struct sink *sink, struct error *error) {
  size_t count = store->table.count, numbers = table_start(&store->table, count);
  struct store_export *export = calloc(1, sizeof *export + (count / 64 + 1) * sizeof(uint64_t));
  if (!export)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory to export %zu keys", count);
  export->sink = sink;
  export->shards = *shards;
  sink->count = export->count = count;
  store->export = export;
  bool counts_shards = shards->has && count <= MOST_COUNTED_KEYS;
  const char *is_tentative = store->is_tentative.address;
  for (size_t position = counts_shards ? 0 : store->first_tentative; position < count; position++)
    if ((position >= store->first_tentative && is_tentative[position]) ||
        (counts_shards && is_done(store, position))) {
      mark_put(export, position);
      sink->count--;
      numbers -= table_length(&store->table, position);
    }
  sink->size = sink->count * (store->rule == PSLITE_AVERAGE ? 3 : 2) * sizeof(uint64_t) +
               numbers * store->type->sum_size;
  if (shards->has && !counts_shards) {
    sink->size = 0;
    sink->count = UNKNOWN_COUNT;
  }
  return PSLITE_OK;
}

void store_end_export(struct store *store) {
  free(store->export);
  store->export = NULL;
}

/* Puts `size` bytes from `offset` on of the numbers of a run. */
static void put_numbers(const struct store *store, struct run run, const void *numbers,
                        size_t offset, size_t size) {
  uint64_t lengths[PUT_COUNT];
  for (size_t i = 0; i < run.count; i++)
    lengths[i] = table_length(&store->table, run.position + i);
  struct records records = {.count = run.count,
                            .columns = {(const uint64_t *)store->table.keys.address + run.position,
                                        lengths, numbers, numbers},
                            .values_size = size,
                            .value_offset = offset};
  if (store->rule == PSLITE_AVERAGE)
    records.columns[2] = (const uint64_t *)store->push_counts.address + run.position;
  store->export->sink->put(store->export->sink, &records);
}

/* Puts the numbers from `first` to `end` of one value. */
static void put_part(const struct store *store, size_t position, size_t first, size_t end) {
  const void *value = store_address(store, &store->values, position);
  struct run run = {(uint32_t)position, 1};
  size_t size = store->type->sum_size;
  if (!store_keeps_long_doubles(store)) {
    put_numbers(store, run, (const char *)value + first * size, first * size, (end - first) * size);
    return;
  }
  for (binary128 converted[PUT_COUNT]; first < end; first += PUT_COUNT) {
    size_t count = min_size(end - first, PUT_COUNT);
    for (size_t i = 0; i < count; i++)
      converted[i] = (binary128)((const long double *)value)[first + i];
    put_numbers(store, run, converted, first * BINARY128_SIZE, count * BINARY128_SIZE);
  }
}

/* Puts at most `most` more numbers of the value at `next`. */
static void put_next_part(const struct store *store, size_t most) {
  struct store_export *export = store->export;
  size_t length = table_length(&store->table, export->next);
  size_t end = export->part_done + min_size(length - export->part_done, most);
  put_part(store, export->next, export->part_done, end);
  export->part_done = end < length ? end : 0;
  if (end == length)
    mark_put(export, export->next++);
}

/* A value's parts must follow each other, so one that has been begun is finished first. */
static void put_range(const struct store *store, size_t first, size_t end) {
  struct store_export *export = store->export;
  size_t most = store_keeps_long_doubles(store) ? 1 : PUT_COUNT;
  while (first < end) {
    if (export->part_done && !is_done(store, first))
      put_next_part(store, SIZE_MAX);
    struct run run = {(uint32_t)first, 0};
    for (; first < end && run.count < most && !is_done(store, first); run.count++)
      mark_put(export, first++);
    if (run.count == 0)
      mark_put(export, first++);
    else if (run.count == 1)
      put_part(store, run.position, 0, table_length(&store->table, run.position));
    else
      put_numbers(store, run, store_address(store, &store->values, run.position), 0,
                  table_extent(&store->table, run) * store->type->sum_size);
  }
}

void store_export_first(struct store *store, const struct run *runs, size_t count) {
  for (size_t i = 0; store->export && i < count; i++)
    if (runs[i].position != ABSENT)
      put_range(store, max_size(runs[i].position, store->export->next),
                min_size((size_t)runs[i].position + runs[i].count, store->export->count));
}

bool store_export_piece(struct store *store) {
  struct store_export *export = store->export;
  size_t end = export->next;
  /* A position that is skipped counts as one byte, which bounds the time under the lock. */
  for (size_t size = 0; end < export->count; end++) {
    size += is_done(store, end)
                ? 1
                : 2 * sizeof(uint64_t) + table_length(&store->table, end) * store->type->sum_size;
    if (size > PIECE_SIZE)
      break;
  }
  if (end > export->next) {
    put_range(store, export->next, end);
    export->next = end;
  } else if (end < export->count) {
    put_next_part(store, PIECE_SIZE / store->type->sum_size);
  }
  return export->next < export->count;
}
