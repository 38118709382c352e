/* The public calls of a server. They check their arguments, and transport/server does the work. */
#include "kv/server.h"

#include "base/sized.h"
#include "kv/type_name.h"
#include "node/node.h"
#include "node/reserved_apps.h"
#include "snapshot/server/handler_source.h"
#include "snapshot/server/sessions.h"
#include "transport/server/answer.h"
#include "transport/server/services.h"

static pslite_status check_options(pslite_node *node, const pslite_server_options *options,
                                   struct error *error) {
  if (!node->server)
    return FAIL(error, PSLITE_INVALID,
                "pslite_serve: this node is no server. Check pslite_roles first");
  if (!options->handle)
    return FAIL(error, PSLITE_INVALID, "pslite_serve: `handle` is NULL");
  if (options->flags & ~(uint32_t)(PSLITE_CALLBACK_THREAD | PSLITE_SERVE_GUESTS))
    return FAIL(error, PSLITE_INVALID, "pslite_serve: unknown flags %#x", options->flags);
  if ((options->flags & PSLITE_CALLBACK_THREAD) && (options->place || options->chunk))
    return FAIL(error, PSLITE_INVALID,
                "pslite_serve: `place` and `chunk` can't be used with PSLITE_CALLBACK_THREAD");
  return PSLITE_OK;
}

pslite_status handler_add_sharded(pslite_node *node, const pslite_server_options *options,
                                  struct service_sharding sharding, struct error *error) {
  struct wire_type_name type;
  pslite_status status = check_options(node, options, error);
  if (status == PSLITE_OK)
    status = type_name_read(options->type, "pslite_serve", &type, error);
  if (status == PSLITE_OK)
    status = sessions_listen(node, error);
  return status == PSLITE_OK ? services_add_sharded(node->server, options, &type, sharding, error)
                             : status;
}

pslite_status handler_add(pslite_node *node, const pslite_server_options *options,
                          struct error *error) {
  return handler_add_sharded(node, options, (struct service_sharding){SERVICE_BY_RANK, NULL},
                             error);
}

pslite_status pslite_serve(pslite_node *node, const pslite_server_options *given) {
  pslite_status status = node_check(node, __func__, &thread_error);
  pslite_server_options options;
  if (status == PSLITE_OK)
    status = sized_read(&options, sizeof options, given, "pslite_server_options", &thread_error);
  if (status == PSLITE_OK)
    status = reserved_apps_check_requests(options.app, __func__, &thread_error);
  if (status == PSLITE_OK)
    status = check_options(node, &options, &thread_error);
  if (status != PSLITE_OK)
    return status;
  struct service_sharding sharding = {0};
  status = handler_source_admit(node, &options, &sharding.kind, &thread_error);
  return status == PSLITE_OK ? handler_add_sharded(node, &options, sharding, &thread_error)
                             : FAIL(&thread_error, status, "%s: %s", __func__, thread_error.text);
}

static struct served *served_of(pslite_request *request) {
  return CONTAINER_OF(request, struct served, request);
}

static pslite_status refuse_stage(enum served_stage stage, const char *call, struct error *error) {
  return FAIL(error, PSLITE_INVALID, "%s: the request %s", call,
              stage == SERVED_ANSWERED ? "has been answered already"
                                       : "is not whole yet. Answer it in `handle`, or later");
}

static pslite_status check_open(pslite_request *request, const char *call, struct error *error) {
  if (UNLIKELY(!request))
    return FAIL(error, PSLITE_INVALID, "%s: the request is NULL", call);
  served_check_alive(served_of(request));
  pslite_status status = node_check(served_of(request)->node, call, error);
  enum served_stage stage = atomic_load(&served_of(request)->stage);
  return status != PSLITE_OK || LIKELY(stage == SERVED_OPEN) ? status
                                                             : refuse_stage(stage, call, error);
}

/* If two threads answer the same request at once, this fails for one of them. */
static pslite_status mark_answered(pslite_request *request, const char *call, struct error *error) {
  enum served_stage stage = SERVED_OPEN;
  return atomic_compare_exchange_strong(&served_of(request)->stage, &stage, SERVED_ANSWERED)
             ? PSLITE_OK
             : refuse_stage(stage, call, error);
}

static pslite_status check_answer(const pslite_request *request, const pslite_answer *answer,
                                  struct error *error) {
  size_t size = answer->values_size;
  if (!(request->operation & PSLITE_PULL) && (size || answer->lengths))
    return FAIL(error, PSLITE_INVALID, "pslite_reply: a push takes no values in its answer");
  if (size && !answer->values)
    return FAIL(error, PSLITE_INVALID, "pslite_reply: `values` is NULL, but `values_size` is %zu",
                size);
  if (size > WIRE_MAX_VALUE_SIZE)
    return FAIL(error, PSLITE_INVALID,
                "pslite_reply: `values_size` is %zu, beyond the limit of 16 TiB", size);
  if (answer->lengths && !lengths_add_up(answer->lengths, request->key_count, size))
    return FAIL(error, PSLITE_INVALID,
                "pslite_reply: the %zu `lengths` don't add up to `values_size`, %zu",
                request->key_count, size);
  if (!answer->lengths && request->key_count > 1 && size % request->key_count)
    return FAIL(error, PSLITE_INVALID,
                "pslite_reply: `values_size`, %zu, is no multiple of the request's %zu keys. Give "
                "`lengths` for values that differ",
                size, request->key_count);
  return PSLITE_OK;
}

