/* Makes a source of a handler's shard operations. Each operation runs on the handler's own threads,
 * while the thread of the save, the load or the copy waits for it. */
#include "snapshot/server/handler_source.h"

#include "base/sized.h"
#include "base/text.h"
#include "node/reserved_apps.h"
#include "pslite/aggregate.h"
#include "shards/keeper.h"
#include "snapshot/server/sources.h"
#include "transport/link/lane.h"

#include <errno.h>
#include <inttypes.h>
#include <semaphore.h>

enum shard_operation { SHARD_EXPORT, SHARD_IMPORT, SHARD_DROP };

/* The calls on one of the handler's threads. The waiting thread touches it only while no call runs.
 */
struct handler_thread {
  pslite_shard_call call;
  struct handler_source *handler;
  struct shard_set shards;
  struct sink *sink; /* NULL unless an export is open; only the handler's thread uses it */
  bool lacks_piece;  /* the export has given a piece that was refused; only that thread uses it */

  struct task task;
  enum shard_operation operation;
  struct sink *new_sink; /* becomes `sink` when the export is called */
  const pslite_shard_piece *piece;
  pslite_status status;
  char message[512];
  bool is_exporting;
};

struct handler_source {
  struct source source;
  pslite_node *node;
  pslite_shard_options options;
  size_t element_size;
  const char *loss; /* why the handler may lack some of its keys, or NULL */
  sem_t has_returned;
  struct handler_thread threads[];
};

static struct handler_source *handler_of(struct source *source) {
  return CONTAINER_OF(source, struct handler_source, source);
}

/* ---- On the handler's threads ---- */

static void call_operation(struct task *task) {
  struct handler_thread *thread = CONTAINER_OF(task, struct handler_thread, task);
  const pslite_shard_options *options = &thread->handler->options;
  if (thread->operation == SHARD_IMPORT) {
    thread->status = options->import_shards(options->context, &thread->call, thread->piece);
  } else if (thread->operation == SHARD_DROP) {
    thread->status = options->drop_shards(options->context, &thread->call);
  } else {
    thread->sink = thread->call.is_abandoned ? NULL : thread->new_sink;
    thread->status = options->export_shards(options->context, &thread->call);
    thread->is_exporting = thread->status == PSLITE_PENDING && !thread->call.is_abandoned;
    if (thread->status == PSLITE_OK && thread->lacks_piece)
      thread->status = PSLITE_REJECTED;
    thread->lacks_piece &= thread->is_exporting;
    thread->sink = thread->is_exporting ? thread->sink : NULL;
  }
  sem_post(&thread->handler->has_returned);
}

static struct loop *loop_of(const struct handler_thread *thread) {
  return &thread->handler->node->server->lanes[thread->call.thread]->loop;
}

static void queue_operation(struct task *task) {
  task->run = call_operation;
  loop_queue_callback(loop_of(CONTAINER_OF(task, struct handler_thread, task)), task);
}

static struct handler_thread *thread_of_call(const pslite_shard_call *call) {
  return CONTAINER_OF(call, struct handler_thread, call);
}

int pslite_shard_has_key(const pslite_shard_call *call, uint64_t key) {
  if (!call)
    return 0;
  const struct handler_thread *thread = thread_of_call(call);
  return shard_set_has_key(&thread->shards, key) &&
         lane_of_key(key, thread->handler->source.part_count) == call->thread;
}

pslite_status pslite_shard_fail(pslite_shard_call *call, const char *message) {
  if (call && message)
    (void)snprintf(thread_of_call(call)->message, sizeof thread_of_call(call)->message, "%s",
                   message);
  return PSLITE_REJECTED;
}

static size_t length_in(const pslite_shard_piece *piece, size_t index) {
  return piece->lengths ? piece->lengths[index] : piece->values_size / piece->key_count;
}

