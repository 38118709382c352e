/* The public calls. They check their arguments, and submit an operation. */
#include "publishing/worker.h"

#include "base/sized.h"
#include "kv/worker.h"
#include "pslite/memory.h"
#include "transport/server/services.h"

#include <stdlib.h>

/* ---- The client ---- */

static struct publishing_client *client_of(struct node_part *part) {
  return CONTAINER_OF(part, struct publishing_client, part);
}

static bool is_idle(void *context) {
  return atomic_load(&((struct publishing_client *)context)->in_flight) == 0;
}

static bool client_is_idle(struct node_part *part) {
  return is_idle(client_of(part));
}

static pslite_status finish_client(struct node_part *part, struct error *error) {
  (void)error;
  struct publishing_client *client = client_of(part);
  atomic_store(&client->is_finishing, true);
  fetch_refuse_waits(client);
  node_wait(client->node, false, is_idle, client, NEVER);
  return PSLITE_OK;
}

static void stop_client(struct node_part *part) {
  struct publishing_client *client = client_of(part);
  pthread_mutex_lock(&client->lock);
  struct executor *stream_waiter = client->stream_waiter;
  pthread_mutex_unlock(&client->lock);
  executor_stop(stream_waiter);
}

static void destroy_client(struct node_part *part) {
  struct publishing_client *client = client_of(part);
  executor_destroy(client->stream_waiter);
  LIST_EACH (entry, &client->operations)
    publishing_free(CONTAINER_OF(entry, struct publishing_operation, entry));
  size_t position = 0;
  for (struct published_name **name; (name = hash_table_next(&client->names, &position, NULL));)
    free(*name);
  hash_table_clear(&client->names);
  pthread_mutex_destroy(&client->lock);
  free(client);
}

static pslite_status create_client(pslite_node *node, struct error *error) {
  pslite_worker *worker = NULL;
  pslite_worker_options options = {.struct_size = sizeof options, .app = PUBLISHING_APP};
  struct routing routing = {.kind = ROUTING_BY_KEY, .is_idempotent = true};
  pslite_status status = worker_open_routed(node, &options, routing, &worker, error);
  if (status != PSLITE_OK)
    return status;
  struct publishing_client *client = calloc(1, sizeof *client);
  if (!client)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  client->part = (struct node_part){.finish = finish_client,
                                    .is_idle = client_is_idle,
                                    .stop = stop_client,
                                    .destroy = destroy_client};
  client->node = node;
  client->worker = worker;
  client->stripe_count = layout_stripe_count(cluster_shard_map(node->cluster));
  client->names = HASH_TABLE_OF(struct published_name *);
  pthread_mutex_init(&client->lock, NULL);
  list_init(&client->operations);
  node_adopt(node, &client->part);
  return PSLITE_OK;
}

static pslite_status find_client(pslite_node *node, struct publishing_client **client,
                                 struct error *error) {
  if (!node->worker)
    return FAIL(error, PSLITE_INVALID,
                "this node is no worker and no guest. Check pslite_roles first");
  if (!node->settings.server_count)
    return FAIL(error, PSLITE_INVALID, "the job has no server (DMLC_NUM_SERVER is 0)");
  if (atomic_load(&node->takes_no_requests))
    return FAIL(error, PSLITE_FINISHED, "this node has finished");
  pslite_status status =
      node_find_part(node, destroy_client) ? PSLITE_OK : create_client(node, error);
  if (status == PSLITE_OK)
    *client = client_of(node_find_part(node, destroy_client));
  return status;
}

/* Returns NULL if there is no memory. The caller holds the client's lock. */
static struct published_name *find_or_add_name(struct publishing_client *client, uint64_t key) {
  struct published_name **found = hash_table_find(&client->names, key);
  if (found)
    return *found;
  struct published_name *name = calloc(1, sizeof *name + client->stripe_count * sizeof(uint64_t));
  if (!name || !hash_table_put(&client->names, key, (const void *)&name)) {
    free(name);
    return NULL;
  }
  name->home_key = key;
  list_init(&name->waiting_publishes);
  layout_stripe_keys(cluster_shard_map(client->node->cluster), key, name->stripe_keys);
  return name;
}

/* ---- Preparing an operation ---- */

static bool awaits_stream(const struct publishing_operation *operation,
                          const struct awaited_stream *wanted) {
  for (size_t i = 0; i < operation->stream_count; i++) {
    const struct awaited_stream *known = &operation->streams[i];
    if (known->stream == wanted->stream && known->buffer.device == wanted->buffer.device &&
        known->buffer.context == wanted->buffer.context)
      return true;
  }
  return false;
}

/* Marks the work that is on the tensor's stream now. The pieces are sent later, and must not wait
 * for the work that the program queues meanwhile. */
static pslite_status mark_stream(struct publishing_operation *operation,
                                 const pslite_tensor *tensor, struct error *error) {
  struct awaited_stream awaited = {.stream = tensor->stream, .buffer.device = -1};
  if (!tensor->size || (!tensor->stream && !device_in_use()))
    return PSLITE_OK;
  pslite_status status = device_locate(tensor->address, tensor->size, &awaited.buffer, error);
  bool is_on_gpu = awaited.buffer.kind != DEVICE_NONE;
  if (is_on_gpu)
    operation->piece_stream = PSLITE_NO_STREAM;
  if (status != PSLITE_OK || tensor->stream == PSLITE_NO_STREAM ||
      (!tensor->stream && !is_on_gpu) || awaits_stream(operation, &awaited))
    return status;
  struct awaited_stream *streams =
      realloc(operation->streams, (operation->stream_count + 1) * sizeof *streams);
  if (!streams)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  operation->streams = streams;
  status = device_event_begin(&awaited.buffer, awaited.stream, &awaited.event, error);
  streams[operation->stream_count++] = awaited;
  return status;
}

