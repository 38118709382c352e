/* The worker's side of all-reduce and broadcast: a flight for each piece of the tensor. Only a
 * block-sparse all-reduce looks at the tensor itself. */
#include "base/sized.h"
#include "collective/worker.h"
#include "pslite/memory.h"
#include "reduce/blocks.h"

#include <stdlib.h>

/* Pieces in the air: enough to fill a fast link, and few enough to stay in cache. */
#define WINDOW_PER_SERVER 4
#define MIN_WINDOW 8
#define MAX_WINDOW 128

struct collective {
  struct operation operation;
  pslite_collective call;
  union piece_command terms;
  size_t piece_size;
};

static const struct collective *collective_of(const struct flight *flight) {
  return CONTAINER_OF(flight->operation, struct collective, operation);
}

static struct extent piece_of(const struct flight *flight) {
  const struct collective *collective = collective_of(flight);
  size_t offset = flight->index * collective->piece_size;
  return (struct extent){offset, min_size(collective->piece_size, collective->call.size - offset)};
}

static void describe_piece(struct flight *flight, pslite_transfer *transfer) {
  const struct collective *collective = collective_of(flight);
  const pslite_collective *call = &collective->call;
  struct extent piece = piece_of(flight);
  flight->key = piece_key(flight->operation->id, flight->index);
  flight->is_packed = false;
  transfer->keys = &flight->key;
  transfer->key_count = 1;
  transfer->command = collective->terms.command;
  transfer->tag = with_epoch(epoch_of(flight->operation->id), call->size);
  transfer->stream = flight->is_gated ? call->stream : PSLITE_NO_STREAM;
  transfer->values = call->values ? (const char *)call->values + piece.offset : NULL;
  transfer->out = call->out ? (char *)call->out + piece.offset : NULL;
  transfer->values_size = transfer->out_size = piece.size;
}

/* ---- All-reduce ---- */

/* Leaves the transfer dense if every block is set. */
static pslite_status pack(struct flight *flight, pslite_transfer *transfer, struct error *error) {
  const struct collective *collective = collective_of(flight);
  struct blocks blocks;
  blocks_init(&blocks, transfer->values_size, collective->call.block_size);
  flight->operation->group->loops->scan(blocks.bits, transfer->values, blocks.size,
                                        blocks.block_size);
  size_t set_size = blocks_set_size(&blocks), size = blocks_header_size(&blocks) + set_size;
  if (set_size == blocks.size)
    return PSLITE_OK;
  if (flight->buffer_size < size) {
    size_t capacity = round_up(size, 16 * KIB);
    free(flight->buffer);
    flight->buffer = malloc(capacity);
    flight->buffer_size = flight->buffer ? capacity : 0;
  }
  if (!flight->buffer)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory to pack a piece in");
  blocks_pack(&blocks, transfer->values, 1, flight->buffer);
  union piece_command terms = collective->terms;
  terms.block_shift = (uint32_t)__builtin_ctzl(blocks.block_size / 32);
  flight->is_packed = true;
  transfer->command = terms.command;
  transfer->values = flight->buffer;
  transfer->values_size = size;
  transfer->out = NULL;
  transfer->out_size = 0;
  return PSLITE_OK;
}

static pslite_status send_share(struct flight *flight, pslite_transfer *transfer,
                                pslite_ticket **ticket, struct error *error) {
  describe_piece(flight, transfer);
  pslite_status status = collective_of(flight)->call.block_size && transfer->values_size
                             ? pack(flight, transfer, error)
                             : PSLITE_OK;
  if (status != PSLITE_OK)
    return status;
  return pslite_push_pull(flight->operation->group->by_piece, transfer, ticket);
}

