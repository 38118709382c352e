/* The shard operations of the summing server. Each of its threads has a store, which is one part of
 * an export. The state that belongs to no key is the number of completed rounds. */
#include "collective/server.h"
#include "table/store_drop.h"
#include "table/store_import.h"
#include "transport/link/shared.h"

#include <inttypes.h>
#include <time.h>

/* A mutex is not fair, so a drop sleeps this long between two steps to let requests have it. */
#define DROP_PAUSE (50 * MICROSECOND)

static struct summing_server *server_of_source(struct source *source) {
  return CONTAINER_OF(source, struct summing_server, source);
}

/* No round ends, and no request is served, until unlock_all. Returns the end of the stores. */
static struct store *lock_all(struct summing_server *server) {
  rounds_lock(server->rounds);
  for (size_t i = 0; i < server->source.part_count; i++)
    pthread_mutex_lock(&server->stores[i].lock);
  return server->stores + server->source.part_count;
}

static void unlock_all(struct summing_server *server) {
  for (size_t i = 0; i < server->source.part_count; i++)
    pthread_mutex_unlock(&server->stores[i].lock);
  rounds_unlock(server->rounds);
}

void source_describe_count(struct round_count count, struct fields *state) {
  fields_add(state, "step", "%" PRIu64, count.total);
  if (count.latest)
    fields_add(state, "round", "%" PRIu64, count.latest);
}

static pslite_status begin_export(struct source *source, const struct shard_set *shards,
                                  struct sink *const *sinks, struct fields *state,
                                  struct error *error) {
  struct summing_server *server = server_of_source(source);
  if (atomic_load(&server->loss.is_pending))
    return FAIL(error, PSLITE_VALUES_LOST,
                "its values were lost, so a snapshot or a copy would lack some.\n  Load a snapshot "
                "first, or "
                "accept the loss with node.worker(%" PRIu32 ").accept_loss(), or in C with "
                "pslite_accept_loss(node, %" PRIu32 ", -1). A program that uses only tables must "
                "do that too, because the server can't tell that it held no values",
                source->app, source->app);
  struct store *end = lock_all(server);
  pslite_status status = PSLITE_OK;
  for (struct store *store = server->stores; store < end; store++)
    status = store->partial_pushes ? PSLITE_PENDING : status;
  for (struct store *store = server->stores; store < end; store++) {
    store->awaits_export = status == PSLITE_PENDING;
    if (status == PSLITE_OK)
      status = store_begin_export(store, shards, sinks[store - server->stores], error);
  }
  struct round_count count = *rounds_completed(server->rounds);
  source_describe_count((struct round_count){count.total, shards->has ? count.latest : 0}, state);
  unlock_all(server);
  server->exported_stores = 0;
  return status;
}

static pslite_status export_piece(struct source *source, struct error *error) {
  (void)error;
  struct summing_server *server = server_of_source(source);
  struct store *store = &server->stores[server->exported_stores];
  pthread_mutex_lock(&store->lock);
  server->exported_stores += !store_export_piece(store);
  pthread_mutex_unlock(&store->lock);
  return server->exported_stores < source->part_count ? PSLITE_PENDING : PSLITE_OK;
}

static void end_export(struct source *source) {
  struct summing_server *server = server_of_source(source);
  for (struct store *end = lock_all(server), *store = server->stores; store < end; store++) {
    store->awaits_export = false;
    store_end_export(store);
  }
  unlock_all(server);
}

static pslite_status import(struct source *source, const struct records *records,
                            struct error *error) {
  pslite_status status = PSLITE_OK;
  for (unsigned i = 0; i < source->part_count && status == PSLITE_OK; i++) {
    struct store *store = &server_of_source(source)->stores[i];
    pthread_mutex_lock(&store->lock);
    status = store_import(store, records, i, source->part_count, error);
    pthread_mutex_unlock(&store->lock);
  }
  return status;
}

/* A count that is of no later round is ignored, because it may be from before a load. */
static void follow_count(struct summing_server *server, const struct fields *state) {
  struct round_count told = {fields_get_number(state, "step"), fields_get_number(state, "round")};
  rounds_lock(server->rounds);
  struct round_count *own = rounds_completed(server->rounds);
  if (told.latest > own->latest)
    *own = (struct round_count){max_size(told.total, own->total + !!own->latest), told.latest};
  else if (!own->latest)
    own->total = max_size(own->total, told.total);
  rounds_unlock(server->rounds);
}