static pslite_status check_piece(const pslite_shard_piece *piece, size_t element_size,
                                 struct error *error) {
  if ((piece->key_count && !piece->keys) || (piece->values_size && !piece->values))
    return FAIL(error, PSLITE_INVALID, "pslite_shard_put: `keys` or `values` is NULL");
  size_t left = piece->values_size, i = 0;
  for (; i < piece->key_count && length_in(piece, i) <= left; i++) {
    if (length_in(piece, i) % element_size)
      return FAIL(error, PSLITE_INVALID,
                  "pslite_shard_put: the value of key %" PRIu64
                  " has %zu bytes, but elements of `type` have %zu each",
                  piece->keys[i], length_in(piece, i), element_size);
    left -= length_in(piece, i);
  }
  if (left || i < piece->key_count)
    return FAIL(error, PSLITE_INVALID,
                "pslite_shard_put: the lengths of the %zu keys don't add up to `values_size`, %zu",
                piece->key_count, piece->values_size);
  return PSLITE_OK;
}

/* Puts each run of keys that belong to the call. */
static void put_piece(struct handler_thread *thread, const pslite_shard_piece *piece) {
  uint64_t lengths[512];
  const char *values = piece->values ? piece->values : "";
  for (size_t i = 0; i < piece->key_count;) {
    struct records run = {.columns = {piece->keys + i, lengths, values}};
    for (; i < piece->key_count && run.count < COUNT_OF(lengths) &&
           pslite_shard_has_key(&thread->call, piece->keys[i]);
         i++) {
      lengths[run.count++] = length_in(piece, i) / thread->handler->element_size;
      run.values_size += length_in(piece, i);
    }
    if (run.count)
      thread->sink->put(thread->sink, &run);
    values += run.count ? run.values_size : length_in(piece, i++);
  }
}

pslite_status pslite_shard_put(pslite_shard_call *call, const pslite_shard_piece *given) {
  if (!call || !thread_of_call(call)->sink)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_shard_put: the call is no open export");
  struct handler_thread *thread = thread_of_call(call);
  pslite_shard_piece piece;
  pslite_status status =
      sized_read(&piece, sizeof piece, given, "pslite_shard_piece", &thread_error);
  if (status == PSLITE_OK)
    status = check_piece(&piece, thread->handler->element_size, &thread_error);
  if (status == PSLITE_OK)
    put_piece(thread, &piece);
  else
    (void)pslite_shard_fail(call, thread_error.text);
  thread->lacks_piece |= status != PSLITE_OK;
  return status;
}

static pslite_status explain_outcome(struct handler_thread *thread, struct error *error) {
  static const char *const names[] = {"export_shards", "import_shards", "drop_shards"};
  if (thread->status == PSLITE_OK || thread->is_exporting)
    return PSLITE_OK;
  error_set(error, "its %s failed: %s", names[thread->operation],
            thread->message[0] ? thread->message : pslite_status_name(thread->status));
  thread->message[0] = '\0';
  return PSLITE_REJECTED;
}

/* `service` may be NULL. */
static pslite_status check_flags(const struct handler_source *handler,
                                 const pslite_server_options *service, struct error *error) {
  if (service && ((service->flags ^ handler->options.flags) & PSLITE_CALLBACK_THREAD))
    return FAIL(error, PSLITE_INVALID,
                "pslite_serve and pslite_serve_shards were given different flags");
  return PSLITE_OK;
}

static pslite_status check_service(const struct handler_source *handler, struct error *error) {
  return check_flags(
      handler, services_find(handler->node->server, PSLITE_WORKER, handler->source.app), error);
}

/* ---- On the thread of the save, the load or the copy ---- */

static pslite_status run(struct handler_thread *thread, enum shard_operation operation,
                         struct error *error) {
  struct handler_source *handler = thread->handler;
  bool uses_lanes = !(handler->options.flags & PSLITE_CALLBACK_THREAD);
  if (!thread->is_exporting && check_service(handler, error) != PSLITE_OK)
    return PSLITE_INVALID;
  thread->operation = operation;
  thread->task.run = uses_lanes ? queue_operation : call_operation;
  if (uses_lanes)
    loop_post(loop_of(thread), &thread->task);
  else
    executor_post(handler->node->executor, &thread->task);
  while (sem_wait(&handler->has_returned) != 0 && errno == EINTR)
    continue;
  return explain_outcome(thread, error);
}

static struct handler_thread *begin_call(struct source *source, unsigned index,
                                         const struct shard_set *shards) {
  struct handler_thread *thread = &handler_of(source)->threads[index];
  thread->call = (pslite_shard_call){.thread = index, .piece_size = PIECE_SIZE};
  thread->shards = *shards;
  return thread;
}

