#include "collective/server.h"

#include "base/sized.h"
#include "embedding/server.h"
#include "kv/server.h"
#include "node/reserved_apps.h"
#include "publishing/server.h"
#include "snapshot/server/own_load.h"
#include "snapshot/server/sources.h"
#include "transport/server/services.h"

#include <stdlib.h>

static const struct request_ops *ops_of(const pslite_request *request) {
  if (!(request->app & GROUP_APP_BIT))
    return &plain_ops;
  switch (kind_of(request->command)) {
  case KIND_ABORT:
  case KIND_ABORT_UP_TO:
    return &abort_ops;
  case KIND_ROUND_KEYS:
  case KIND_ROUND_COUNT:
  case KIND_ROUND_ABORT:
  case KIND_ROUND_COMMIT:
    return &round_ops;
  default:
    return &piece_ops; /* which refuses a kind that it does not know */
  }
}

/* Leaves `request->user` NULL if there is no memory. */
static void begin(struct summing_server *server, pslite_request *request) {
  struct chunked_request *chunked = request->user = calloc(1, sizeof *chunked);
  if (!chunked)
    return;
  chunked->request = request;
  if (ops_of(request)->begin)
    ops_of(request)->begin(server, chunked);
}

static void take_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                       size_t size) {
  if (!offset)
    begin(context, request);
  if (request->user)
    ops_of(request)->chunk(context, request->user, offset, bytes, size);
}

static void handle_chunked(void *context, pslite_request *request) {
  if (!request->values_size)
    begin(context, request);
  if (request->user) {
    ops_of(request)->arrived(context, request->user);
    return;
  }
  /* A worker whose piece is rejected aborts the call, which releases the other workers. Nothing
   * would release those that wait for an abort, or for a part of a round. */
  if (ops_of(request) == &abort_ops || ops_of(request) == &round_ops)
    resign_for_lack_of_memory(((struct summing_server *)context)->node);
  (void)pslite_reject(request, "the server is out of memory");
}

static void abandon(void *context, pslite_request *request) {
  struct chunked_request *chunked = request->user;
  if (!chunked)
    return;
  struct error error;
  error_set(&error, "the rest of worker %d's share never came", request->worker);
  if (ops_of(request)->abandoned)
    ops_of(request)->abandoned(context, chunked, &error);
  chunked_free(chunked);
}

static void recheck(struct summing_server *server) {
  pieces_recheck(server->pieces);
  rounds_recheck(server->rounds);
}

static void worker_changed(void *context, int rank, pslite_peer_state state) {
  (void)rank;
  (void)state;
  recheck(context);
}

static void map_changed(void *context, const struct shard_map *map) {
  (void)map;
  recheck(context);
}

static void destroy(void *context) {
  struct summing_server *server = context;
  pieces_destroy(server->pieces);
  rounds_destroy(server->rounds);
  for (size_t i = 0; i < MAX_SERVER_THREADS; i++)
    store_destroy(&server->stores[i]);
  free(server);
}

static pslite_status create(pslite_node *node, const pslite_aggregate_options *options,
                            struct summing_server **created, struct error *error) {
  struct summing_server *server = *created = calloc(1, sizeof *server);
  if (!server)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  server->node = node;
  int rank = server->loss.server_rank = pslite_rank(node, PSLITE_SERVER);
  server->worker_count = pslite_count(node, PSLITE_WORKER);
  server->options = *options;
  server->loops = loops_available(0);
  /* A node that is no server has no rank, and pslite_serve refuses it. */
  bool lacks_values = rank >= 0 && cluster_member(node->cluster, PSLITE_SERVER, rank).lacks_values;
  atomic_init(&server->loss.is_pending, lacks_values && !(options->flags & PSLITE_ACCEPT_LOSS));
  server->loss.cluster = node->cluster;
  atomic_init(&server->loss.map, cluster_shard_map(node->cluster));
  for (size_t i = 0; i < MAX_SERVER_THREADS; i++)
    store_init(&server->stores[i], server->loops, options->type, options->rule, &server->loss);
  server->pieces = pieces_create(server);
  server->rounds = rounds_create(server);
  pslite_status status = server->pieces && server->rounds
                             ? public_result(pslite_at_end(node, destroy, server), error)
                             : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  if (status != PSLITE_OK)
    destroy(server);
  return status;
}