static pslite_status follow(struct source *source, const struct source_change *change,
                            struct error *error) {
  struct summing_server *server = server_of_source(source);
  if (change->state)
    follow_count(server, change->state);
  if (!change->records)
    return PSLITE_OK;
  struct store *store = &server->stores[change->lane];
  pthread_mutex_lock(&store->lock);
  pslite_status status = store_import(store, change->records, 0, 1, error);
  pthread_mutex_unlock(&store->lock);
  return status;
}

/* An open round fails, unless the server had no values. */
static void drop_for_load(struct summing_server *server, const struct shard_set *shards) {
  struct store *end = server->stores + server->source.part_count;
  bool has_keys = false;
  rounds_lock(server->rounds);
  for (struct store *store = server->stores; store < end; store++) {
    pthread_mutex_lock(&store->lock);
    has_keys |= store_has_keys_in(store, shards);
    pthread_mutex_unlock(&store->lock);
  }
  if (has_keys)
    rounds_fail(server->rounds, "a snapshot replaced the server's values during the round. Let the "
                                "workers wait at a barrier until the load has completed");
  for (struct store *store = server->stores; has_keys && store < end; store++) {
    pthread_mutex_lock(&store->lock);
    store_drop_at_once(store, shards);
    pthread_mutex_unlock(&store->lock);
  }
  rounds_unlock(server->rounds);
}

static void drop_in_steps(struct store *store, const struct shard_set *shards) {
  pthread_mutex_lock(&store->lock);
  store_begin_drop(store, shards);
  while (store_drop_step(store)) {
    pthread_mutex_unlock(&store->lock);
    nanosleep(&(struct timespec){.tv_nsec = DROP_PAUSE}, NULL);
    pthread_mutex_lock(&store->lock);
  }
  pthread_mutex_unlock(&store->lock);
}

static pslite_status drop(struct source *source, const struct shard_set *shards,
                          struct error *error) {
  (void)error;
  struct summing_server *server = server_of_source(source);
  if (server->stores->is_loading)
    drop_for_load(server, shards);
  else
    for (size_t i = 0; i < source->part_count; i++)
      drop_in_steps(&server->stores[i], shards);
  return PSLITE_OK;
}

static bool begin_load(struct source *source, bool only_if_empty) {
  struct summing_server *server = server_of_source(source);
  struct store *end = lock_all(server);
  bool begins = true;
  for (struct store *store = server->stores; only_if_empty && store < end; store++)
    begins &= store->table.count == 0;
  for (struct store *store = server->stores; store < end; store++)
    store->is_loading = begins;
  unlock_all(server);
  return begins;
}

static void end_load(struct source *source, enum load_outcome outcome, const struct fields *state) {
  struct summing_server *server = server_of_source(source);
  struct store *end = lock_all(server);
  if (outcome != LOAD_UNDONE) {
    atomic_store(&server->loss.map, cluster_shard_map(server->node->cluster));
    atomic_store(&server->loss.is_from_load, outcome == LOAD_PARTIAL);
    atomic_store(&server->loss.is_pending, outcome == LOAD_PARTIAL);
  }
  if (state)
    rounds_completed(server->rounds)->total = fields_get_number(state, "step");
  for (struct store *store = server->stores; store < end; store++) {
    store->is_loading = false;
    pthread_cond_broadcast(&store->loaded);
  }
  unlock_all(server);
}

pslite_status source_add(struct summing_server *server, struct error *error) {
  static const char *const rules[] = {
      [PSLITE_ADD] = "add", [PSLITE_AVERAGE] = "average", [PSLITE_ASSIGN] = "assign"};
  static const struct source_ops ops = {.begin_export = begin_export,
                                        .export_piece = export_piece,
                                        .end_export = end_export,
                                        .import = import,
                                        .drop = drop,
                                        .follow = follow,
                                        .begin_load = begin_load,
                                        .end_load = end_load};
  struct source *source = &server->source;
  source->ops = &ops;
  source->kind = SOURCE_SUMMING;
  source->app = server->options.app;
  source->layout = store_record_layout(server->stores);
  source->part_count = server->node->server->lane_count;
  source->splits_values = true;
  fields_add(&source->declaration, "type", "%s", server->stores->type->name);
  fields_add(&source->declaration, "rule", "%s", rules[server->options.rule]);
  return sources_add(server->node, source, error);
}
