/* Turns a piece of a call's arrays into one request for each server, and their answers back into
 * rows. Arrays on a GPU are copied through host memory. */
#include "embedding/worker.h"
#include "transport/link/shared.h"

#include <string.h>

static struct memory *memory_of(const struct table_operation *operation) {
  return operation->table->node->memory;
}

size_t table_piece_limit(const pslite_table *table) {
  size_t count = TABLE_MAX_ROWS_SIZE / declaration_values_size(table_declaration(table));
  return min_size(max_size(count, 1), TABLE_MAX_IDS);
}

static pslite_status provide(struct table_operation *operation, struct buffer *buffer, size_t size,
                             struct error *error) {
  if (buffer->address && buffer->capacity >= size)
    return PSLITE_OK;
  memory_put_buffer(memory_of(operation), buffer);
  return memory_get_buffer(memory_of(operation), size, buffer, error);
}

static bool is_on_gpu(const struct operation_array *array) {
  return array->place.kind != DEVICE_NONE;
}

/* ---- Reading the caller's arrays. A result lasts until `staging` is used again. ---- */

static pslite_status read_ids(struct table_operation *operation, size_t first, size_t count,
                              const uint64_t **ids, struct error *error) {
  size_t id_size = operation->call.flags & PSLITE_INT32_IDS ? sizeof(int32_t) : sizeof(uint64_t);
  const void *given = operation->ids.address ? operation->ids.address + first * id_size : NULL;
  *ids = given;
  if (given && id_size == sizeof(uint64_t) && !is_on_gpu(&operation->ids))
    return PSLITE_OK;
  pslite_status status =
      provide(operation, &operation->staging, 2 * count * sizeof(uint64_t), error);
  if (status != PSLITE_OK)
    return status;
  uint64_t *wide = (uint64_t *)(void *)operation->staging.address;
  *ids = wide;
  if (is_on_gpu(&operation->ids)) {
    void *copy = id_size == sizeof(uint64_t) ? wide : wide + count;
    status = device_copy(operation->ids.place.device, DEVICE_TO_HOST, copy, given, count * id_size,
                         error);
    given = copy;
  }
  for (size_t i = 0; given != wide && i < count && status == PSLITE_OK; i++)
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): `provide` has set the address
    wide[i] = given ? (uint64_t)(int64_t)((const int32_t *)given)[i] : first + i;
  return status;
}

static pslite_status gather_values(struct table_operation *operation,
                                   struct row_gathering *gathering, const uint32_t *indices,
                                   size_t first, size_t count, struct error *error) {
  size_t row_size = gathering->dim * gathering->type->size;
  const char *rows = operation->values.address + first * row_size;
  pslite_status status = PSLITE_OK;
  if (is_on_gpu(&operation->values)) {
    status = provide(operation, &operation->staging, count * row_size, error);
    if (status == PSLITE_OK)
      status = device_copy(operation->values.place.device, DEVICE_TO_HOST,
                           operation->staging.address, rows, count * row_size, error);
    rows = operation->staging.address;
  }
  if (status == PSLITE_OK)
    distinct_ids_gather(gathering, indices, rows, count);
  return status;
}

pslite_status table_piece_sum_all(struct table_operation *operation, struct error *error) {
  const struct declaration *declaration = table_declaration(operation->table);
  size_t count = operation->id_count, row_size = declaration_values_size(declaration);
  const uint64_t *ids = NULL;
  pslite_status status = read_ids(operation, 0, count, &ids, error);
  if (status == PSLITE_OK)
    status = provide(operation, &operation->plan, distinct_ids_size(count), error);
  if (status != PSLITE_OK)
    return status;
  struct distinct_ids distinct = distinct_ids_find(ids, count, operation->plan.address);
  size_t array_size = round_up(distinct.count * sizeof(uint64_t), CACHE_LINE);
  status =
      provide(operation, &operation->summed, 2 * array_size + distinct.count * row_size, error);
  if (status != PSLITE_OK)
    return status;
  char **sums = (char **)(void *)(operation->summed.address + array_size);
  char *rows = operation->summed.address + 2 * array_size;
  for (size_t i = 0; i < distinct.count; i++)
    sums[i] = rows + i * row_size;
  struct row_gathering gathering = {operation->values_type, declaration->dim, true, sums, 0};
  size_t limit = table_piece_limit(operation->table);
  for (size_t first = 0; first < count && status == PSLITE_OK; first += limit)
    status = gather_values(operation, &gathering, distinct.indices + first, first,
                           min_size(limit, count - first), error);
  memcpy(operation->summed.address, distinct.ids, distinct.count * sizeof(uint64_t));
  operation->ids = (struct operation_array){.address = operation->summed.address};
  operation->values = (struct operation_array){.address = rows};
  operation->values_type = &loops_available(0)->types[operation->values_type->sum_type];
  operation->id_count = distinct.count;
  operation->call.flags &= ~(uint32_t)PSLITE_INT32_IDS;
  return status;
}