static pslite_status check_options(pslite_node *node, const pslite_aggregate_options *options,
                                   struct error *error) {
  if (!node)
    return FAIL(error, PSLITE_INVALID, "the node is NULL");
  if (options->app & GROUP_APP_BIT)
    return FAIL(error, PSLITE_INVALID, "`app` is %u, but must be below 2^31", options->app);
  if (options->flags &
      ~(uint32_t)(PSLITE_FIXED_ORDER | PSLITE_APPLY_IN_PIECES | PSLITE_ACCEPT_LOSS))
    return FAIL(error, PSLITE_INVALID, "unknown flags %#x", options->flags);
  if ((unsigned)options->type >= TYPE_COUNT)
    return FAIL(error, PSLITE_INVALID, "`type` is %d, which is no pslite_type", (int)options->type);
  if ((unsigned)options->rule > PSLITE_ASSIGN)
    return FAIL(error, PSLITE_INVALID, "`rule` is %d, which is no pslite_rule", (int)options->rule);
  return PSLITE_OK;
}

/* Workers can declare tables as soon as they are hosted, so saves must wait from before then. */
static pslite_status host_tables_and_load(pslite_node *node,
                                          const pslite_aggregate_options *options,
                                          struct error *error) {
  pslite_snapshot_options load = {
      .struct_size = sizeof load, .path = options->snapshot, .app = &options->app};
  pslite_status status = sources_begin_own_load(node, error);
  if (status != PSLITE_OK)
    return status;
  status = tables_host(node, options->flags & PSLITE_ACCEPT_LOSS, load.path, error);
  if (status == PSLITE_OK)
    status = publishing_host(node, tables_allowance(node), error);
  if (status == PSLITE_OK && load.path)
    status = own_load(node, &load, true, error);
  if (load.path)
    tables_end_first_load(node, status == PSLITE_OK);
  sources_end_own_load(node);
  return status;
}

/* A node that can't serve the application gets no source, and pslite_serve refuses it. */
static pslite_status add_sources(pslite_node *node, struct summing_server *server,
                                 struct error *error) {
  if (!node->server || services_find(node->server, PSLITE_WORKER, server->options.app))
    return PSLITE_OK;
  server->keeper = node->keeper;
  pslite_status status = source_add(server, error);
  return status == PSLITE_OK ? host_tables_and_load(node, &server->options, error) : status;
}

static pslite_server_options chunked_handler(struct summing_server *server) {
  return (pslite_server_options){.struct_size = sizeof(pslite_server_options),
                                 .app = server->options.app,
                                 .handle = handle_chunked,
                                 .chunk = take_chunk,
                                 .abandon = abandon,
                                 .context = server,
                                 .type = server->loops->types[server->options.type].name};
}

static pslite_status serve_plain_requests(struct summing_server *server, struct error *error) {
  pslite_server_options options = chunked_handler(server);
  options.flags = PSLITE_SERVE_GUESTS;
  if (!(server->options.flags & PSLITE_APPLY_IN_PIECES)) {
    options.handle = plain_handle;
    options.chunk = NULL;
    options.abandon = NULL;
  }
  return handler_add_sharded(server->node, &options,
                             (struct service_sharding){.kind = SERVICE_REPEATED}, error);
}

static pslite_status serve_groups(struct summing_server *server, struct error *error) {
  pslite_server_options options = chunked_handler(server);
  options.app |= GROUP_APP_BIT;
  options.worker_changed = worker_changed;
  struct service_sharding sharding = {SERVICE_REPORTING, map_changed};
  return server->keeper ? handler_add_sharded(server->node, &options, sharding, error)
                        : handler_add(server->node, &options, error);
}

pslite_status summing_server_serve_only_groups(pslite_node *node, uint32_t app,
                                               struct error *error) {
  struct summing_server *server = NULL;
  pslite_status status = create(node, &(pslite_aggregate_options){.app = app}, &server, error);
  return status == PSLITE_OK ? serve_groups(server, error) : status;
}

pslite_status pslite_aggregate(pslite_node *node, const pslite_aggregate_options *given) {
  struct error *error = &thread_error;
  pslite_aggregate_options options;
  struct summing_server *server = NULL;
  pslite_status status =
      sized_read(&options, sizeof options, given, "pslite_aggregate_options", error);
  if (status == PSLITE_OK)
    status = check_options(node, &options, error);
  if (status == PSLITE_OK &&
      reserved_apps_check_requests(options.app, __func__, error) != PSLITE_OK)
    return PSLITE_INVALID;
  if (status == PSLITE_OK)
    status = create(node, &options, &server, error);
  if (status == PSLITE_OK)
    status = add_sources(node, server, error);
  if (status == PSLITE_OK)
    status = serve_plain_requests(server, error);
  if (status == PSLITE_OK)
    status = serve_groups(server, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "pslite_aggregate: %s", error->text);
}
