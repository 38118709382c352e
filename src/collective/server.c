#include "collective/server.h"

#include "base/sized.h"
#include "pslite/compose.h"

#include <stdlib.h>

/* ---- Plain pushes and pulls ---- */

/* The store's lock is held. */
static pslite_status select_plain(struct aggregator *aggregator, struct store *store,
                                  const pslite_request *request, struct selection *selection,
                                  struct error *error) {
  bool pushes = request->operation & PSLITE_PUSH;
  if (UNLIKELY(request->command == PSLITE_COMMAND_ACCEPT_LOSS) && pushes && !request->values_size) {
    atomic_store(&aggregator->loss.is_pending, false);
    selection->count = 0;
    return request->operation == PSLITE_PUSH
               ? PSLITE_OK
               : FAIL(error, PSLITE_INVALID,
                      "PSLITE_COMMAND_ACCEPT_LOSS takes a push, not a push-pull");
  }
  return store_select(store, request,
                      pushes && push_replaces(aggregator, request) ? SELECT_REPLACING : 0,
                      selection, error);
}

static void handle_whole(void *context, pslite_request *request) {
  struct store *store = &((struct aggregator *)context)->stores[shard_of(request)];
  pthread_mutex_lock(&store->lock);
  pslite_status status = select_plain(context, store, request, &store->selection, &thread_error);
  if (status == PSLITE_OK) {
    if (request->values_size)
      store_apply(store, &store->selection, push_replaces(context, request), &(struct progress){0},
                  request->values, request->values_size);
    store_answer(store, request, &store->selection);
  } else {
    request_reject(request, status, pslite_last_error());
  }
  pthread_mutex_unlock(&store->lock);
}

/* Locks the push's store. A round that has failed since the last chunk may have moved the keys. */
static struct store *resume_push(struct aggregator *aggregator, struct arrival *arrival,
                                 size_t offset) {
  struct store *store = &aggregator->stores[shard_of(arrival->request)];
  pthread_mutex_lock(&store->lock);
  if (arrival->generation == store->layout || arrival->refusal.status != PSLITE_OK)
    return store;
  arrival->generation = store->layout;
  arrival_note(arrival, select_plain(aggregator, store, arrival->request, &arrival->selection,
                                     &thread_error));
  if (arrival->refusal.status == PSLITE_OK)
    arrival->progress = store_progress_at(store, &arrival->selection, offset);
  return store;
}

static void apply_chunk(struct aggregator *aggregator, struct arrival *arrival, size_t offset,
                        const void *bytes, size_t size) {
  struct store *store = resume_push(aggregator, arrival, offset);
  if (arrival->refusal.status == PSLITE_OK)
    store_apply(store, &arrival->selection, push_replaces(aggregator, arrival->request),
                &arrival->progress, bytes, size);
  pthread_mutex_unlock(&store->lock);
}

static void answer_push(struct aggregator *aggregator, struct arrival *arrival) {
  struct store *store = resume_push(aggregator, arrival, 0);
  if (arrival->refusal.status == PSLITE_OK) {
    store_answer(store, arrival->request, &arrival->selection);
    arrival_free(arrival);
  } else {
    arrival_reject(arrival);
  }
  pthread_mutex_unlock(&store->lock);
}

/* ---- Requests that come in chunks ---- */

static const struct desk *desk_of(const pslite_request *request) {
  static const struct desk pushes_desk = {NULL, apply_chunk, answer_push, NULL};
  if (!(request->app & GROUP_APP_BIT))
    return &pushes_desk;
  enum kind kind = kind_of(request->command);
  return kind == KIND_ABORT ? &abort_desk : kind < KIND_ABORT ? &pieces_desk : &rounds_desk;
}

static void begin(struct aggregator *aggregator, pslite_request *request) {
  struct arrival *arrival = request->user = calloc(1, sizeof *arrival);
  if (!arrival)
    return;
  arrival->request = request;
  if (desk_of(request)->begin)
    desk_of(request)->begin(aggregator, arrival);
}

static void take_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                       size_t size) {
  if (!offset)
    begin(context, request);
  if (request->user)
    desk_of(request)->chunk(context, request->user, offset, bytes, size);
}

