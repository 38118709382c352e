/* Serves the plain pushes and pulls of an application from the store of the receiving thread. */
#include "collective/server.h"
#include "table/store_answer.h"
#include "transport/server/served.h"

#include <string.h>

/* Whether a push replaces the values of its keys, so that their old values do not matter. */
static bool replaces(const struct summing_server *server, const pslite_request *request) {
  return server->options.rule == PSLITE_ASSIGN || request->command == PSLITE_COMMAND_RESTORE;
}

/* Whether the request is a push that the owner of its keys has passed on. This server's own loss
 * has nothing to do with those keys. */
static bool is_from_owner(const pslite_request *request) {
  return CONTAINER_OF(request, struct served, request)->link->peer->role == PSLITE_SERVER;
}

/* The caller holds the store's lock. */
static pslite_status select_keys(struct summing_server *server, struct store *store,
                                 const pslite_request *request, struct selection *selection,
                                 struct error *error) {
  bool pushes = request->operation & PSLITE_PUSH;
  if (UNLIKELY(request->command == PSLITE_COMMAND_ACCEPT_LOSS) && pushes && !request->values_size) {
    if (atomic_exchange(&server->loss.is_pending, false) && server->keeper)
      keeper_note_recovery(server->keeper);
    selection->count = 0;
    return request->operation == PSLITE_PUSH
               ? PSLITE_OK
               : FAIL(error, PSLITE_INVALID,
                      "PSLITE_COMMAND_ACCEPT_LOSS takes a push, not a push-pull");
  }
  unsigned flags = pushes && replaces(server, request) ? SELECT_REPLACING : 0;
  if (UNLIKELY(atomic_load(&server->loss.is_pending)) && is_from_owner(request))
    flags = SELECT_REPLACING;
  pslite_status status = store_select(store, request, flags, selection, error);
  if (status == PSLITE_OK)
    store_make_way(store, selection);
  return status;
}

void plain_handle(void *context, pslite_request *request) {
  struct summing_server *server = context;
  struct store *store = &server->stores[thread_of(request)];
  struct error error;
  store_lock_for_request(store);
  pslite_status status = select_keys(server, store, request, &store->selection, &error);
  if (status == PSLITE_OK) {
    if (request->values_size)
      store_apply(store, &store->selection, replaces(server, request), &(struct progress){0},
                  request->values, request->values_size);
    store_answer(store, request, &store->selection, true);
  } else {
    reject_request(request, status, error.text);
  }
  pthread_mutex_unlock(&store->lock);
}

static struct store *lock_store(struct summing_server *server, struct chunked_request *chunked) {
  struct store *store = &server->stores[thread_of(chunked->request)];
  store_lock_for_request(store);
  return store;
}

/* Finds the request's keys, and returns false if the request is refused. They are found again if a
 * drop or a failed round may have moved them since the previous chunk. */
static bool select_once(struct summing_server *server, struct store *store,
                        struct chunked_request *chunked, size_t offset) {
  if (chunked->layout == store->layout || chunked->refusal.status != PSLITE_OK)
    return chunked->refusal.status == PSLITE_OK;
  chunked->layout = store->layout;
  struct error error;
  pslite_status status = select_keys(server, store, chunked->request, &chunked->selection, &error);
  if (status == PSLITE_OK)
    chunked->progress = store_progress_at(store, &chunked->selection, offset);
  else
    failure_record(&chunked->refusal, status, error.text);
  return status == PSLITE_OK;
}

/* While an export waits to begin, a push of several chunks is kept until it is whole. */
static void apply_chunk(struct summing_server *server, struct chunked_request *chunked,
                        size_t offset, const void *bytes, size_t size) {
  pslite_request *request = chunked->request;
  struct store *store = lock_store(server, chunked);
  if (!offset && size < request->values_size) {
    if (UNLIKELY(store->awaits_export))
      (void)pslite_scratch_buffer(request, request->values_size, &chunked->saved_values);
    chunked->is_partial = !chunked->saved_values;
    store->partial_pushes += chunked->is_partial;
  }
  if (chunked->saved_values)
    memcpy((char *)chunked->saved_values + offset, bytes, size);
  else if (select_once(server, store, chunked, offset))
    store_apply(store, &chunked->selection, replaces(server, request), &chunked->progress, bytes,
                size);
  pthread_mutex_unlock(&store->lock);
}

static void answer(struct summing_server *server, struct chunked_request *chunked) {
  pslite_request *request = chunked->request;
  struct store *store = lock_store(server, chunked);
  store->partial_pushes -= chunked->is_partial;
  if (select_once(server, store, chunked, 0)) {
    if (chunked->saved_values)
      store_apply(store, &chunked->selection, replaces(server, request), &chunked->progress,
                  chunked->saved_values, request->values_size);
    store_answer(store, request, &chunked->selection, true);
    chunked_free(chunked);
  } else {
    chunked_reject(chunked);
  }
  pthread_mutex_unlock(&store->lock);
}

static void abandoned(struct summing_server *server, struct chunked_request *chunked,
                      struct error *error) {
  (void)error;
  struct store *store = lock_store(server, chunked);
  store->partial_pushes -= chunked->is_partial;
  pthread_mutex_unlock(&store->lock);
}

const struct request_ops plain_ops = {
    .chunk = apply_chunk, .arrived = answer, .abandoned = abandoned};
