/* The worker's side of a round. Its first flight is the caller's transfer; then one for each server
 * says how many of the keys are that server's, which may be none. */
#include "aggregate/group.h"
#include "base/sized.h"

#include <stdlib.h>

struct share {
  struct operation operation;
  pslite_transfer transfer;
  union round_command id;
  uint64_t key_counts[]; /* by server */
};

static int32_t command_of(const struct share *share, enum kind kind) {
  union round_command id = share->id;
  id.kind = kind;
  return id.command;
}

static pslite_status send_part(struct flight *flight, pslite_transfer *transfer,
                               pslite_ticket **ticket) {
  const struct share *share = CONTAINER_OF(flight->operation, struct share, operation);
  const pslite_group *group = share->operation.group;
  if (flight->index) {
    flight->key = flight->index - 1;
    transfer->keys = &flight->key;
    transfer->key_count = 1;
    transfer->values = &share->key_counts[flight->key];
    transfer->values_size = sizeof(uint64_t);
    transfer->command = command_of(share, KIND_ROUND_COUNT);
    transfer->priority = share->transfer.priority;
    return pslite_push(group->by_piece, transfer, ticket);
  }
  pslite_transfer keys = share->transfer;
  keys.struct_size = sizeof keys;
  keys.command = command_of(share, KIND_ROUND_KEYS);
  keys.callback = transfer->callback;
  keys.context = transfer->context;
  return (keys.out ? pslite_push_pull : pslite_push)(group->by_key, &keys, ticket);
}

static void allow_next_round(struct operation *operation) {
  atomic_store(&operation->group->is_in_round, false);
}

/* What is wrong with the keys or their placement, the push will say. */
static void count_keys(const pslite_group *group, struct share *share) {
  const pslite_transfer *transfer = &share->transfer;
  pslite_placement place =
      group->options.placement ? group->options.placement : pslite_place_by_hash;
  if (group->server_count == 1) {
    share->key_counts[0] = transfer->key_count;
    return;
  }
  for (size_t i = 0; transfer->keys && i < transfer->key_count; i++) {
    int server = place(group->options.placement_context, transfer->keys[i], group->server_count);
    if (server >= 0 && server < group->server_count)
      share->key_counts[server]++;
  }
}

static pslite_status start(pslite_group *group, const pslite_transfer *transfer,
                           pslite_ticket **ticket) {
  static const struct operation_kind round = {"a round", send_part, NULL, allow_next_round};
  size_t server_count = (size_t)group->server_count;
  struct share *share = calloc(1, sizeof *share + server_count * sizeof(uint64_t));
  if (!share)
    return FAIL(PSLITE_NO_MEMORY, "out of memory");
  share->transfer = *transfer;
  share->id.epoch = group->epoch;
  share->id.sequence = low_bits(group->rounds++, ROUND_BITS);
  count_keys(group, share);
  share->operation = (struct operation){.kind = &round,
                                        .group = group,
                                        .flight_count = 1 + server_count,
                                        .window = SIZE_MAX,
                                        .abort_command = command_of(share, KIND_ROUND_ABORT),
                                        .callback = transfer->callback,
                                        .context = transfer->context};
  pslite_status status = operation_start(&share->operation, transfer->deadline, ticket);
  if (status != PSLITE_OK)
    group->rounds--;
  return status;
}

pslite_status pslite_push_round(pslite_group *group, const pslite_transfer *given,
                                pslite_ticket **ticket) {
  if (ticket)
    *ticket = NULL;
  pslite_transfer transfer;
  pslite_status status = sized_read(&transfer, sizeof transfer, given, "pslite_transfer");
  if (status == PSLITE_OK)
    status = group_check_call(group, given, transfer.deadline, transfer.callback, ticket);
  if (status == PSLITE_OK && !transfer.out && transfer.out_size)
    status = FAIL(PSLITE_INVALID, "`out` is NULL, but `out_size` is %zu", transfer.out_size);
  if (status == PSLITE_OK && atomic_exchange(&group->is_in_round, true))
    status = FAIL(PSLITE_INVALID, "this worker's last round is still in flight. Wait for it first");
  if (status == PSLITE_OK && (status = start(group, &transfer, ticket)) != PSLITE_OK)
    atomic_store(&group->is_in_round, false);
  return status == PSLITE_OK ? status : FAIL(status, "%s: %s", __func__, pslite_last_error());
}
