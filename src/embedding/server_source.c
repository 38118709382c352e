/* The shard operations of a table, with which snapshots save and load it, and the keeper copies its
 * shards. */
#include "embedding/declaration_fields.h"
#include "embedding/row_export.h"
#include "embedding/server.h"
#include "memory/memory.h"

#include <inttypes.h>
#include <stdlib.h>

static struct hosted_table *table_of(struct source *source) {
  return CONTAINER_OF(source, struct hosted_table, source);
}

/* A set of all shards stands for those that the server owns. */
static bool has_shard(const struct hosted_table *table, const struct shard_set *shards,
                      uint32_t number) {
  return shards->has ? shards->has[number] : table_map(table)->servers[number] == table->rank;
}

static bool owns(const struct hosted_table *table, uint32_t number) {
  return has_shard(table, &(struct shard_set){0}, number);
}

static uint64_t count_own_rows(struct hosted_table *table) {
  uint64_t count = 0;
  EACH_STORED_SHARD (shard, &table->store)
    count += owns(table, shard->number) ? row_store_count(&table->store, shard->number, true) : 0;
  return count;
}

/* A worker may have changed the fields that are not binding. Loads read the others at any time. */
static void update_declaration(struct hosted_table *table) {
  struct fields now = {0}, *saved = &table->source.declaration;
  declaration_to_fields(&table->store.declaration, &now);
  for (size_t i = DECLARATION_BINDING_FIELDS; i < now.count; i++)
    saved->all[i] = now.all[i];
  saved->count = now.count;
}

/* A follower gets each shard's count of steps. A snapshot has only the highest, so its stamps are
 * raised to keep the ages of the rows. */
static pslite_status add_shards(struct hosted_table *table, const struct shard_set *shards,
                                struct sink *sink, struct fields *state, struct error *error) {
  struct row_store *store = &table->store;
  uint64_t highest = 0;
  for (uint32_t number = 0; number < store->shard_count; number++)
    highest =
        max_size(highest, has_shard(table, shards, number) ? row_store_steps(store, number) : 0);
  fields_add(state, "step", "%" PRIu64, highest);
  row_export_begin(store, sink);
  if (sink->is_follower &&
      !(sink->extra = table->export_extra = table_make_extra(table, shards, &sink->extra_size)))
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = PSLITE_OK;
  EACH_STORED_SHARD (shard, store)
    if (status == PSLITE_OK && has_shard(table, shards, shard->number))
      status = row_export_add(
          store, shard, sink->is_follower ? row_store_steps(store, shard->number) : highest, error);
  return status;
}

static pslite_status begin_export(struct source *source, const struct shard_set *shards,
                                  struct sink *const *sinks, struct fields *state,
                                  struct error *error) {
  struct hosted_table *table = table_of(source);
  pslite_status status = table_check_loss(table, NULL, error);
  if (status != PSLITE_OK)
    return status;
  table_gate_close(&table->gate);
  pthread_mutex_lock(&table->declaration_lock);
  update_declaration(table);
  status = add_shards(table, shards, sinks[0], state, error);
  pthread_mutex_unlock(&table->declaration_lock);
  table_gate_open(&table->gate);
  return status;
}

static pslite_status export_piece(struct source *source, struct error *error) {
  (void)error;
  return row_export_piece(&table_of(source)->store) ? PSLITE_PENDING : PSLITE_OK;
}

static void end_export(struct source *source) {
  struct hosted_table *table = table_of(source);
  row_export_end(&table->store);
  free(table->export_extra);
  table->export_extra = NULL;
}

static pslite_status store_records(struct hosted_table *table, const struct records *records,
                                   bool frees_expired, struct error *error) {
  struct row_store *store = &table->store;
  struct buffer scratch;
  pslite_status status =
      memory_get_buffer(table->node->memory, access_scratch_size(records->count), &scratch, error);
  if (status != PSLITE_OK)
    return status;
  struct access access = {records->columns[0], records->count, .scratch = scratch.address};
  uint64_t promised = 0;
  status = (frees_expired ? table_find_and_promise
                          : table_find_and_promise_once)(table, &access, true, &promised, error);
  if (status == PSLITE_OK)
    status = row_store_make_room(store, &access, error);
  if (status == PSLITE_OK)
    status =
        row_store_apply(store, &access, &(struct action){ACTION_IMPORT, .records = records}, error);
  allowance_settle(store->allowance, promised * store->row_cost, 0);
  memory_put_buffer(table->node->memory, &scratch);
  return status;
}

/* It frees no expired rows to make room, because the table has yet to get the snapshot's count of
 * steps, and the rows that it has imported might seem expired. */
static pslite_status import(struct source *source, const struct records *records,
                            struct error *error) {
  return store_records(table_of(source), records, false, error);
}

static pslite_status remove_keys(struct hosted_table *table, const uint64_t *ids, size_t count,
                                 struct error *error) {
  struct buffer scratch;
  pslite_status status =
      memory_get_buffer(table->node->memory, access_scratch_size(count), &scratch, error);
  if (status != PSLITE_OK)
    return status;
  struct access access = {ids, count, .scratch = scratch.address};
  status = row_store_find(&table->store, &access, error);
  if (status == PSLITE_OK)
    row_store_count_found(&table->store, &access, true);
  memory_put_buffer(table->node->memory, &scratch);
  return status;
}