/* In place, the blocks that don't come back were zeros here too, and are left alone. */
static pslite_status unpack(struct flight *flight, pslite_ticket *ticket, struct error *error) {
  if (!flight->is_packed)
    return PSLITE_OK;
  const pslite_collective *call = &collective_of(flight)->call;
  const void *packed = NULL;
  size_t size = 0;
  pslite_status status = pslite_get_pulled(ticket, &packed, &size, NULL);
  if (status != PSLITE_OK)
    return status;
  struct blocks blocks;
  struct extent piece = piece_of(flight);
  const char *set = blocks_read(&blocks, call->block_size, packed, size);
  if (!set || blocks.size != piece.size)
    return FAIL(error, PSLITE_PROTOCOL, "a server's answer is not the piece that was asked for");
  char *out = (char *)call->out + piece.offset;
  for (struct extent extent = {0}; blocks_next(&blocks, true, &extent); set += extent.size)
    memcpy(out + extent.offset, set, extent.size);
  for (struct extent gap = {0}; call->out != call->values && blocks_next(&blocks, false, &gap);)
    memset(out + gap.offset, 0, gap.size);
  return PSLITE_OK;
}

static pslite_status check_reduction(const pslite_group *group, const pslite_collective *call,
                                     struct error *error) {
  uint32_t block_size = call->block_size;
  if ((unsigned)call->type >= TYPE_COUNT)
    return FAIL(error, PSLITE_INVALID, "`type` is %d, which is no pslite_type", (int)call->type);
  const struct type_loops *type = &group->loops->types[call->type];
  if (call->size % type->size)
    return FAIL(error, PSLITE_INVALID, "`size` counts bytes, and %zu are no whole number of %s",
                call->size, type->name);
  if (call->rule != PSLITE_ADD && call->rule != PSLITE_AVERAGE)
    return FAIL(error, PSLITE_INVALID, "`rule` must be PSLITE_ADD or PSLITE_AVERAGE");
  if (block_size && (block_size < MIN_BLOCK_SIZE || block_size > MAX_BLOCK_SIZE ||
                     (block_size & (block_size - 1))))
    return FAIL(error, PSLITE_INVALID,
                "`block_size` is %u, but must be 0, or a power of two from 64 to 65536",
                block_size);
  if (call->size && (!call->values || !call->out))
    return FAIL(error, PSLITE_INVALID, "`%s` is NULL", call->values ? "out" : "values");
  return PSLITE_OK;
}

/* ---- Broadcast ---- */

static pslite_status send_or_ask(struct flight *flight, pslite_transfer *transfer,
                                 pslite_ticket **ticket, struct error *error) {
  (void)error;
  const pslite_group *group = flight->operation->group;
  describe_piece(flight, transfer);
  if (group->rank != collective_of(flight)->call.root)
    return pslite_pull(group->by_piece, transfer, ticket);
  bool needs_copy = transfer->out && transfer->out != transfer->values;
  return (needs_copy ? pslite_push_pull : pslite_push)(group->by_piece, transfer, ticket);
}

/* Also clears what a broadcast ignores. */
static pslite_status check_broadcast(const pslite_group *group, pslite_collective *call,
                                     struct error *error) {
  bool is_root = call->root == group->rank;
  if (call->root < 0 || call->root >= group->worker_count)
    return FAIL(error, PSLITE_INVALID, "`root` is %d, but the workers are 0 to %d", call->root,
                group->worker_count - 1);
  if (call->size && !(is_root ? call->values : call->out))
    return FAIL(error, PSLITE_INVALID, "`%s` is NULL", is_root ? "values" : "out");
  call->values = is_root ? call->values : NULL;
  call->type = PSLITE_FLOAT32;
  call->rule = PSLITE_ADD;
  call->block_size = 0;
  return PSLITE_OK;
}

/* ---- Both ---- */

static pslite_status check_tensors(const pslite_collective *call, struct error *error) {
  uintptr_t values = (uintptr_t)call->values, out = (uintptr_t)call->out;
  if (call->size > MAX_PIECE_SIZE << PIECE_BITS)
    return FAIL(error, PSLITE_LIMIT, "`size` is %zu, beyond the limit of 2 TiB", call->size);
  if (values && out && values != out && values < out + call->size && out < values + call->size)
    return FAIL(error, PSLITE_INVALID, "`values` and `out` overlap, but are not the same");
  return PSLITE_OK;
}

static pslite_status note_if_on_gpu(const pslite_group *group, const void *tensor, size_t size,
                                    bool *is_on_gpu) {
  pslite_path_info info = {.struct_size = sizeof info};
  pslite_status status = tensor && size
                             ? pslite_get_path(group->node, PSLITE_SERVER, 0, tensor, size, &info)
                             : PSLITE_OK;
  *is_on_gpu |= info.path != PSLITE_PATH_HOST;
  return status;
}

