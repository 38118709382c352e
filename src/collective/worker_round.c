/* The worker's side of a round. Its first flight is the caller's transfer; then one for each server
 * says how many of the keys are that server's, which may be none. Where there are several servers,
 * a further flight to each commits the share, once all have every worker's. */
#include "base/sized.h"
#include "collective/worker.h"

#include <stdlib.h>

struct share {
  struct operation operation;
  pslite_transfer transfer;
  atomic_int acceptances;
  uint64_t key_counts[]; /* by server */
};

static enum kind kind_of_flight(const struct flight *flight) {
  size_t server_count = (size_t)flight->operation->group->server_count;
  return !flight->index                  ? KIND_ROUND_KEYS
         : flight->index <= server_count ? KIND_ROUND_COUNT
                                         : KIND_ROUND_COMMIT;
}

static pslite_status send_part(struct flight *flight, pslite_transfer *transfer,
                               pslite_ticket **ticket, struct error *error) {
  (void)error;
  const struct share *share = CONTAINER_OF(flight->operation, struct share, operation);
  const pslite_group *group = share->operation.group;
  enum kind kind = kind_of_flight(flight);
  if (kind != KIND_ROUND_KEYS) {
    flight->key = (flight->index - 1) % (size_t)group->server_count;
    transfer->keys = &flight->key;
    transfer->key_count = 1;
    transfer->values = &share->key_counts[flight->key];
    transfer->values_size = kind == KIND_ROUND_COUNT ? sizeof(uint64_t) : 0;
    transfer->command = kind;
    transfer->tag = share->operation.id;
    transfer->priority = share->transfer.priority;
    return pslite_push(group->by_piece, transfer, ticket);
  }
  pslite_transfer keys = share->transfer;
  keys.struct_size = sizeof keys;
  keys.command = kind;
  keys.tag = share->operation.id;
  keys.deadline = transfer->deadline;
  keys.callback = transfer->callback;
  keys.context = transfer->context;
  return (keys.out ? pslite_push_pull : pslite_push)(group->by_key, &keys, ticket);
}

static pslite_status commit_when_accepted(struct flight *flight, pslite_ticket *ticket,
                                          struct error *error) {
  (void)ticket;
  (void)error;
  struct share *share = CONTAINER_OF(flight->operation, struct share, operation);
  int server_count = share->operation.group->server_count;
  if (server_count > 1 && kind_of_flight(flight) == KIND_ROUND_COUNT &&
      ++share->acceptances == server_count)
    operation_commit(&share->operation, (size_t)server_count);
  return PSLITE_OK;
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
                           pslite_ticket **ticket, struct error *error) {
  static const struct operation_kind round = {"a round", send_part, commit_when_accepted,
                                              allow_next_round};
  uint64_t id = 0;
  pslite_status status = group_declare_placement(group);
  if (status == PSLITE_OK)
    status = group_make_id(group, group->rounds, &id, error);
  if (status != PSLITE_OK)
    return status;
  size_t server_count = (size_t)group->server_count;
  struct share *share = calloc(1, sizeof *share + server_count * sizeof(uint64_t));
  if (!share)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  share->transfer = *transfer;
  group->rounds++;
  count_keys(group, share);
  share->operation = (struct operation){.kind = &round,
                                        .group = group,
                                        .flight_count = 1 + server_count,
                                        .window = SIZE_MAX,
                                        .id = id,
                                        .is_round = true,
                                        .has_commit = server_count > 1,
                                        .callback = transfer->callback,
                                        .context = transfer->context};
  status = operation_start(&share->operation, transfer->deadline, ticket, error);
  if (status != PSLITE_OK)
    group->rounds--;
  return status;
}

pslite_status pslite_push_round(pslite_group *group, const pslite_transfer *given,
                                pslite_ticket **ticket) {
  if (ticket)
    *ticket = NULL;
  pslite_transfer transfer;
  pslite_status status =
      sized_read(&transfer, sizeof transfer, given, "pslite_transfer", &thread_error);
  if (status == PSLITE_OK)
    status =
        group_check_call(group, given, transfer.deadline, transfer.callback, ticket, &thread_error);
  if (status == PSLITE_OK && !transfer.out && transfer.out_size)
    status = FAIL(&thread_error, PSLITE_INVALID, "`out` is NULL, but `out_size` is %zu",
                  transfer.out_size);
  if (status == PSLITE_OK && atomic_exchange(&group->is_in_round, true))
    status = FAIL(&thread_error, PSLITE_INVALID,
                  "this worker's last round is still in flight. Wait for it first");
  if (status == PSLITE_OK && (status = start(group, &transfer, ticket, &thread_error)) != PSLITE_OK)
    atomic_store(&group->is_in_round, false);
  return status == PSLITE_OK ? status
                             : FAIL(&thread_error, status, "%s: %s", __func__, pslite_last_error());
}
