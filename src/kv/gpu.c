/* The extra steps of a request whose buffers are on a GPU, or that must wait for a GPU stream. */
#include "base/sized.h"
#include "kv/worker.h"

#include <string.h>

static struct memory *memory_of(const struct request *request) {
  return request->worker->node->memory;
}

static bool have_same_default_stream(const struct device_buffer *a, const struct device_buffer *b) {
  return a->device == b->device && a->context == b->context;
}

static pslite_status add_stream_waits(struct request *request, struct error *error) {
  const struct device_buffer *values = &request->gpu_values.buffer;
  const struct device_buffer *out = &request->gpu_out.buffer;
  void *stream = request->transfer.stream;
  if (values->kind == DEVICE_NONE)
    return stream_wait_add(&request->stream_wait, out, stream, error);
  pslite_status status = stream_wait_add(&request->stream_wait, values, stream, error);
  if (status == PSLITE_OK && out->kind != DEVICE_NONE && !have_same_default_stream(values, out))
    status = stream_wait_add(&request->stream_wait, out, stream, error);
  return status;
}

pslite_status request_open_gpu(struct request *request, struct error *error) {
  const pslite_transfer *transfer = &request->transfer;
  struct transport *transport = request->worker->node->worker;
  unsigned reach = atomic_load(&transport->reach);
  pslite_status status = gpu_values_open(transport, transfer->values, transfer->values_size, reach,
                                         &request->gpu_values, error);
  if (status == PSLITE_OK)
    status = gpu_values_open(transport, transfer->out, transfer->out_size, reach, &request->gpu_out,
                             error);
  if (status == PSLITE_OK)
    status = add_stream_waits(request, error);
  request->uses_gpu = request_defers_values(request) || gpu_values_are_used(&request->gpu_out) ||
                      status != PSLITE_OK;
  return status;
}

void request_close_gpu(struct request *request) {
  gpu_values_close(&request->gpu_values);
  gpu_values_close(&request->gpu_out);
  stream_wait_clear(&request->stream_wait);
  request->defers_gather = false;
  request->uses_gpu = false;
}

/* Copies each key's value to its part. `next` has room for one pointer for each part. */
static void gather(const struct request *request, const char *value, char **next) {
  const pslite_transfer *transfer = &request->transfer;
  const uint32_t *key_parts = (const uint32_t *)(void *)request->key_parts.address;
  struct lengths lengths =
      lengths_of(transfer->lengths, transfer->values_size, transfer->key_count);
  for (size_t i = 0; i < request->part_count; i++)
    next[i] = request->parts[i].values.address;
  for (size_t i = 0; i < transfer->key_count; i++) {
    uint64_t length = length_at(lengths, i);
    if (!length)
      continue;
    memcpy(next[key_parts[i]], value, length);
    next[key_parts[i]] += length;
    value += length;
  }
}

/* Gathers the values once the stream's work is done. Values on a GPU are first copied to the host
 * all at once, because one copy for each short run would be slow. */
static pslite_status gather_deferred(struct stream_wait *wait, struct error *error) {
  struct request *request = CONTAINER_OF(wait, struct request, stream_wait);
  const pslite_transfer *transfer = &request->transfer;
  bool on_device = gpu_values_are_used(&request->gpu_values);
  size_t cursors_size = round_up(request->part_count * sizeof(char *), CACHE_LINE);
  struct buffer room = {0};
  pslite_status status = memory_get_buffer(
      memory_of(request), cursors_size + (on_device ? transfer->values_size : 0), &room, error);
  if (status != PSLITE_OK)
    return status;
  char *copy = room.address + cursors_size;
  if (on_device)
    status = device_copy(request->gpu_values.buffer.device, DEVICE_TO_HOST, copy, transfer->values,
                         transfer->values_size, error);
  if (status == PSLITE_OK)
    gather(request, on_device ? copy : transfer->values, (char **)(void *)room.address);
  memory_put_buffer(memory_of(request), &room);
  return status;
}

pslite_status request_check_gpu(struct request *request, struct error *error) {
  struct transport *transport = request->worker->node->worker;
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < request->part_count && status == PSLITE_OK; i++) {
    struct peer *server = request->parts[i].call.route->dialer.route.peer;
    status = gpu_values_check_path(transport, server, &request->gpu_values, true, error);
    if (status == PSLITE_OK)
      status = gpu_values_check_path(transport, server, &request->gpu_out, false, error);
  }
  if (request->defers_gather)
    request->stream_wait.prepare = gather_deferred;
  return status;
}

void request_describe_gpu(struct request *request, struct call *call) {
  struct outgoing *message = &call->request;
  if (stream_wait_is_needed(&request->stream_wait))
    message->stream_wait = &request->stream_wait;
  if (gpu_values_are_used(&request->gpu_values) && message->wire.value_size &&
      !request->defers_gather) {
    message->gpu = &request->gpu_values;
    message->region = request->gpu_values.span.region;
  }
  if (gpu_values_are_used(&request->gpu_out) && call->out) {
    call->out_gpu = &request->gpu_out;
    message->wire.head.flags |= WIRE_FOR_DEVICE;
  }
}

pslite_status request_deliver_to_gpu(struct request *request, struct error *error) {
  pslite_status status = PSLITE_OK;
  if (request->answer_size)
    status = device_copy(request->gpu_out.buffer.device, DEVICE_FROM_HOST, request->transfer.out,
                         request->answer.address, request->answer_size, error);
  memory_put_buffer(memory_of(request), &request->answer);
  return status == PSLITE_OK ? status : FAIL(error, status, "a pull failed: %s", error->text);
}

/* ---- The path that a buffer would take ---- */

pslite_status pslite_get_path(pslite_node *node, unsigned role, int rank, const void *address,
                              size_t size, pslite_path_info *result) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  struct transport *transport = role == PSLITE_SERVER   ? node->worker
                                : role == PSLITE_WORKER ? node->server
                                                        : NULL;
  if (!transport || rank < 0 || rank >= pslite_count(node, role))
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_get_path: this node exchanges no values with a node of role %#x and rank "
                "%d",
                role, rank);
  struct peer *peer = transport_peer(transport, role, rank);
  if (!peer)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_get_path: out of memory");
  struct gpu_values values;
  status = gpu_values_open(transport, address, size, 0, &values, &thread_error);
  if (status != PSLITE_OK)
    return FAIL(&thread_error, status, "pslite_get_path: %s", thread_error.text);
  pslite_path_info info = {.struct_size = sizeof info};
  gpu_values_describe_path(transport, peer, &values, &info);
  return sized_write(result, &info, sizeof info, "pslite_path_info", &thread_error);
}

const char *pslite_path_name(pslite_path path) {
  static const char *const names[] = {"host", "ipc", "dma-buf", "peermem", "staged"};
  return (unsigned)path < COUNT_OF(names) ? names[path] : "unknown";
}
