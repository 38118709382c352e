#include "collective/worker_pieces.h"

#include "base/sized.h"
#include "kv/worker.h"
#include "pslite/memory.h"
#include "transport/link/shared.h"

#include <stdlib.h>

/* How many pieces may be in flight: enough to fill a fast link, and few enough to stay in cache. */
#define WINDOW_PER_SERVER 4
#define MIN_WINDOW 8
#define MAX_WINDOW 128

void begin_piece(struct subrequest *subrequest) {
  const pslite_group *group = subrequest->operation->group;
  const struct host_layout *host = &group->host;
  struct subrequest_state *state = &subrequest->state;
  state->key = piece_key(subrequest->operation->id, subrequest->index);
  state->command = collective_of(subrequest)->command;
  if (group->keeps_servers || !worker_map(group->by_piece)->epoch)
    state->command.stage = host_first_stage(host, state->key);
  if (state->command.stage != STAGE_FINAL)
    state->command.other_workers = host->local_count - 1;
}

void describe_piece(struct subrequest *subrequest, pslite_transfer *transfer) {
  const struct collective *collective = collective_of(subrequest);
  const pslite_collective *call = &collective->call;
  struct extent piece = extent_of_piece(subrequest);
  if (!subrequest->is_continuation)
    begin_piece(subrequest);
  bool has_waited =
      subrequest->is_continuation && subrequest->state.has_waited &&
      !(collective->out_wait == OUT_WAITS_LATE && subrequest->state.command.stage == STAGE_FINAL);
  transfer->keys = &subrequest->state.key;
  transfer->key_count = 1;
  transfer->tag = with_epoch(epoch_of(subrequest->operation->id), call->size);
  transfer->stream = subrequest->awaits_stream && !has_waited ? call->stream : PSLITE_NO_STREAM;
  transfer->values = call->values ? (const char *)call->values + piece.offset : NULL;
  transfer->out = call->out ? (char *)call->out + piece.offset : NULL;
  transfer->values_size = transfer->out_size = piece.size;
}

/* The leader pushes the result. A member pulls it, unless it is a root that wants no copy. */
static pslite_status send_relay(struct subrequest *subrequest, pslite_transfer *transfer,
                                pslite_ticket **ticket, struct error *error) {
  const pslite_group *group = subrequest->operation->group;
  struct piece_command relay = {.kind = KIND_BROADCAST,
                                .is_relay = true,
                                .other_workers = group->host.local_count - 1,
                                .root = host_leader_of(&group->host, subrequest->state.key)};
  bool leads = relay.root == group->rank;
  transfer->command = piece_command_encode(&relay);
  transfer->values_size = leads ? transfer->out_size : 0;
  return worker_check_and_issue(group->by_piece,
                                leads || !transfer->out ? PSLITE_PUSH : PSLITE_PULL, transfer, NULL,
                                ticket, error);
}

pslite_status send_piece(struct subrequest *subrequest, unsigned operation,
                         pslite_transfer *transfer, pslite_ticket **ticket, struct error *error) {
  static const struct routed_request by_first_map = {.epoch = 0};
  const pslite_group *group = subrequest->operation->group;
  struct subrequest_state *state = &subrequest->state;
  if (UNLIKELY(state->command.is_relay))
    return send_relay(subrequest, transfer, ticket, error);
  transfer->command = piece_command_encode(&state->command);
  if (state->command.stage == STAGE_LEADER)
    transfer->found_lengths = &state->answer_size;
  if (state->command.stage == STAGE_FINAL)
    return worker_check_and_issue(group->by_piece, operation, transfer, NULL, ticket, error);
  return worker_check_and_issue(group->by_host, operation, transfer,
                                group->keeps_servers ? NULL : &by_first_map, ticket, error);
}

