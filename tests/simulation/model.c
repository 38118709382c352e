#include "simulation/model.h"

#include "cluster/shard_map.h"
#include "kv/server.h"
#include "node/node.h"
#include "shards/keeper.h"

#include <stdlib.h>
#include <string.h>

struct model {
  struct source source;
  pthread_mutex_t lock; /* guards the rest */
  int32_t *values[KEY_COUNT];
  struct sink *const *sinks;
  bool is_unexported[KEY_COUNT]; /* the open export has yet to put it */
};

static struct model *model_of(struct source *source) {
  return CONTAINER_OF(source, struct model, source);
}

static size_t value_size(void) {
  return job.width * sizeof(int32_t);
}

static unsigned index_of(uint64_t key) {
  unsigned index = key & 0xff;
  CHECK(index < KEY_COUNT && key == key_at(index), "no worker has used the key %#llx",
        (unsigned long long)key);
  return index;
}

static unsigned part_of(unsigned index) {
  return lane_of_key(key_at(index), (uint32_t)job.lanes);
}

static void export_value(struct model *model, unsigned index) {
  if (!model->is_unexported[index])
    return;
  model->is_unexported[index] = false;
  uint64_t key = key_at(index);
  struct sink *sink = model->sinks[part_of(index)];
  sink->put(sink, &(struct records){.count = 1, .columns = {&key, model->values[index]}});
}

static int32_t *value_to_change(struct model *model, unsigned index) {
  export_value(model, index);
  if (!model->values[index])
    model->values[index] = calloc(1, value_size());
  return model->values[index];
}

/* ---- The handler ---- */

static void apply(struct model *model, const pslite_request *request, size_t position) {
  unsigned index = index_of(request->keys[position]);
  int32_t pushed[MAX_WORKERS + 1];
  memcpy(pushed, (const char *)request->values + position * value_size(), sizeof pushed);
  CHECK(request->worker < MAX_WORKERS && pushed[request->worker] == 1,
        "a push does not come from worker %d", request->worker);
  int32_t *value = value_to_change(model, index);
  value[MAX_WORKERS] += ++value[request->worker] != pushed[MAX_WORKERS];
  world_trace(2, "applies to key %u push %d of worker %d, as number %d", index, pushed[MAX_WORKERS],
              request->worker, value[request->worker]);
}

static void handle(void *context, pslite_request *request) {
  struct model *model = context;
  size_t size = request->operation & PSLITE_PULL ? request->key_count * value_size() : 0;
  char *values = calloc(1, size + 1);
  pthread_mutex_lock(&model->lock);
  for (size_t i = 0; i < request->key_count; i++) {
    if (request->operation & PSLITE_PUSH)
      apply(model, request, i);
    const int32_t *value = model->values[index_of(request->keys[i])];
    if (size && value)
      memcpy(values + i * value_size(), value, value_size());
  }
  pthread_mutex_unlock(&model->lock);
  pslite_answer answer = {.struct_size = sizeof answer, .values = values, .values_size = size};
  (void)pslite_reply(request, size ? &answer : NULL);
  free(values);
}

/* ---- The source ---- */

static pslite_status begin_export(struct source *source, const struct shard_set *shards,
                                  struct sink *const *sinks, struct fields *state,
                                  struct error *error) {
  (void)state, (void)error;
  struct model *model = model_of(source);
  if (world_one_in(8))
    return PSLITE_PENDING;
  pthread_mutex_lock(&model->lock);
  model->sinks = sinks;
  for (unsigned part = 0; part < source->part_count; part++)
    sinks[part]->count = sinks[part]->size = 0;
  for (unsigned index = 0; index < KEY_COUNT; index++) {
    model->is_unexported[index] = model->values[index] && shard_set_has_key(shards, key_at(index));
    sinks[part_of(index)]->count += model->is_unexported[index];
  }
  pthread_mutex_unlock(&model->lock);
  return PSLITE_OK;
}

/* It is slow, so that pushes and faults fall into a copy. */
static pslite_status export_piece(struct source *source, struct error *error) {
  (void)error;
  struct model *model = model_of(source);
  world_sleep(world_random_time(5 * MILLISECOND));
  pthread_mutex_lock(&model->lock);
  const bool *next = memchr(model->is_unexported, true, KEY_COUNT);
  if (next)
    export_value(model, (unsigned)(next - model->is_unexported));
  pthread_mutex_unlock(&model->lock);
  return next ? PSLITE_PENDING : PSLITE_OK;
}

static void end_export(struct source *source) {
  struct model *model = model_of(source);
  pthread_mutex_lock(&model->lock);
  memset(model->is_unexported, false, KEY_COUNT);
  pthread_mutex_unlock(&model->lock);
}

static pslite_status import(struct source *source, const struct records *records,
                            struct error *error) {
  (void)error;
  struct model *model = model_of(source);
  pthread_mutex_lock(&model->lock);
  for (size_t i = 0; records && i < records->count; i++) {
    unsigned index = index_of(((const uint64_t *)records->columns[0])[i]);
    int32_t *value = value_to_change(model, index);
    memcpy(value, (const char *)records->columns[1] + i * value_size(), value_size());
    world_trace(2, "imports key %u: %d %d %d", index, value[0], value[1], value[2]);
  }
  pthread_mutex_unlock(&model->lock);
  return PSLITE_OK;
}

static pslite_status follow(struct source *source, const struct source_change *change,
                            struct error *error) {
  return import(source, change->records, error);
}

static pslite_status drop(struct source *source, const struct shard_set *shards,
                          struct error *error) {
  (void)error;
  struct model *model = model_of(source);
  world_sleep(world_random_time(5 * MILLISECOND));
  pthread_mutex_lock(&model->lock);
  for (unsigned index = 0; index < KEY_COUNT; index++)
    if (model->values[index] && shard_set_has_key(shards, key_at(index))) {
      world_trace(2, "drops key %u", index);
      free(model->values[index]);
      model->values[index] = NULL;
    }
  pthread_mutex_unlock(&model->lock);
  return PSLITE_OK;
}

struct model *model_serve(pslite_node *node) {
  static const struct source_ops ops = {.begin_export = begin_export,
                                        .export_piece = export_piece,
                                        .end_export = end_export,
                                        .import = import,
                                        .drop = drop,
                                        .follow = follow};
  struct model *model = malloc(sizeof *model);
  *model = (struct model){
      .source = {.ops = &ops,
                 .kind = SOURCE_HANDLER,
                 .layout = {2, {{"keys", "U64", 0}, {"values", "I32", job.width}}, false},
                 .part_count = (unsigned)job.lanes},
      .lock = PTHREAD_MUTEX_INITIALIZER};
  pslite_server_options options = {
      .struct_size = sizeof options, .handle = handle, .context = model};
  struct error error = {0};
  keeper_add_source(node->keeper, &model->source);
  CHECK(handler_add_sharded(node, &options, (struct service_sharding){.kind = SERVICE_REPEATED},
                            &error) == PSLITE_OK,
        "%s", error.text);
  return model;
}

void model_destroy(struct model *model) {
  for (unsigned index = 0; model && index < KEY_COUNT; index++)
    free(model->values[index]);
  free(model);
}

const int32_t *model_find(const struct model *model, unsigned index) {
  return model->values[index];
}

bool model_is_exporting(const struct model *model) {
  return memchr(model->is_unexported, true, KEY_COUNT) != NULL;
}