static pslite_status begin_export(struct source *source, const struct shard_set *shards,
                                  struct sink *const *sinks, struct fields *state,
                                  struct error *error) {
  (void)state;
  if (handler_of(source)->loss)
    return FAIL(error, PSLITE_VALUES_LOST, "%s", handler_of(source)->loss);
  pslite_status status = PSLITE_OK;
  for (unsigned i = 0; i < source->part_count && status == PSLITE_OK; i++) {
    struct handler_thread *thread = begin_call(source, i, shards);
    sinks[i]->count = UNKNOWN_COUNT;
    thread->new_sink = sinks[i];
    status = run(thread, SHARD_EXPORT, error);
  }
  return status;
}

static pslite_status export_piece(struct source *source, struct error *error) {
  for (unsigned i = 0; i < source->part_count; i++) {
    struct handler_thread *thread = &handler_of(source)->threads[i];
    if (thread->is_exporting)
      return run(thread, SHARD_EXPORT, error) == PSLITE_OK ? PSLITE_PENDING : PSLITE_REJECTED;
  }
  return PSLITE_OK;
}

static void end_export(struct source *source) {
  struct error ignored;
  for (unsigned i = 0; i < source->part_count; i++) {
    struct handler_thread *thread = &handler_of(source)->threads[i];
    if (!thread->is_exporting)
      continue;
    thread->call.is_abandoned = 1;
    (void)run(thread, SHARD_EXPORT, &ignored);
  }
}

/* Copies the records of one thread into `memory`. With one thread, the values need no copy. */
static pslite_shard_piece gather(const struct handler_thread *thread, const struct records *records,
                                 uint64_t *memory) {
  const uint64_t *all_keys = records->columns[0], *all_lengths = records->columns[1];
  const char *next = records->columns[2];
  uint64_t *keys = memory, *lengths = keys + records->count;
  char *values = (char *)(lengths + records->count);
  bool copies = thread->handler->source.part_count > 1 && records->count > 1;
  pslite_shard_piece piece = {.struct_size = sizeof piece,
                              .keys = keys,
                              .values = copies ? values : next,
                              .lengths = lengths};
  for (size_t i = 0; i < records->count; i++) {
    size_t size = all_lengths[i] * thread->handler->element_size;
    if (pslite_shard_has_key(&thread->call, all_keys[i])) {
      if (copies)
        memcpy(values + piece.values_size, next, size);
      keys[piece.key_count] = all_keys[i];
      lengths[piece.key_count++] = size;
      piece.values_size += size;
    }
    next += size;
  }
  return piece;
}

static uint64_t *allocate_for_gather(const struct records *records) {
  return malloc(2 * records->count * sizeof(uint64_t) +
                (records->count > 1 ? records->values_size : 0));
}

static pslite_status import(struct source *source, const struct records *records,
                            struct error *error) {
  uint64_t *memory = allocate_for_gather(records);
  if (!memory)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = PSLITE_OK;
  for (unsigned i = 0; i < source->part_count && status == PSLITE_OK; i++) {
    struct handler_thread *thread = begin_call(source, i, &(struct shard_set){0});
    pslite_shard_piece piece = gather(thread, records, memory);
    thread->piece = &piece;
    status = piece.key_count ? run(thread, SHARD_IMPORT, error) : PSLITE_OK;
    thread->piece = NULL;
  }
  free(memory);
  return status;
}

/* It runs on the handler's thread, whose own call may belong to an export that is open. */
static pslite_status follow(struct source *source, const struct source_change *change,
                            struct error *error) {
  struct handler_source *handler = handler_of(source);
  if (!change->records || !change->records->count)
    return PSLITE_OK;
  if (check_service(handler, error) != PSLITE_OK)
    return PSLITE_INVALID;
  uint64_t *memory = allocate_for_gather(change->records);
  if (!memory)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  struct handler_thread thread = {.call = {.thread = change->lane % source->part_count},
                                  .handler = handler,
                                  .operation = SHARD_IMPORT};
  pslite_shard_piece piece = gather(&thread, change->records, memory);
  thread.status = handler->options.import_shards(handler->options.context, &thread.call, &piece);
  free(memory);
  return explain_outcome(&thread, error);
}

static pslite_status drop(struct source *source, const struct shard_set *shards,
                          struct error *error) {
  pslite_status status = PSLITE_OK;
  for (unsigned i = 0; i < source->part_count && status == PSLITE_OK; i++)
    status = run(begin_call(source, i, shards), SHARD_DROP, error);
  return status;
}

