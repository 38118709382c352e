#include "publishing/server.h"

#include "kv/server.h"
#include "snapshot/server/sources.h"
#include "transport/server/services.h"

#include <stdlib.h>

struct publishing_host {
  struct source source;
  struct homes *homes;
  struct stripes *stripes;
  struct record_target export;
};

/* ---- Requests ---- */

static bool is_piece(const pslite_request *request) {
  return request->command >= 0 && request->key_count == 1;
}

static void *place(void *context, pslite_request *request) {
  struct publishing_host *host = context;
  return is_piece(request) ? stripes_place_piece(host->stripes, request) : NULL;
}

static void abandon(void *context, pslite_request *request) {
  (void)context;
  stripes_abandon_piece(request);
}

static pslite_status serve(struct publishing_host *host, pslite_request *request,
                           struct error *error) {
  if (is_piece(request))
    return stripes_serve_piece(host->stripes, request, error);
  if (request->operation != (PSLITE_PUSH | PSLITE_PULL) || request->command > HOME_OPEN ||
      request->command < STRIPE_CLOSE)
    return refuse_publishing_request(error);
  return request->command >= HOME_CLOSE ? homes_serve(host->homes, request, error)
                                        : stripes_serve_orders(host->stripes, request, error);
}

static void handle(void *context, pslite_request *request) {
  struct error error, ignored;
  pslite_status status = serve(context, request, &error);
  if (status != PSLITE_OK)
    (void)request_reject(request, status, error.text, __func__, &ignored);
}

static void worker_changed(void *context, int rank, pslite_peer_state state) {
  struct publishing_host *host = context;
  (void)state;
  homes_recheck(host->homes, rank);
  stripes_recheck(host->stripes, rank);
}

static void map_changed(void *context, const struct shard_map *map) {
  struct publishing_host *host = context;
  homes_end_moved_calls(host->homes, map);
  stripes_end_moved_calls(host->stripes, map);
}

/* ---- The shard operations ---- */

static struct publishing_host *host_of(struct source *source) {
  return CONTAINER_OF(source, struct publishing_host, source);
}

static pslite_status begin_export(struct source *source, const struct shard_set *shards,
                                  struct sink *const *sinks, struct fields *state,
                                  struct error *error) {
  struct publishing_host *host = host_of(source);
  (void)error;
  for (unsigned i = 0; i < source->part_count; i++)
    sinks[i]->count = UNKNOWN_COUNT;
  host->export = (struct record_target){.source = source, .sinks = sinks};
  homes_export(host->homes, shards, &host->export, state);
  stripes_begin_export(host->stripes, shards, &host->export);
  return PSLITE_OK;
}

static pslite_status export_piece(struct source *source, struct error *error) {
  struct publishing_host *host = host_of(source);
  (void)error;
  return stripes_export_piece(host->stripes, &host->export) ? PSLITE_PENDING : PSLITE_OK;
}

static void end_export(struct source *source) {
  stripes_end_export(host_of(source)->stripes);
}

static pslite_status import(struct source *source, const struct records *records,
                            struct error *error) {
  struct publishing_host *host = host_of(source);
  pslite_status status = PSLITE_OK;
  for (size_t i = 0, offset = 0; i < records->count && status == PSLITE_OK; i++) {
    struct published_record record = published_record_at(records, i, &offset);
    status = record.head.kind == RECORD_HOME ? homes_follow(host->homes, &record, error)
                                             : stripes_follow(host->stripes, &record, error);
  }
  return status;
}

static pslite_status follow(struct source *source, const struct source_change *change,
                            struct error *error) {
  if (change->state)
    homes_follow_state(host_of(source)->homes, change->state);
  return change->records ? import(source, change->records, error) : PSLITE_OK;
}

static pslite_status drop(struct source *source, const struct shard_set *shards,
                          struct error *error) {
  (void)error;
  homes_drop(host_of(source)->homes, shards);
  stripes_drop(host_of(source)->stripes, shards);
  return PSLITE_OK;
}

/* ---- Setting up ---- */

static void destroy_host(void *context) {
  struct publishing_host *host = context;
  homes_destroy(host->homes);
  stripes_destroy(host->stripes);
  free(host);
}

static pslite_status add_host(pslite_node *node, struct allowance *allowance, struct error *error) {
  static const struct source_ops ops = {.begin_export = begin_export,
                                        .export_piece = export_piece,
                                        .end_export = end_export,
                                        .import = import,
                                        .drop = drop,
                                        .follow = follow};
  struct publishing_host *host = calloc(1, sizeof *host);
  if (!host)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  host->source.ops = &ops;
  host->source.kind = SOURCE_PUBLISHED;
  host->source.app = PUBLISHING_APP;
  host->source.layout = published_record_layout();
  host->source.part_count = node->server->lane_count;
  host->homes = homes_create(node, &host->source);
  host->stripes = stripes_create(node, &host->source, allowance);
  if (!host->homes || !host->stripes || pslite_at_end(node, destroy_host, host) != PSLITE_OK) {
    destroy_host(host);
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  return sources_add(node, &host->source, error);
}

/* If two threads call at once, one's host stays unused until the node ends. */
pslite_status publishing_host(pslite_node *node, struct allowance *allowance, struct error *error) {
  pslite_status status =
      sources_find(node, "", PUBLISHING_APP) ? PSLITE_OK : add_host(node, allowance, error);
  struct source *source = sources_find(node, "", PUBLISHING_APP);
  if (!source || services_find(node->server, PSLITE_WORKER, PUBLISHING_APP))
    return source ? PSLITE_OK : status;
  pslite_server_options options = {.struct_size = sizeof options,
                                   .app = PUBLISHING_APP,
                                   .flags = PSLITE_SERVE_GUESTS,
                                   .handle = handle,
                                   .place = place,
                                   .abandon = abandon,
                                   .worker_changed = worker_changed,
                                   .context = host_of(source)};
  status = handler_add_sharded(node, &options,
                               (struct service_sharding){SERVICE_REPORTING, map_changed}, error);
  return services_find(node->server, PSLITE_WORKER, PUBLISHING_APP) ? PSLITE_OK : status;
}