pslite_status pslite_reply(pslite_request *request, const pslite_answer *given) {
  pslite_answer answer = {0};
  pslite_status status = check_open(request, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (given)
    status = sized_read(&answer, sizeof answer, given, "pslite_answer", &thread_error);
  else if (request->operation & PSLITE_PULL)
    status =
        FAIL(&thread_error, PSLITE_INVALID, "pslite_reply: a pull needs an answer, but it is NULL");
  if (status == PSLITE_OK && given)
    status = check_answer(request, &answer, &thread_error);
  if (status == PSLITE_OK)
    status = mark_answered(request, __func__, &thread_error);
  return status == PSLITE_OK ? answer_send(served_of(request), &answer, &thread_error) : status;
}

pslite_status request_reject(pslite_request *request, pslite_status answer, const char *message,
                             const char *call, struct error *error) {
  pslite_status status = check_open(request, call, error);
  if (status == PSLITE_OK)
    status = mark_answered(request, call, error);
  if (status != PSLITE_OK)
    return status;
  answer_reject(served_of(request), answer, message ? message : "(no message)");
  return PSLITE_OK;
}

pslite_status pslite_reject(pslite_request *request, const char *message) {
  return request_reject(request, PSLITE_REJECTED, message, __func__, &thread_error);
}

pslite_status pslite_reject_as(pslite_request *request, pslite_status status, const char *message) {
  if (status != PSLITE_REJECTED && status != PSLITE_PEER_LOST && status != PSLITE_VALUES_LOST)
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_reject_as: `status` is %s, but must be REJECTED, PEER_LOST or VALUES_LOST",
                pslite_status_name(status));
  return request_reject(request, status, message, __func__, &thread_error);
}

pslite_status pslite_reply_buffer(pslite_request *request, size_t size, void **buffer) {
  pslite_status status = check_open(request, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!buffer)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_reply_buffer: `buffer` is NULL");
  return answer_get_buffer(served_of(request), size, false, buffer, &thread_error);
}

pslite_status pslite_scratch_buffer(pslite_request *request, size_t size, void **buffer) {
  if (!request || !buffer)
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_scratch_buffer: the request or `buffer` is NULL");
  *buffer = NULL;
  struct served *served = served_of(request);
  served_check_alive(served);
  pslite_status status = node_check(served->node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (atomic_load(&served->stage) == SERVED_ANSWERED)
    return refuse_stage(SERVED_ANSWERED, __func__, &thread_error);
  if (served->scratch.address)
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_scratch_buffer: the request has one already");
  status =
      memory_get_buffer(served->node->memory, max_size(size, 1), &served->scratch, &thread_error);
  *buffer = served->scratch.address;
  return status;
}

static pslite_status check_in_handler(pslite_request *request, const char *call,
                                      struct error *error) {
  pslite_status status = check_open(request, call, error);
  if (status != PSLITE_OK)
    return status;
  if (!atomic_load(&served_of(request)->in_handler))
    return FAIL(error, PSLITE_INVALID, "%s: the handler has returned, and the values are gone",
                call);
  if (request->values_size && !request->values)
    return FAIL(error, PSLITE_INVALID, "%s: the values came in chunks, and are gone", call);
  return PSLITE_OK;
}

pslite_status pslite_keep_values(pslite_request *request) {
  pslite_status status = check_in_handler(request, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  struct served *served = served_of(request);
  if (served->values_are == VALUES_BORROWED)
    status = answer_own_values(served, &thread_error);
  served->keeps_values = status == PSLITE_OK && served->values_are == VALUES_BUFFERED;
  return status;
}

pslite_status pslite_take_values(pslite_request *request, void **values) {
  pslite_status status = check_in_handler(request, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!values)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_take_values: `values` is NULL");
  *values = NULL;
  struct served *served = served_of(request);
  if (!request->values_size)
    return PSLITE_OK;
  if (served->values_are == VALUES_NONE)
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_take_values: the values have been taken already");
  status = answer_own_values(served, &thread_error);
  void *address = served->values.address;
  if (status == PSLITE_OK)
    status = memory_give_buffer(served->node->memory, &served->values, &thread_error);
  if (status == PSLITE_OK) {
    served->values_are = VALUES_NONE;
    served->keeps_values = false;
    *values = address;
  }
  return status;
}