pslite_status send_piece_after_stream(struct subrequest *subrequest,
                                      const struct device_buffer *buffer, pslite_transfer *transfer,
                                      pslite_ticket **ticket, struct error *error) {
  struct gpu_scope scope;
  transfer->stream = collective_of(subrequest)->call.stream;
  pslite_status status = device_enter(buffer, &transfer->stream, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = send_piece(subrequest, PSLITE_PUSH | PSLITE_PULL, transfer, ticket, error);
  device_leave(&scope);
  return status;
}

/* A server of the host that was lost may have handed out a partial sum, or a result. */
static pslite_status check_returned(const struct subrequest *subrequest, pslite_ticket *ticket,
                                    struct error *error) {
  const pslite_group *group = subrequest->operation->group;
  int server = host_server_of(&group->host, subrequest->state.key)->rank;
  pslite_fate fate = PSLITE_FATE_UNKNOWN;
  (void)pslite_get_fate(ticket, server, &fate);
  if (fate == PSLITE_FATE_NOT_HANDLED)
    return STATUS_MOVED;
  return FAIL(error, PSLITE_PEER_LOST, "server %d was lost while it was summing a part of the call",
              server);
}

pslite_status advance_piece(struct subrequest *subrequest, pslite_ticket *ticket,
                            pslite_status status, struct error *error) {
  struct piece_command *command = &subrequest->state.command;
  bool is_gathering = command->stage == STAGE_MEMBER || command->stage == STAGE_LEADER;
  if (UNLIKELY(status == STATUS_MOVED) && command->stage != STAGE_FINAL)
    status = check_returned(subrequest, ticket, error);
  subrequest->state.has_waited = status != STATUS_MOVED || !is_gathering;
  if (status == STATUS_ANSWER_MOVED || (status == STATUS_MOVED && command->stage == STAGE_RESULT)) {
    command->stage = STAGE_RESULT;
    command->block_shift = 0;
    command->is_relay = true;
  } else if (is_gathering &&
             (status == DECLINED_ALWAYS || status == DECLINED_ONCE || status == STATUS_MOVED)) {
    if (status == DECLINED_ALWAYS)
      atomic_store(
          &host_server_of(&subrequest->operation->group->host, subrequest->state.key)->declines,
          true);
    *command = collective_of(subrequest)->command;
  } else if (status == PSLITE_OK && command->stage == STAGE_LEADER) {
    command->stage = STAGE_FINAL;
  } else if (status == PSLITE_OK && is_forwarding(subrequest)) {
    command->stage = STAGE_RESULT;
    command->block_shift = 0;
  } else {
    return status;
  }
  subrequest->continues = true;
  return PSLITE_OK;
}

pslite_status collective_read(const pslite_group *group, const pslite_collective *given,
                              pslite_collective *call, pslite_ticket **ticket,
                              struct error *error) {
  if (ticket)
    *ticket = NULL;
  pslite_status status = sized_read(call, sizeof *call, given, "pslite_collective", error);
  return status == PSLITE_OK
             ? group_check_call(group, given, call->deadline, call->callback, ticket, error)
             : status;
}

static pslite_status check_tensors(const pslite_collective *call, struct error *error) {
  uintptr_t values = (uintptr_t)call->values, out = (uintptr_t)call->out;
  if (call->size > MAX_PIECE_SIZE << PIECE_BITS)
    return FAIL(error, PSLITE_LIMIT, "`size` is %zu, beyond the limit of 2 TiB", call->size);
  if (values && out && values != out && values < out + call->size && out < values + call->size)
    return FAIL(error, PSLITE_INVALID, "`values` and `out` overlap, but are not the same");
  return PSLITE_OK;
}

static enum out_wait choose_out_wait(const struct device_buffer *values,
                                     const struct device_buffer *out) {
  if (values->kind == DEVICE_NONE)
    return OUT_WAITS_EARLY;
  return values->device != out->device || values->context != out->context ? OUT_WAITS_LATE
                                                                          : OUT_WAITS_WITH_VALUES;
}

/* Also turns packing off, unless the tensors are in host memory and can be read now. */
static pslite_status locate_tensors(struct collective *collective, struct error *error) {
  struct operation *operation = &collective->operation;
  pslite_collective *call = &collective->call;
  struct device_buffer values, *out = &collective->out_buffer;
  pslite_status status = device_locate(call->values, call->values ? call->size : 0, &values, error);
  if (status == PSLITE_OK && call->out == call->values)
    *out = values;
  else if (status == PSLITE_OK)
    status = device_locate(call->out, call->out ? call->size : 0, out, error);
  if (status != PSLITE_OK)
    return status;
  bool is_on_gpu = values.kind != DEVICE_NONE || out->kind != DEVICE_NONE;
  operation->awaits_stream = call->stream ? call->stream != PSLITE_NO_STREAM : is_on_gpu;
  if (out->kind != DEVICE_NONE && !call->stream && collective->command.kind == KIND_REDUCE)
    collective->out_wait = choose_out_wait(&values, out);
  if (is_on_gpu || operation->awaits_stream)
    call->block_size = 0;
  return PSLITE_OK;
}

/* A fast or long path needs as many bytes in flight as its link can hold. */
static size_t choose_window(const pslite_group *group) {
  size_t for_servers = WINDOW_PER_SERVER * (size_t)worker_map(group->by_piece)->owner_count;
  size_t for_path = group->node->worker->largest_window / MAX_PIECE_SIZE;
  return min_size(max_size(max_size(for_servers, for_path), MIN_WINDOW), MAX_WINDOW);
}

static void cut_into_pieces(struct collective *collective) {
  struct operation *operation = &collective->operation;
  size_t size = collective->call.size, server_count = (size_t)operation->group->server_count;
  collective->piece_size =
      min_size(round_up(size / server_count + 1, MAX_BLOCK_SIZE), MAX_PIECE_SIZE);
  operation->subrequest_count = size ? (size - 1) / collective->piece_size + 1 : 1;
  operation->window = choose_window(operation->group);
}

pslite_status collective_create(pslite_group *group, struct piece_command command,
                                const pslite_collective *call, size_t size,
                                struct collective **created, struct error *error) {
  pslite_status status = check_tensors(call, error);
  if (status != PSLITE_OK)
    return status;
  struct collective *collective = calloc(1, size);
  if (!collective)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  struct operation *operation = &collective->operation;
  operation->group = group;
  operation->callback = call->callback;
  operation->context = call->context;
  collective->call = *call;
  collective->command = command;
  cut_into_pieces(collective);
  status = locate_tensors(collective, error);
  if (status == PSLITE_OK)
    *created = collective;
  else
    free(collective);
  return status;
}

pslite_status collective_issue(struct collective *collective, const struct operation_ops *ops,
                               pslite_ticket **ticket, struct error *error) {
  struct operation *operation = &collective->operation;
  pslite_group *group = operation->group;
  operation->ops = ops;
  uint64_t counted = atomic_fetch_add(&group->collective_count, 1);
  pslite_status status = group_make_id(group, collective->number ? collective->number : counted,
                                       &operation->id, error);
  if (status == PSLITE_OK)
    status = operation_start(operation, collective->call.deadline, ticket, error);
  else
    free(collective);
  if (status != PSLITE_OK)
    atomic_fetch_sub(&group->collective_count, 1);
  return status;
}

pslite_status collective_start(pslite_group *group, const struct operation_ops *ops,
                               struct piece_command command, const pslite_collective *call,
                               pslite_ticket **ticket, struct error *error) {
  struct collective *collective = NULL;
  pslite_status status =
      collective_create(group, command, call, sizeof *collective, &collective, error);
  return status == PSLITE_OK ? collective_issue(collective, ops, ticket, error) : status;
}