static pslite_status prepare(struct publishing_operation *operation, struct error *error) {
  struct publishing_client *client = operation->client;
  const pslite_fetch_options *call = &operation->call;
  struct tensor_list *given = &operation->given;
  pslite_status status = tensor_list_make(call->out, call->out_count,
                                          operation->is_publish ? "tensors" : "out", given, error);
  for (size_t i = 0; i < given->count && status == PSLITE_OK; i++)
    status = mark_stream(operation, &given->tensors[i], error);
  if (status == PSLITE_OK)
    status = layout_check(given, client->stripe_count, error);
  if (status != PSLITE_OK)
    return status;
  size_t list_size = operation->is_publish ? given->encoding_size : 0;
  operation->home_request = calloc(1, sizeof *operation->home_request + list_size);
  operation->orders = calloc(client->stripe_count, sizeof *operation->orders);
  operation->stripe_replies = calloc(client->stripe_count, sizeof *operation->stripe_replies);
  pthread_mutex_lock(&client->lock);
  operation->name = find_or_add_name(client, layout_home_key(call->name));
  pthread_mutex_unlock(&client->lock);
  if (!operation->home_request || !operation->orders || !operation->stripe_replies ||
      !operation->name)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  operation->home_request->order.call = atomic_fetch_add(&client->call_count, 1);
  stpcpy(operation->home_request->name, call->name);
  memcpy(operation->home_request + 1, given->encoding, list_size);
  return PSLITE_OK;
}

static pslite_status check_call(pslite_node *node, const pslite_fetch_options *call,
                                bool has_ticket, struct error *error) {
  if (!call->name || !call->name[0] ||
      strnlen(call->name, PUBLISHED_NAME_CAPACITY) == PUBLISHED_NAME_CAPACITY)
    return FAIL(error, PSLITE_INVALID, "`name` must have 1 to %d bytes",
                PUBLISHED_NAME_CAPACITY - 1);
  if (!(call->deadline >= 0))
    return FAIL(error, PSLITE_INVALID, "`deadline` is %g, but must be seconds, or 0 for none",
                call->deadline);
  if (!has_ticket && !call->callback)
    return FAIL(error, PSLITE_INVALID, "give a `ticket` or a `callback`, to learn the outcome");
  if (!call->allocated != !call->allocated_count || (call->allocated && call->out_count))
    return FAIL(error, PSLITE_INVALID, "give either `out`, or `allocated` and `allocated_count`");
  if (node->server && !services_find(node->server, PSLITE_WORKER, PUBLISHING_APP))
    return FAIL(error, PSLITE_UNAVAILABLE,
                "this node is a server too, and holds no published tensors.\n  %s",
                PUBLISHING_HOSTING_FIX);
  return PSLITE_OK;
}

static pslite_status submit(pslite_node *node, const pslite_fetch_options *call, bool is_publish,
                            pslite_ticket **ticket, struct error *error) {
  struct publishing_client *client = NULL;
  pslite_status status = find_client(node, &client, error);
  if (status == PSLITE_OK)
    status = check_call(node, call, ticket != NULL, error);
  if (status != PSLITE_OK)
    return status;
  struct publishing_operation *operation = calloc(1, sizeof *operation);
  if (!operation)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  operation->client = client;
  operation->is_publish = is_publish;
  operation->call = *call;
  status = prepare(operation, error);
  if (status == PSLITE_OK)
    publishing_submit(operation, is_publish ? publish_begin : fetch_begin, ticket);
  else
    publishing_free(operation);
  return status;
}

/* ---- The public functions ---- */

pslite_status pslite_publish(pslite_node *node, const pslite_publish_options *given,
                             pslite_ticket **ticket) {
  struct error *error = &thread_error;
  if (ticket)
    *ticket = NULL;
  pslite_publish_options options;
  pslite_status status = node_check(node, __func__, error);
  if (status == PSLITE_OK)
    status = sized_read(&options, sizeof options, given, "pslite_publish_options", error);
  if (status != PSLITE_OK)
    return status;
  pslite_fetch_options call = {.name = options.name,
                               .out = options.tensors,
                               .out_count = options.tensor_count,
                               .version = options.version,
                               .deadline = options.deadline,
                               .callback = options.callback,
                               .context = options.context};
  status = submit(node, &call, true, ticket, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}

pslite_status pslite_fetch(pslite_node *node, const pslite_fetch_options *given,
                           pslite_ticket **ticket) {
  struct error *error = &thread_error;
  if (ticket)
    *ticket = NULL;
  pslite_fetch_options call;
  pslite_status status = node_check(node, __func__, error);
  if (status == PSLITE_OK)
    status = sized_read(&call, sizeof call, given, "pslite_fetch_options", error);
  if (status != PSLITE_OK)
    return status;
  status = submit(node, &call, false, ticket, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}

pslite_status pslite_stop_awaiting_versions(pslite_node *node) {
  struct error *error = &thread_error;
  struct publishing_client *client = NULL;
  pslite_status status = node_check(node, __func__, error);
  if (status != PSLITE_OK)
    return status;
  status = find_client(node, &client, error);
  if (status != PSLITE_OK)
    return FAIL(error, status, "%s: %s", __func__, error->text);
  fetch_refuse_waits(client);
  return PSLITE_OK;
}