static pslite_status follow(struct source *source, const struct source_change *change,
                            struct error *error) {
  struct hosted_table *table = table_of(source);
  bool frees_expired = !atomic_load(&table->is_undeclared) && !atomic_load(&table->is_loading);
  pslite_status status = table_follow_extra(table, change, error);
  if (status == PSLITE_OK && change->records && change->records->count)
    status = store_records(table, change->records, frees_expired, error);
  if (status == PSLITE_OK && change->removed_count)
    status = remove_keys(table, change->removed_keys, change->removed_count, error);
  return status == PSLITE_OK
             ? status
             : FAIL(error, status, "following table \"%s\": %s", source->name, error->text);
}

static pslite_status drop(struct source *source, const struct shard_set *shards,
                          struct error *error) {
  (void)error;
  struct hosted_table *table = table_of(source);
  EACH_STORED_SHARD (shard, &table->store)
    if (has_shard(table, shards, shard->number))
      row_store_drop(&table->store, shard);
  return PSLITE_OK;
}

static pslite_status check_room(struct source *source, uint64_t count, int64_t *growth,
                                struct error *error) {
  struct row_store *store = &table_of(source)->store;
  *growth +=
      ((int64_t)count - (int64_t)count_own_rows(table_of(source))) * (int64_t)store->row_cost;
  uint64_t size = *growth > 0 ? (uint64_t)*growth : 0;
  pslite_status status = allowance_promise(store->allowance, size, error);
  if (status != PSLITE_OK)
    return FAIL(error, status, "there is no room for %" PRIu64 " rows of table \"%s\": %s", count,
                source->name, error->text);
  allowance_settle(store->allowance, size, 0);
  return PSLITE_OK;
}

static bool begin_load(struct source *source, bool only_if_empty) {
  struct hosted_table *table = table_of(source);
  table_gate_close(&table->gate);
  bool begins = !only_if_empty || !count_own_rows(table);
  atomic_store(&table->is_loading, begins);
  if (begins)
    row_store_keep_room(&table->store);
  else
    table_gate_open(&table->gate);
  return begins;
}

/* Ids are spread evenly over the shards, unless they were chosen not to be. A load that might not
 * fit frees the old rows' memory and grows row by row, so that only the rows that it has decide. */
static void expect(struct source *source, uint64_t count) {
  struct hosted_table *table = table_of(source);
  struct row_store *store = &table->store;
  uint32_t owned_count = 0;
  for (uint32_t number = 0; number < store->shard_count; number++)
    owned_count += owns(table, number);
  struct error ignored;
  uint64_t shard_rows = min_size(count / max_size(store->shard_count, 1), UINT32_MAX);
  uint64_t size = 0;
  bool fits = !__builtin_mul_overflow(2 * shard_rows * owned_count, store->row_cost, &size) &&
              allowance_promise(store->allowance, size, &ignored) == PSLITE_OK;
  allowance_settle(store->allowance, fits ? size : 0, 0);
  for (uint32_t number = 0; number < store->shard_count; number++)
    row_store_expect(store, number, fits && owns(table, number) ? shard_rows : 0);
}

static void end_load(struct source *source, enum load_outcome outcome, const struct fields *state) {
  struct hosted_table *table = table_of(source);
  uint64_t steps = outcome == LOAD_COMPLETE ? fields_get_number(state, "step") : 0;
  for (uint32_t number = 0; number < table->store.shard_count; number++) {
    row_store_expect(&table->store, number, 0);
    if (outcome == LOAD_COMPLETE && owns(table, number))
      row_store_set_steps(&table->store, (struct shard_run){number, number + 1}, steps);
  }
  atomic_store(&table->is_loading, false);
  if (outcome != LOAD_UNDONE)
    atomic_store(&table->has_lost_rows, outcome == LOAD_PARTIAL);
  table_gate_open(&table->gate);
}

pslite_status table_add_source(struct hosted_table *table, struct error *error) {
  static const struct source_ops ops = {.begin_export = begin_export,
                                        .export_piece = export_piece,
                                        .end_export = end_export,
                                        .import = import,
                                        .drop = drop,
                                        .follow = follow,
                                        .check_room = check_room,
                                        .begin_load = begin_load,
                                        .expect = expect,
                                        .end_load = end_load};
  const struct declaration *declaration = &table->store.declaration;
  struct source *source = &table->source;
  source->ops = &ops;
  source->kind = SOURCE_TABLE;
  memcpy(source->name, declaration->name, sizeof declaration->name);
  declaration_to_fields(declaration, &source->declaration);
  source->binding_field_count = DECLARATION_BINDING_FIELDS;
  source->column_field = "expire_after";
  source->has_column_field = declaration->expire_after != 0;
  source->layout = declaration_layout(declaration);
  source->part_count = 1;
  return sources_add(table->node, source, error);
}