/* Zeros can be looked for only in a host's tensor that is ready now. */
static pslite_status locate_tensors(const pslite_group *group, pslite_collective *call,
                                    bool *is_gated) {
  bool is_on_gpu = false;
  pslite_status status = note_if_on_gpu(group, call->values, call->size, &is_on_gpu);
  if (status == PSLITE_OK && call->out != call->values)
    status = note_if_on_gpu(group, call->out, call->size, &is_on_gpu);
  *is_gated = call->stream ? call->stream != PSLITE_NO_STREAM : is_on_gpu;
  if (is_on_gpu || *is_gated)
    call->block_size = 0;
  return status;
}

static void plan(struct collective *collective, enum kind kind) {
  static const struct operation_kind reduction = {"an all-reduce", send_share, unpack, NULL};
  static const struct operation_kind broadcast = {"a broadcast", send_or_ask, NULL, NULL};
  const pslite_collective *call = &collective->call;
  struct operation *operation = &collective->operation;
  size_t server_count = (size_t)operation->group->server_count;
  size_t share = round_up(call->size / server_count + 1, MAX_BLOCK_SIZE);
  collective->piece_size = min_size(share, MAX_PIECE_SIZE);
  collective->terms.kind = kind;
  collective->terms.type = call->type;
  collective->terms.averages = call->rule == PSLITE_AVERAGE;
  collective->terms.root = kind == KIND_BROADCAST ? (uint32_t)call->root : 0;
  for (uint32_t i = 0; kind == KIND_BROADCAST && call->type_name && i < COUNT_OF(broadcast_labels);
       i++)
    if (strcmp(call->type_name, broadcast_labels[i]) == 0)
      collective->terms.label = i;
  operation->kind = kind == KIND_REDUCE ? &reduction : &broadcast;
  operation->flight_count = call->size ? (call->size - 1) / collective->piece_size + 1 : 1;
  operation->window = min_size(max_size(WINDOW_PER_SERVER * server_count, MIN_WINDOW), MAX_WINDOW);
  operation->callback = call->callback;
  operation->context = call->context;
}

static pslite_status start(pslite_group *group, enum kind kind, const pslite_collective *given,
                           pslite_ticket **ticket, struct error *error) {
  if (ticket)
    *ticket = NULL;
  pslite_collective call;
  pslite_status status = sized_read(&call, sizeof call, given, "pslite_collective", error);
  if (status == PSLITE_OK)
    status = group_check_call(group, given, call.deadline, call.callback, ticket, error);
  if (status == PSLITE_OK)
    status = kind == KIND_REDUCE ? check_reduction(group, &call, error)
                                 : check_broadcast(group, &call, error);
  if (status == PSLITE_OK)
    status = check_tensors(&call, error);
  bool is_gated = false;
  if (status == PSLITE_OK)
    status = locate_tensors(group, &call, &is_gated);
  if (status != PSLITE_OK)
    return status;
  struct collective *collective = calloc(1, sizeof *collective);
  if (!collective)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  collective->operation.group = group;
  collective->operation.is_gated = is_gated;
  collective->call = call;
  plan(collective, kind);
  status = group_make_id(group, atomic_fetch_add(&group->collectives, 1), &collective->operation.id,
                         error);
  if (status == PSLITE_OK)
    status = operation_start(&collective->operation, call.deadline, ticket, error);
  else
    free(collective);
  if (status != PSLITE_OK)
    atomic_fetch_sub(&group->collectives, 1);
  return status;
}

pslite_status pslite_all_reduce(pslite_group *group, const pslite_collective *collective,
                                pslite_ticket **ticket) {
  pslite_status status = start(group, KIND_REDUCE, collective, ticket, &thread_error);
  return status == PSLITE_OK ? status
                             : FAIL(&thread_error, status, "%s: %s", __func__, pslite_last_error());
}

pslite_status pslite_broadcast(pslite_group *group, const pslite_collective *collective,
                               pslite_ticket **ticket) {
  pslite_status status = start(group, KIND_BROADCAST, collective, ticket, &thread_error);
  return status == PSLITE_OK ? status
                             : FAIL(&thread_error, status, "%s: %s", __func__, pslite_last_error());
}