/* ---- Planning ---- */

static size_t request_size(const struct table_operation *operation,
                           const struct operation_part *part) {
  return part->run_count
             ? round_up(table_request_size(table_declaration(operation->table), operation->command,
                                           part->id_count, part->run_count),
                        CACHE_LINE)
             : 0;
}

/* Gives each part that has shards room for its request. Large requests lie in the pool if that has
 * room, because a van can send from there without a copy. */
static pslite_status lay_out_requests(struct table_operation *operation, struct error *error) {
  pslite_table *table = operation->table;
  size_t size = operation->is_done && operation->distinct.count
                    ? declaration_values_size(table_declaration(table))
                    : 0;
  for (int server = 0; server < operation->part_count; server++)
    size += request_size(operation, &operation->parts[server]);
  unsigned reach = size > 64 * KIB ? atomic_load(&table->node->worker->reach) : 0;
  memory_put_buffer(memory_of(operation), &operation->requests);
  pslite_status status =
      reach && memory_try_pool_buffer(memory_of(operation), size, reach, &operation->requests)
          ? PSLITE_OK
          : memory_get_buffer(memory_of(operation), size, &operation->requests, error);
  char *next = operation->requests.address;
  for (int server = 0; server < operation->part_count && status == PSLITE_OK; server++) {
    struct operation_part *part = &operation->parts[server];
    part->request = (struct table_request *)(void *)next;
    if (part->run_count) /* the gap before the rows travels too */
      memset(next + table_rows_offset(part->id_count, part->run_count) - CACHE_LINE, 0, CACHE_LINE);
    next += request_size(operation, part);
  }
  operation->unsent_row = next;
  return status;
}

static uint32_t part_of_shard(const struct table_operation *operation, uint32_t shard) {
  return UNLIKELY(operation->is_done) && operation->is_done[shard] ? NO_PART
                                                                   : operation->map->servers[shard];
}

/* Counts each part's runs of shards, and perhaps writes them too. */
static void find_runs(struct table_operation *operation, bool writes) {
  const uint32_t *servers = operation->map->servers, count = operation->map->shard_count;
  const bool *is_done = operation->is_done;
  for (int server = 0; server < operation->part_count; server++)
    operation->parts[server].run_count = 0;
  for (uint32_t first = 0, end = 1; first < count; first = end++) {
    if (is_done && is_done[first])
      continue;
    if (!operation->map->epoch && !is_done)
      end = first + SHARDS_PER_SERVER;
    while (end < count && servers[end] == servers[first] && !(is_done && is_done[end]))
      end++;
    struct operation_part *part = &operation->parts[servers[first]];
    if (writes)
      part_runs(part)[part->run_count] = (struct shard_run){first, end};
    part->run_count++;
  }
}

/* Sorts the distinct ids by server and shard, by counting. */
static void place_ids(struct table_operation *operation) {
  const struct shard_map *map = operation->map;
  uint32_t *shards = operation->servers;
  uint32_t *starts =
      memset(operation->places + operation->distinct.count, 0, map->shard_count * sizeof *starts);
  for (size_t i = 0; i < operation->distinct.count; i++) {
    shards[i] = shard_of_key(operation->distinct.ids[i], map->shard_count);
    operation->places[i] = starts[shards[i]]++;
  }
  for (uint32_t shard = 0; shard < map->shard_count; shard++) {
    uint32_t server = part_of_shard(operation, shard), count = starts[shard];
    if (server == NO_PART)
      continue;
    starts[shard] = (uint32_t)operation->parts[server].id_count;
    operation->parts[server].id_count += count;
  }
  for (size_t i = 0; i < operation->distinct.count; i++) {
    operation->places[i] += starts[shards[i]];
    operation->servers[i] = part_of_shard(operation, shards[i]);
  }
}

