/* pslite_all_reduce: each piece is one push-pull. If the call has a block size, a piece is packed,
 * so that its blocks of zeros do not travel. Otherwise the worker never reads the tensor itself. */
#include "collective/worker_pieces.h"

#include <stdlib.h>
#include <string.h>

/* Changes the transfer to send the packed piece, unless the piece has no block of zeros. */
static pslite_status pack(struct subrequest *subrequest, pslite_transfer *transfer,
                          struct error *error) {
  const struct collective *collective = collective_of(subrequest);
  struct blocks blocks;
  blocks_init(&blocks, transfer->values_size, collective->call.block_size);
  subrequest->operation->group->loops->scan(blocks.bits, transfer->values, blocks.size,
                                            blocks.block_size);
  size_t set_size = blocks_set_size(&blocks), size = blocks_header_size(&blocks) + set_size;
  if (set_size == blocks.size)
    return PSLITE_OK;
  if (subrequest->buffer_size < size) {
    size_t capacity = round_up(size, 16 * KIB);
    free(subrequest->buffer);
    subrequest->buffer = malloc(capacity);
    subrequest->buffer_size = subrequest->buffer ? capacity : 0;
  }
  if (!subrequest->buffer)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory to pack a piece in");
  blocks_pack(&blocks, transfer->values, 1, subrequest->buffer);
  union piece_command command = collective->command;
  command.block_shift = (uint32_t)__builtin_ctzl(blocks.block_size / 32);
  subrequest->is_packed = true;
  transfer->command = command.command;
  transfer->values = subrequest->buffer;
  transfer->values_size = size;
  transfer->out = NULL;
  transfer->out_size = 0;
  return PSLITE_OK;
}

static pslite_status send_piece(struct subrequest *subrequest, pslite_transfer *transfer,
                                pslite_ticket **ticket, struct error *error) {
  describe_piece(subrequest, transfer);
  pslite_status status = collective_of(subrequest)->call.block_size && transfer->values_size
                             ? pack(subrequest, transfer, error)
                             : PSLITE_OK;
  if (status != PSLITE_OK)
    return status;
  return public_result(pslite_push_pull(subrequest->operation->group->by_piece, transfer, ticket),
                       error);
}

/* Copies a packed sum to `out`. A block that is missing from the sum was zeros on every worker, so
 * an all-reduce in place need not write it. */
static pslite_status unpack(struct subrequest *subrequest, pslite_ticket *ticket,
                            struct error *error) {
  if (!subrequest->is_packed)
    return PSLITE_OK;
  const pslite_collective *call = &collective_of(subrequest)->call;
  const void *packed = NULL;
  size_t size = 0;
  pslite_status status = public_result(pslite_get_pulled(ticket, &packed, &size, NULL), error);
  if (status != PSLITE_OK)
    return status;
  struct blocks blocks;
  struct extent piece = extent_of_piece(subrequest);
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

pslite_status pslite_all_reduce(pslite_group *group, const pslite_collective *collective,
                                pslite_ticket **ticket) {
  static const struct operation_ops ops = {"an all-reduce", send_piece, unpack, NULL};
  struct error *error = &thread_error;
  pslite_collective call;
  pslite_status status = collective_read(group, collective, &call, ticket, error);
  if (status == PSLITE_OK)
    status = check_reduction(group, &call, error);
  if (status == PSLITE_OK) {
    union piece_command command = {
        .kind = KIND_REDUCE, .type = call.type, .averages = call.rule == PSLITE_AVERAGE};
    status = collective_start(group, &ops, command, &call, ticket, error);
  }
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
