/* The shard operations of a table, with which snapshots save and load it. */
#include "embedding/declaration_fields.h"
#include "embedding/row_export.h"
#include "embedding/server.h"
#include "memory/memory.h"

#include <inttypes.h>

static struct hosted_table *table_of(struct source *source) {
  return CONTAINER_OF(source, struct hosted_table, source);
}

/* A worker may have changed the fields that are not binding. Loads read the others at any time. */
static void update_declaration(struct hosted_table *table) {
  struct fields now = {0}, *saved = &table->source.declaration;
  declaration_to_fields(&table->store.declaration, &now);
  for (size_t i = DECLARATION_BINDING_FIELDS; i < now.count; i++)
    saved->all[i] = now.all[i];
  saved->count = now.count;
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
  status = row_export_begin(&table->store, shards, sinks[0], error);
  pthread_mutex_unlock(&table->declaration_lock);
  fields_add(state, "step", "%" PRIu64, (uint64_t)atomic_load(&table->store.steps));
  table_gate_open(&table->gate);
  return status;
}

static pslite_status export_piece(struct source *source, struct error *error) {
  (void)error;
  return row_export_piece(&table_of(source)->store) ? PSLITE_PENDING : PSLITE_OK;
}

static void end_export(struct source *source) {
  row_export_end(&table_of(source)->store);
}

/* It frees no expired rows to make room, because the table has yet to get the snapshot's count of
 * steps, and the rows that it has imported might seem expired. */
static pslite_status import(struct source *source, const struct records *records,
                            struct error *error) {
  struct hosted_table *table = table_of(source);
  struct row_store *store = &table->store;
  struct buffer scratch;
  pslite_status status =
      memory_get_buffer(table->node->memory, access_scratch_size(records->count), &scratch, error);
  if (status != PSLITE_OK)
    return status;
  struct access access = {records->columns[0], records->count, .scratch = scratch.address};
  uint64_t promised = 0;
  status = table_find_and_promise_once(table, &access, true, &promised, error);
  if (status == PSLITE_OK)
    status = row_store_make_room(store, &access, error);
  if (status == PSLITE_OK)
    status =
        row_store_apply(store, &access, &(struct action){ACTION_IMPORT, .records = records}, error);
  allowance_settle(store->allowance, promised * store->row_cost, 0);
  memory_put_buffer(table->node->memory, &scratch);
  return status;
}

static pslite_status drop(struct source *source, const struct shard_set *shards,
                          struct error *error) {
  (void)error;
  row_store_drop(&table_of(source)->store, shards);
  return PSLITE_OK;
}

static pslite_status check_room(struct source *source, uint64_t count, int64_t *growth,
                                struct error *error) {
  struct row_store *store = &table_of(source)->store;
  *growth += ((int64_t)count - (int64_t)row_store_count(store, true)) * (int64_t)store->row_cost;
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
  bool begins = !only_if_empty || !row_store_count(&table->store, true);
  if (begins)
    row_store_keep_room(&table->store);
  else
    table_gate_open(&table->gate);
  return begins;
}

/* Ids are spread evenly over the shards, unless they were chosen not to be. A load that might not
 * fit frees the old rows' memory and grows row by row, so that only the rows that it has decide. */
static void expect(struct source *source, uint64_t count) {
  struct row_store *store = &table_of(source)->store;
  struct error ignored;
  uint64_t shard_rows = min_size(count / store->shard_count, UINT32_MAX);
  uint64_t size = 0;
  bool fits = !__builtin_mul_overflow(2 * shard_rows * store->held_count, store->row_cost, &size) &&
              allowance_promise(store->allowance, size, &ignored) == PSLITE_OK;
  allowance_settle(store->allowance, fits ? size : 0, 0);
  row_store_expect(store, fits ? shard_rows : 0);
}

static void end_load(struct source *source, enum load_outcome outcome, const struct fields *state) {
  struct hosted_table *table = table_of(source);
  row_store_expect(&table->store, 0);
  if (outcome == LOAD_COMPLETE)
    atomic_store(&table->store.steps, fields_get_number(state, "step"));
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