pslite_status table_piece_place(struct table_operation *operation, struct error *error) {
  for (int server = 0; server < operation->part_count; server++)
    operation->parts[server].id_count = 0;
  if (operation->distinct.count)
    place_ids(operation);
  find_runs(operation, false);
  pslite_status status = lay_out_requests(operation, error);
  if (status != PSLITE_OK)
    return status;
  find_runs(operation, true);
  for (size_t i = 0; i < operation->distinct.count; i++)
    if (LIKELY(operation->servers[i] != NO_PART))
      ((uint64_t *)(operation->parts[operation->servers[i]].request + 1))[operation->places[i]] =
          operation->distinct.ids[i];
  operation->is_placed = !operation->is_done;
  return PSLITE_OK;
}

void table_piece_take_none(struct table_operation *operation) {
  operation->distinct.count = 0;
  operation->is_placed = false;
}

pslite_status table_piece_take_next(struct table_operation *operation, struct error *error) {
  size_t count =
      min_size(operation->id_count - operation->end_id, table_piece_limit(operation->table));
  operation->first_id = operation->end_id;
  operation->end_id += count;
  table_piece_take_none(operation);
  size_t distinct_size = distinct_ids_size(count);
  size_t starts_size = operation->map->shard_count * sizeof(uint32_t);
  const uint64_t *ids = NULL;
  pslite_status status = read_ids(operation, operation->first_id, count, &ids, error);
  if (status == PSLITE_OK)
    status = provide(operation, &operation->plan,
                     distinct_size + count * (sizeof(char *) + 2 * sizeof(uint32_t)) + starts_size,
                     error);
  if (status != PSLITE_OK)
    return status;
  operation->distinct = distinct_ids_find(ids, count, operation->plan.address);
  operation->rows = (char **)(void *)(operation->plan.address + distinct_size);
  operation->servers = (uint32_t *)(void *)(operation->rows + count);
  operation->places = operation->servers + count;
  return PSLITE_OK;
}

/* ---- Rows ---- */

pslite_status table_piece_pack(struct table_operation *operation, struct error *error) {
  const struct declaration *declaration = table_declaration(operation->table);
  size_t row_size = declaration_values_size(declaration);
  for (size_t i = 0; i < operation->distinct.count; i++) {
    operation->rows[i] = operation->unsent_row;
    if (UNLIKELY(operation->servers[i] == NO_PART))
      continue;
    const struct operation_part *part = &operation->parts[operation->servers[i]];
    operation->rows[i] = (char *)part->request +
                         table_rows_offset(part->id_count, part->run_count) +
                         operation->places[i] * row_size;
  }
  struct row_gathering gathering = {operation->values_type, declaration->dim,
                                    operation->command != TABLE_FILL, operation->rows, 0};
  return operation->distinct.count
             ? gather_values(operation, &gathering, operation->distinct.indices,
                             operation->first_id, operation->end_id - operation->first_id, error)
             : PSLITE_OK;
}

pslite_status table_piece_unpack(struct table_operation *operation, struct error *error) {
  pslite_table *table = operation->table;
  size_t row_size = table_declaration(table)->dim * table->type->size;
  size_t count = operation->end_id - operation->first_id;
  if (!count || operation->failure.status != PSLITE_OK)
    return PSLITE_OK;
  bool is_whole = true; /* `staging` keeps the rows of earlier attempts until then */
  for (int server = 0; server < operation->part_count; server++) {
    const struct operation_part *part = &operation->parts[server];
    is_whole &= !part->has_moved;
    if (part->reply && part->reply_size != sizeof *part->reply + part->id_count * row_size)
      return FAIL(error, PSLITE_PROTOCOL, "the answer of server %d has the wrong size", server);
  }
  bool is_staged = is_on_gpu(&operation->out);
  pslite_status status =
      is_staged ? provide(operation, &operation->staging, count * row_size, error) : PSLITE_OK;
  if (status != PSLITE_OK)
    return status;
  char **rows = operation->rows;
  for (size_t i = 0; i < operation->distinct.count; i++) {
    const struct table_reply *reply =
        operation->servers[i] == NO_PART ? NULL : operation->parts[operation->servers[i]].reply;
    rows[i] = reply ? (char *)(reply + 1) + operation->places[i] * row_size : NULL;
  }
  char *out = operation->out.address + operation->first_id * row_size;
  char *to = is_staged ? operation->staging.address : out;
  const uint32_t *indices = operation->distinct.indices;
  for (size_t i = 0; i < count; i++)
    if (LIKELY(rows[indices[i]]))
      memcpy(to + i * row_size, rows[indices[i]], row_size);
  return is_staged && is_whole ? device_copy(operation->out.place.device, DEVICE_FROM_HOST, out, to,
                                             count * row_size, error)
                               : PSLITE_OK;
}