static void handle_chunked(void *context, pslite_request *request) {
  if (!request->values_size)
    begin(context, request);
  if (request->user) {
    desk_of(request)->arrived(context, request->user);
    return;
  }
  /* A refused piece fails its call. Others may be waiting for an abort, or a part of a round. */
  if (request->app & GROUP_APP_BIT && kind_of(request->command) >= KIND_ABORT)
    pslite_resign(((struct aggregator *)context)->roster.node,
                  "there was no memory for a request that other workers wait for");
  (void)pslite_reject(request, "the server is out of memory");
}

static void abandon(void *context, pslite_request *request) {
  struct arrival *arrival = request->user;
  if (!arrival)
    return;
  error_set(&thread_error, "the rest of worker %d's share never came", request->worker);
  if (desk_of(request)->abandoned)
    desk_of(request)->abandoned(context, arrival);
  else
    arrival_free(arrival);
}

static void hear_of_worker(void *context, int rank, pslite_peer_state state) {
  struct aggregator *aggregator = context;
  (void)rank;
  (void)state;
  roster_hear(&aggregator->roster);
  pieces_review(aggregator->pieces);
  rounds_review(aggregator->rounds);
}

/* ---- Its life ---- */

static void destroy(void *context) {
  struct aggregator *aggregator = context;
  pieces_destroy(aggregator->pieces);
  rounds_destroy(aggregator->rounds);
  for (size_t i = 0; i < SHARD_COUNT; i++)
    store_destroy(&aggregator->stores[i]);
  roster_destroy(&aggregator->roster);
  free(aggregator);
}

static void loss_init(struct loss *loss, pslite_node *node, bool is_accepted) {
  pslite_peer_info self = {.struct_size = sizeof self};
  loss->rank = pslite_rank(node, PSLITE_SERVER);
  (void)pslite_get_peer(node, PSLITE_SERVER, loss->rank, &self);
  atomic_init(&loss->is_pending, self.incarnation > 0 && !is_accepted);
}

static pslite_status create(pslite_node *node, const pslite_aggregate_options *options,
                            struct aggregator **created, struct error *error) {
  struct aggregator *aggregator = *created = calloc(1, sizeof *aggregator);
  if (!aggregator)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  aggregator->options = *options;
  aggregator->loops = loops_available(0);
  roster_init(&aggregator->roster, node);
  loss_init(&aggregator->loss, node, options->flags & PSLITE_ACCEPT_LOSS);
  for (size_t i = 0; i < SHARD_COUNT; i++)
    store_init(&aggregator->stores[i], aggregator->loops, options->type, options->rule,
               &aggregator->loss);
  aggregator->pieces = pieces_create(aggregator);
  aggregator->rounds = rounds_create(aggregator);
  pslite_status status = aggregator->pieces && aggregator->rounds
                             ? pslite_at_end(node, destroy, aggregator)
                             : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  if (status != PSLITE_OK)
    destroy(aggregator);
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

static pslite_status serve(pslite_node *node, struct aggregator *aggregator) {
  const char *type = aggregator->loops->types[aggregator->options.type].name;
  pslite_server_options chunked = {.struct_size = sizeof chunked,
                                   .app = aggregator->options.app,
                                   .handle = handle_chunked,
                                   .chunk = take_chunk,
                                   .abandon = abandon,
                                   .context = aggregator,
                                   .type = type};
  pslite_server_options whole = {.struct_size = sizeof whole,
                                 .app = aggregator->options.app,
                                 .handle = handle_whole,
                                 .context = aggregator,
                                 .type = type};
  pslite_status status =
      pslite_serve(node, aggregator->options.flags & PSLITE_APPLY_IN_PIECES ? &chunked : &whole);
  chunked.app |= GROUP_APP_BIT;
  chunked.worker_changed = hear_of_worker;
  return status == PSLITE_OK ? pslite_serve(node, &chunked) : status;
}

pslite_status pslite_aggregate(pslite_node *node, const pslite_aggregate_options *given) {
  pslite_aggregate_options options;
  struct aggregator *aggregator = NULL;
  pslite_status status =
      sized_read(&options, sizeof options, given, "pslite_aggregate_options", &thread_error);
  if (status == PSLITE_OK)
    status = check_options(node, &options, &thread_error);
  if (status == PSLITE_OK)
    status = create(node, &options, &aggregator, &thread_error);
  if (status == PSLITE_OK)
    status = serve(node, aggregator);
  return status == PSLITE_OK
             ? status
             : FAIL(&thread_error, status, "pslite_aggregate: %s", pslite_last_error());
}
