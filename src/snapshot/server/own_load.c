#include "snapshot/server/own_load.h"

#include "shards/keeper.h"
#include "snapshot/server/load.h"
#include "snapshot/server/sources.h"
#include "transport/server/services.h"

struct own_load {
  struct work work;
  struct progress_report report;
  int64_t ask_at; /* when to ask the program whether it has been interrupted */
};

static pslite_status check(struct work *work, struct error *error) {
  struct own_load *own = CONTAINER_OF(work, struct own_load, work);
  progress_tell(&own->report);
  if (work->must_go_on || clock_now() < own->ask_at)
    return PSLITE_OK;
  own->ask_at = interrupt_deadline(NEVER);
  return interrupted() ? FAIL(error, PSLITE_CANCELLED, "it was interrupted") : PSLITE_OK;
}

/* Whether the load is one with which a program prepares the server, before that serves. */
static bool precedes_serving(const struct work *work) {
  for (struct source *source = sources_first(work->node); source; source = source->next)
    if (source->kind != SOURCE_TABLE && subject_has(&work->subject, source->name, source->app) &&
        !services_find(work->node->server, PSLITE_WORKER, source->app))
      return true;
  return work->subject.has_all_tables;
}

/* A server that has joined a running job gets its shards from the others, whose values are newer
 * than any snapshot. Some of those shards may have arrived already. */
static bool has_nothing_to_load(const struct work *work) {
  int rank = pslite_rank(work->node, PSLITE_SERVER);
  struct member self = cluster_member(work->node->cluster, PSLITE_SERVER, rank);
  return !is_owner(work->map, rank) ||
         (self.is_added && !self.lacks_values && precedes_serving(work));
}

/* A server that has joined loads nothing, so the shards that it got from this one stay empty. */
static pslite_status check_for_early_join(const struct work *work, struct error *error) {
  struct cluster *cluster = work->node->cluster;
  int own_rank = pslite_rank(work->node, PSLITE_SERVER);
  if (!work->map->ranks[own_rank].oldest_epoch ||
      cluster_member(cluster, PSLITE_SERVER, own_rank).lacks_values)
    return PSLITE_OK;
  for (int rank = 0; rank < (int)work->map->server_count; rank++)
    if (is_owner(work->map, rank) && cluster_member(cluster, PSLITE_SERVER, rank).is_added)
      return FAIL(error, PSLITE_INVALID,
                  "server %d has joined the job and taken shards before this load, so it would "
                  "lack their values.\n  Add servers only when the others serve, or let a worker "
                  "load the snapshot",
                  rank);
  return PSLITE_OK;
}

static pslite_status load_by_latest_map(struct work *work, const pslite_snapshot_options *options,
                                        struct error *error) {
  struct load load = {0};
  struct load_placement placement = {NULL, options->placement, options->placement_context};
  work->epoch = cluster_shard_map(work->node->cluster)->epoch;
  pslite_status status = work_await_map(work, error);
  if (status != PSLITE_OK || has_nothing_to_load(work))
    return status;
  if (precedes_serving(work)) {
    /* The replicas are empty, and must not take over if the load fails or the server dies. */
    if (!keeper_note_first_load(work->node->keeper, work->map))
      return STATUS_MOVED;
    status = check_for_early_join(work, error);
  }
  if (status == PSLITE_OK)
    status = load_open(&load, work, error);
  if (status == PSLITE_OK)
    status = load_verify(&load, work, &placement, error);
  if (status == PSLITE_OK)
    status = load_prepare(&load, work, error);
  if (status == PSLITE_OK)
    status = load_replace(&load, work, error);
  load_end(&load, work);
  return status;
}

static pslite_status run(struct work *work, const pslite_snapshot_options *options,
                         struct error *error) {
  pslite_status status = sources_begin_own_load(work->node, error);
  if (status != PSLITE_OK)
    return status;
  while ((status = load_by_latest_map(work, options, error)) == STATUS_MOVED)
    continue;
  sources_end_own_load(work->node);
  /* A worker's save or load may have reserved the followers, and be waiting for this server to
   * serve. */
  if (status == PSLITE_OK)
    return keeper_await_replicas(work->node->keeper, !precedes_serving(work), error);
  struct error ignored;
  (void)keeper_await_replicas(work->node->keeper, false, &ignored);
  return status;
}

pslite_status own_load(pslite_node *node, const pslite_snapshot_options *given, bool adds_tables,
                       struct error *error) {
  struct own_load own = {.work = {.node = node, .check = check}};
  pslite_snapshot_options options;
  pslite_status status = node_check_wait(node, true, PSLITE_FOREVER, "a load", error);
  if (status == PSLITE_OK)
    status = work_read_options(&own.work, given, &options, error);
  if (status != PSLITE_OK)
    return status;
  if (!node->server)
    return FAIL(error, PSLITE_INVALID, "only a server has shards of its own to load");
  if (options.callback)
    return FAIL(error, PSLITE_INVALID, "pslite_load_own_shards blocks, and takes no `callback`");
  own.work.subject.has_all_tables = adds_tables;
  own.report = progress_begin(&own.work, false, &options);
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  status = run(&own.work, &options, error);
  interrupt_end(&interrupt);
  return progress_end(&own.report, status, error);
}

pslite_status pslite_load_own_shards(pslite_node *node, const pslite_snapshot_options *options) {
  pslite_status status = node_check(node, __func__, &thread_error);
  return status == PSLITE_OK ? own_load(node, options, false, &thread_error) : status;
}
