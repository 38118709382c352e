/* Runs each source's export for a copy, and sends its records to the follower. */
#include "shards/state.h"

struct export_sink {
  struct sink sink;
  struct export *own;
  unsigned lane;
};

enum export_state { EXPORT_NOT_BEGUN, EXPORT_OPEN, EXPORT_ENDED };

struct export {
  struct keeper *keeper;
  struct source *source;
  enum export_state state;
  struct shard_set shards;
  struct export_sink sinks[MAX_THREADS];
  struct sink *sink_list[MAX_THREADS];
};

static void send_change(struct keeper *keeper, const struct source *source,
                        const struct source_change *change, bool declares) {
  struct change_parts parts = {.source = source,
                               .change = change,
                               .shard_count = keeper->shard_count,
                               .declares = declares || source->kind == SOURCE_TABLE};
  pthread_mutex_lock(&keeper->lock);
  if (keeper->copy_failure.status == PSLITE_OK)
    stream_send_change(keeper, keeper->copy.stream, &parts, true);
  pthread_mutex_unlock(&keeper->lock);
}

static void put(struct sink *base, const struct records *records) {
  struct export_sink *sink = CONTAINER_OF(base, struct export_sink, sink);
  send_change(sink->own->keeper, sink->own->source,
              &(struct source_change){.lane = sink->lane, .records = records}, false);
}

pslite_status exports_list(struct keeper *keeper, struct error *error) {
  struct copy *copy = &keeper->copy;
  struct source *first = atomic_load(&keeper->sources);
  size_t count = 0;
  for (struct source *source = first; source; source = source->next_kept)
    count++;
  struct export *own = copy->exports = calloc(count + 1, sizeof *copy->exports);
  if (!own)
    return FAIL(error, PSLITE_NO_MEMORY, "the owner is out of memory");
  copy->export_count = count;
  for (struct source *source = first; source; source = source->next_kept, own++) {
    own->keeper = keeper;
    own->source = source;
    own->shards = (struct shard_set){keeper->shard_count, copy->group};
    for (unsigned part = 0; part < source->part_count; part++) {
      own->sinks[part] =
          (struct export_sink){{.put = put, .is_follower = true}, own, part % keeper->lane_count};
      own->sink_list[part] = &own->sinks[part].sink;
    }
  }
  return PSLITE_OK;
}

static pslite_status begin_export(struct export *own, struct error *error) {
  struct source *source = own->source;
  struct fields state = {0};
  pslite_status status =
      source->ops->begin_export(source, &own->shards, own->sink_list, &state, error);
  if (status != PSLITE_OK) {
    source->ops->end_export(source);
    return status;
  }
  own->state = EXPORT_OPEN;
  const struct sink *first = own->sink_list[0];
  send_change(own->keeper, source,
              &(struct source_change){
                  .state = &state, .extra = first->extra, .extra_size = first->extra_size},
              false);
  return PSLITE_OK;
}

static void end_export(struct export *own) {
  if (own->state == EXPORT_OPEN)
    own->source->ops->end_export(own->source);
  own->state = EXPORT_ENDED;
}

void exports_end(struct copy *copy) {
  for (size_t i = 0; i < copy->export_count; i++)
    end_export(&copy->exports[i]);
  free(copy->exports);
  copy->exports = NULL;
  copy->export_count = 0;
}

pslite_status exports_advance(struct copy *copy, bool is_paused, struct error *error) {
  for (struct export *own = copy->exports; own < copy->exports + copy->export_count; own++) {
    pslite_status status = PSLITE_OK;
    if (own->state == EXPORT_NOT_BEGUN)
      status = begin_export(own, error);
    else if (own->state == EXPORT_ENDED || own->source->has_loose_export != is_paused)
      continue;
    else if ((status = own->source->ops->export_piece(own->source, error)) == PSLITE_OK)
      end_export(own);
    return status == PSLITE_OK ? PSLITE_PENDING : status;
  }
  return PSLITE_OK;
}

void exports_send_declarations(struct keeper *keeper) {
  for (struct source *source = atomic_load(&keeper->sources); source; source = source->next_kept)
    if (source->kind != SOURCE_TABLE)
      send_change(keeper, source, &(struct source_change){.state = &(struct fields){0}}, true);
}