static void end_load(struct source *source, enum load_outcome outcome, const struct fields *state) {
  (void)state;
  handler_of(source)->loss = outcome == LOAD_COMPLETE
                                 ? NULL
                                 : "a load failed halfway, so a snapshot or a copy would lack some "
                                   "keys.\n  Load a snapshot first";
}

/* ---- Setting up ---- */

static pslite_status check_options(pslite_node *node, const pslite_shard_options *options,
                                   struct error *error) {
  char missing[64] = "";
  text_append(missing, sizeof missing, "%s%s%s", options->export_shards ? "" : " export_shards",
              options->import_shards ? "" : " import_shards",
              options->drop_shards ? "" : " drop_shards");
  if (!node->server)
    return FAIL(error, PSLITE_INVALID, "this node is no server. Check pslite_roles first");
  if (*missing)
    return FAIL(error, PSLITE_INVALID, "these operations are missing:%s", missing);
  if (options->flags & ~(uint32_t)(PSLITE_CALLBACK_THREAD | PSLITE_ACCEPT_LOSS))
    return FAIL(error, PSLITE_INVALID, "unknown flags %#x", options->flags);
  if (services_find(node->server, PSLITE_WORKER, options->app))
    return FAIL(error, PSLITE_INVALID,
                "application %u has a handler already. Give its shard operations first",
                options->app);
  const char *texts[] = {options->type, options->declaration};
  for (size_t i = 0; i < COUNT_OF(texts); i++) {
    json_t *text = json_string(texts[i] ? texts[i] : "");
    bool is_valid = text && json_string_length(text) < sizeof(struct field){0}.value;
    json_decref(text);
    if (!is_valid)
      return FAIL(error, PSLITE_INVALID, "`type` and `declaration` take up to 255 bytes of UTF-8");
  }
  return PSLITE_OK;
}

static void destroy(void *context) {
  sem_destroy(&((struct handler_source *)context)->has_returned);
  free(context);
}

static void describe(struct source *source, const pslite_shard_options *options) {
  static const struct source_ops ops = {.begin_export = begin_export,
                                        .export_piece = export_piece,
                                        .end_export = end_export,
                                        .import = import,
                                        .drop = drop,
                                        .follow = follow,
                                        .end_load = end_load};
  source->ops = &ops;
  source->kind = SOURCE_HANDLER;
  source->app = options->app;
  source->has_loose_export = true;
  source->follows_on_callback_thread = options->flags & PSLITE_CALLBACK_THREAD;
  source->layout = (struct record_layout){
      3, {{"keys", "U64", 0}, {"lengths", "I64", 0}, {"values", "U8", 0}}, true};
  const char *dtype = options->type ? dtype_named(options->type) : NULL;
  if (dtype)
    memcpy(source->layout.columns[2].dtype, dtype, strlen(dtype) + 1);
  if (options->type)
    fields_add(&source->declaration, "type", "%s", options->type);
  if (options->declaration)
    fields_add(&source->declaration, "declaration", "%s", options->declaration);
}

