/* What a request needs when its buffers lie on a GPU, or wait for a stream. */
#include "base/sized.h"
#include "kv/worker.h"

#include <string.h>

static struct memory *memory_of(const struct request *request) {
  return request->worker->node->memory;
}

static bool share_default_stream(const struct device_buffer *a, const struct device_buffer *b) {
  return a->device == b->device && a->context == b->context;
}

static pslite_status watch_streams(struct request *request, struct error *error) {
  const struct device_buffer *values = &request->device_values.buffer;
  const struct device_buffer *out = &request->device_out.buffer;
  void *stream = request->transfer.stream;
  if (values->kind == DEVICE_NONE)
    return gate_add(&request->gate, out, stream, error);
  pslite_status status = gate_add(&request->gate, values, stream, error);
  if (status == PSLITE_OK && out->kind != DEVICE_NONE && !share_default_stream(values, out))
    status = gate_add(&request->gate, out, stream, error);
  return status;
}

pslite_status request_open_device(struct request *request, struct error *error) {
  const pslite_transfer *transfer = &request->transfer;
  struct transport *transport = request->worker->node->worker;
  unsigned reach = transport_reach(transport);
  pslite_status status = device_values_open(transport, transfer->values, transfer->values_size,
                                            reach, &request->device_values, error);
  if (status == PSLITE_OK)
    status = device_values_open(transport, transfer->out, transfer->out_size, reach,
                                &request->device_out, error);
  if (status == PSLITE_OK)
    status = watch_streams(request, error);
  request->uses_device = request_values_come_late(request) ||
                         device_values_are_used(&request->device_out) || status != PSLITE_OK;
  return status;
}

void request_close_device(struct request *request) {
  device_values_close(&request->device_values);
  device_values_close(&request->device_out);
  gate_clear(&request->gate);
  request->gathers_late = false;
  request->uses_device = false;
}

static void gather(const struct request *request, const char *value, char **next) {
  const pslite_transfer *transfer = &request->transfer;
  const uint32_t *owners = (const uint32_t *)(void *)request->owners.address;
  struct lengths lengths =
      lengths_of(transfer->lengths, transfer->values_size, transfer->key_count);
  for (size_t i = 0; i < request->part_count; i++)
    next[i] = request->parts[i].values.address;
  for (size_t i = 0; i < transfer->key_count; i++) {
    uint64_t length = length_at(lengths, i);
    if (!length)
      continue;
    memcpy(next[owners[i]], value, length);
    next[owners[i]] += length;
    value += length;
  }
}

/* Short runs cross the bus in one copy, and are dealt to their parts on the host. */
static pslite_status gather_late(struct gate *gate, struct error *error) {
  struct request *request = CONTAINER_OF(gate, struct request, gate);
  const pslite_transfer *transfer = &request->transfer;
  bool on_device = device_values_are_used(&request->device_values);
  size_t cursors_size = round_up(request->part_count * sizeof(char *), CACHE_LINE);
  struct buffer room = {0};
  pslite_status status = memory_get_buffer(
      memory_of(request), cursors_size + (on_device ? transfer->values_size : 0), &room, error);
  if (status != PSLITE_OK)
    return status;
  char *copy = room.address + cursors_size;
  if (on_device)
    status = device_copy(request->device_values.buffer.device, DEVICE_TO_HOST, copy,
                         transfer->values, transfer->values_size, error);
  if (status == PSLITE_OK)
    gather(request, on_device ? copy : transfer->values, (char **)(void *)room.address);
  memory_put_buffer(memory_of(request), &room);
  return status;
}

pslite_status request_check_device(struct request *request, struct error *error) {
  struct transport *transport = request->worker->node->worker;
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < request->part_count && status == PSLITE_OK; i++) {
    int server = request->parts[i].server;
    status = device_values_check(transport, server, &request->device_values, true, error);
    if (status == PSLITE_OK)
      status = device_values_check(transport, server, &request->device_out, false, error);
  }
  if (request->gathers_late)
    request->gate.opening = gather_late;
  return status;
}

void request_describe_device(struct request *request, struct call *call) {
  struct outgoing *message = &call->request;
  if (gate_is_needed(&request->gate))
    message->gate = &request->gate;
  if (device_values_are_used(&request->device_values) && message->wire.value_size &&
      !request->gathers_late) {
    message->device = &request->device_values;
    message->region = request->device_values.span.region;
  }
  if (device_values_are_used(&request->device_out) && call->out) {
    call->out_device = &request->device_out;
    message->wire.head.flags |= WIRE_FOR_DEVICE;
  }
}

pslite_status request_deliver_to_device(struct request *request, struct error *error) {
  pslite_status status = PSLITE_OK;
  if (request->answer_size)
    status = device_copy(request->device_out.buffer.device, DEVICE_FROM_HOST, request->transfer.out,
                         request->answer.address, request->answer_size, error);
  memory_put_buffer(memory_of(request), &request->answer);
  return status == PSLITE_OK ? status : FAIL(error, status, "a pull failed: %s", error->text);
}

/* ---- Asking ---- */

pslite_status pslite_get_path(pslite_node *node, unsigned role, int rank, const void *address,
                              size_t size, pslite_path_info *theirs) {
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
  struct device_values values;
  status = device_values_open(transport, address, size, 0, &values, &thread_error);
  if (status != PSLITE_OK)
    return FAIL(&thread_error, status, "pslite_get_path: %s", pslite_last_error());
  pslite_path_info info = {.struct_size = sizeof info};
  device_values_path(transport, rank, &values, true, &info);
  return sized_write(theirs, &info, sizeof info, "pslite_path_info", &thread_error);
}

const char *pslite_path_name(pslite_path path) {
  static const char *const names[] = {"host", "ipc", "dma-buf", "peermem", "staged"};
  return (unsigned)path < COUNT_OF(names) ? names[path] : "unknown";
}
