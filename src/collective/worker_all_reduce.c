/* pslite_all_reduce: each piece is one push-pull. If the call has a block size, a piece is packed,
 * so that its blocks of zeros do not travel. Otherwise the worker never reads the tensor itself. */
#include "collective/worker_all_reduce.h"

#include "collective/worker_gpu.h"

#include <stdlib.h>
#include <string.h>

static pslite_status reserve_buffer(struct subrequest_state *state, size_t size,
                                    struct error *error) {
  if (state->buffer && state->buffer_size >= size)
    return PSLITE_OK;
  free(state->buffer);
  state->buffer_size = round_up(size + 1, 16 * KIB);
  state->buffer = malloc(state->buffer_size);
  return state->buffer ? PSLITE_OK
                       : FAIL(error, PSLITE_NO_MEMORY, "there is no memory for a copy of a piece");
}

/* Changes the transfer to send the packed piece, unless the piece has no block of zeros. */
static pslite_status pack(struct subrequest *subrequest, pslite_transfer *transfer,
                          struct error *error) {
  struct subrequest_state *state = &subrequest->state;
  struct blocks blocks;
  blocks_init(&blocks, transfer->values_size, collective_of(subrequest)->call.block_size);
  subrequest->operation->group->loops->scan(blocks.bits, transfer->values, blocks.size,
                                            blocks.block_size);
  size_t set_size = blocks_set_size(&blocks), size = blocks_header_size(&blocks) + set_size;
  if (set_size == blocks.size)
    return PSLITE_OK;
  pslite_status status = reserve_buffer(state, size, error);
  if (status != PSLITE_OK)
    return status;
  blocks_pack(&blocks, transfer->values, 1, 1, state->buffer);
  state->command.block_shift = (unsigned)__builtin_ctzl(blocks.block_size / 32);
  transfer->values = state->buffer;
  transfer->values_size = size;
  return PSLITE_OK;
}

/* A leader receives its host's partial sum in the subrequest's buffer, and forwards it from there
 * in the form in which it came. A partial sum may be twice as wide as the piece, and may be packed.
 */
static pslite_status send_values(struct subrequest *subrequest, pslite_transfer *transfer,
                                 pslite_ticket **ticket, struct error *error) {
  struct subrequest_state *state = &subrequest->state;
  describe_piece(subrequest, transfer);
  if (state->command.stage == STAGE_RESULT) {
    transfer->values = transfer->out;
    return send_piece(subrequest, PSLITE_PUSH, transfer, ticket, error);
  }
  bool is_leading = state->command.stage == STAGE_LEADER;
  size_t max_partial_size = 2 * transfer->out_size + MAX_BLOCKS_HEADER_SIZE;
  pslite_status status = is_leading ? reserve_buffer(state, max_partial_size, error) : PSLITE_OK;
  if (is_forwarding(subrequest)) {
    transfer->values = state->buffer;
    transfer->values_size = state->answer_size;
  } else if (status == PSLITE_OK && collective_of(subrequest)->call.block_size &&
             transfer->values_size) {
    status = pack(subrequest, transfer, error);
  }
  if (is_leading || state->command.block_shift) {
    transfer->out = is_leading ? state->buffer : NULL;
    transfer->out_size = is_leading ? max_partial_size : 0;
  }
  if (status != PSLITE_OK)
    return status;
  const struct collective *collective = collective_of(subrequest);
  if (is_leading && subrequest->awaits_stream && collective->out_wait == OUT_WAITS_EARLY)
    return send_piece_after_stream(subrequest, &collective->out_buffer, transfer, ticket, error);
  return send_piece(subrequest, PSLITE_PUSH | PSLITE_PULL, transfer, ticket, error);
}

/* Copies a packed sum to `out`. A block that is missing from the sum was zeros on every worker, so
 * an all-reduce in place need not write it. */
static pslite_status unpack(struct subrequest *subrequest, pslite_ticket *ticket,
                            struct error *error) {
  const pslite_collective *call = &collective_of(subrequest)->call;
  const void *packed = NULL;
  size_t size = 0;
  pslite_status status = public_result(pslite_get_pulled(ticket, &packed, &size, NULL), error);
  if (status != PSLITE_OK)
    return status;
  struct blocks blocks;
  struct extent piece = extent_of_piece(subrequest);
  const char *set = blocks_read(&blocks, call->block_size, 1, packed, size);
  if (!set || blocks.size != piece.size)
    return FAIL(error, PSLITE_PROTOCOL, "a server's answer is not the piece that was asked for");
  char *out = (char *)call->out + piece.offset;
  for (struct extent extent = {0}; blocks_next(&blocks, true, &extent); set += extent.size)
    memcpy(out + extent.offset, set, extent.size);
  for (struct extent gap = {0}; call->out != call->values && blocks_next(&blocks, false, &gap);)
    memset(out + gap.offset, 0, gap.size);
  return PSLITE_OK;
}

static pslite_status take_answer(struct subrequest *subrequest, pslite_ticket *ticket,
                                 pslite_status status, struct error *error) {
  const struct piece_command *command = &subrequest->state.command;
  if (status == PSLITE_OK && command->block_shift && command->stage != STAGE_LEADER)
    status = unpack(subrequest, ticket, error);
  return advance_piece(subrequest, ticket, status, error);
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

static const struct operation_ops ops = {"an all-reduce", send_values, take_answer, NULL};

static struct piece_command command_of(const pslite_collective *call) {
  return (struct piece_command){
      .kind = KIND_REDUCE, .type = call->type, .averages = call->rule == PSLITE_AVERAGE};
}

pslite_status all_reduce_with_number(pslite_group *group, const pslite_collective *call,
                                     uint64_t number, pslite_ticket **ticket, struct error *error) {
  return gpu_reduction_start(group, &ops, command_of(call), call, number, ticket, error);
}

pslite_status pslite_all_reduce(pslite_group *group, const pslite_collective *collective,
                                pslite_ticket **ticket) {
  struct error *error = &thread_error;
  pslite_collective call;
  pslite_status status = collective_read(group, collective, &call, ticket, error);
  if (status == PSLITE_OK)
    status = check_reduction(group, &call, error);
  if (status == PSLITE_OK)
    status = gpu_reduction_is_possible(group, &call)
                 ? gpu_reduction_start(group, &ops, command_of(&call), &call, 0, ticket, error)
                 : collective_start(group, &ops, command_of(&call), &call, ticket, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