static pslite_status add_handler(pslite_node *node, const pslite_shard_options *options,
                                 struct error *error) {
  unsigned count = options->flags & PSLITE_CALLBACK_THREAD ? 1 : node->server->lane_count;
  struct handler_source *handler = calloc(1, sizeof *handler + count * sizeof *handler->threads);
  if (!handler || pslite_at_end(node, destroy, handler) != PSLITE_OK) {
    free(handler);
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  sem_init(&handler->has_returned, 0, 0);
  handler->node = node;
  handler->options = *options;
  if (cluster_member(node->cluster, PSLITE_SERVER, pslite_rank(node, PSLITE_SERVER)).lacks_values &&
      !(options->flags & PSLITE_ACCEPT_LOSS))
    handler->loss =
        "the server was restarted, so a snapshot or a copy would lack its earlier keys.\n  Load a "
        "snapshot first, or give pslite_serve_shards the flag PSLITE_ACCEPT_LOSS (in "
        "Python, give node.serve accept_loss=True)";
  describe(&handler->source, options);
  handler->source.part_count = count;
  handler->element_size = column_size(&handler->source.layout.columns[2]);
  for (unsigned i = 0; i < count; i++)
    handler->threads[i].handler = handler;
  return sources_add(node, &handler->source, error);
}

pslite_status pslite_serve_shards(pslite_node *node, const pslite_shard_options *given) {
  struct error *error = &thread_error;
  pslite_shard_options options;
  pslite_status status = node_check(node, __func__, error);
  if (status != PSLITE_OK)
    return status;
  status = sized_read(&options, sizeof options, given, "pslite_shard_options", error);
  if (status == PSLITE_OK &&
      reserved_apps_check_requests(options.app, __func__, error) != PSLITE_OK)
    return PSLITE_INVALID;
  if (status == PSLITE_OK)
    status = check_options(node, &options, error);
  if (status == PSLITE_OK)
    status = add_handler(node, &options, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}

/* ---- Admitting the handler ---- */

struct probe {
  struct sink sink;
  bool has_records;
};

static void note_records(struct sink *sink, const struct records *records) {
  (void)records;
  CONTAINER_OF(sink, struct probe, sink)->has_records = true;
}

/* Exports until the first key. A handler whose export fails may hold anything. */
static bool may_hold_keys(struct source *source, const struct shard_set *shards) {
  struct probe probe = {.sink.put = note_records};
  struct error ignored;
  pslite_status status = PSLITE_OK;
  for (unsigned i = 0; i < source->part_count && status == PSLITE_OK && !probe.has_records; i++) {
    struct handler_thread *thread = begin_call(source, i, shards);
    thread->new_sink = &probe.sink;
    do
      status = run(thread, SHARD_EXPORT, &ignored);
    while (thread->is_exporting && !probe.has_records);
  }
  end_export(source);
  return probe.has_records || status != PSLITE_OK;
}

static pslite_status check_node(struct work *work, struct error *error) {
  return atomic_load(&work->node->server->is_finishing)
             ? FAIL(error, PSLITE_FINISHED, "this node has finished")
             : PSLITE_OK;
}

/* The first replicas of a job count as complete without a copy, because the servers start empty. On
 * a thread of the library, a wait for the handler's thread might never end. */
static pslite_status replicate_first_state(struct handler_source *handler, struct error *error) {
  pslite_node *node = handler->node;
  if (node_check_wait(node, true, PSLITE_FOREVER, "", error) != PSLITE_OK) {
    keeper_note_load(node->keeper);
    return PSLITE_OK;
  }
  struct work work = {.node = node, .check = check_node};
  pslite_status status;
  do {
    work.epoch = cluster_shard_map(node->cluster)->epoch;
    if ((status = work_await_map(&work, error)) == PSLITE_OK)
      status = sources_take_turn(&work, error);
  } while (status == STATUS_MOVED);
  if (status != PSLITE_OK)
    return status;
  if (may_hold_keys(&handler->source, &work.shards))
    keeper_note_load(node->keeper);
  sources_end_turn(&work);
  return keeper_await_replicas(node->keeper, false, error);
}

pslite_status handler_source_admit(pslite_node *node, const pslite_server_options *options,
                                   enum service_kind *kind, struct error *error) {
  struct source *source = sources_find(node, "", options->app);
  const struct shard_map *map = cluster_shard_map(node->cluster);
  bool has_replicas = cluster_replicas(node->cluster) > 1;
  bool owns_shards = is_owner(map, pslite_rank(node, PSLITE_SERVER));
  bool has_moves = map->epoch > 0 || !owns_shards;
  *kind = source && source->kind == SOURCE_HANDLER ? SERVICE_REPEATED : SERVICE_FIXED;
  if (!(has_replicas || has_moves) || services_find(node->server, PSLITE_WORKER, options->app))
    return PSLITE_OK;
  if (*kind == SERVICE_FIXED)
    return FAIL(error, PSLITE_INVALID,
                "%s, so the handler of application %" PRIu32
                " needs the shard operations export_shards, import_shards and drop_shards.\n"
                "  Give them to pslite_serve_shards first (in Python, give node.serve an object "
                "with those methods as `shards`)",
                has_replicas ? "this job has replicas (PSLITE_REPLICAS)"
                             : "servers have joined or left this job",
                options->app);
  pslite_status status = check_flags(handler_of(source), options, error);
  return status == PSLITE_OK && has_replicas && owns_shards
             ? replicate_first_state(handler_of(source), error)
             : status;
}
