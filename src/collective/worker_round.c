/* pslite_push_round. The first subrequest is the caller's transfer. Then one subrequest for each
 * server says how many of the keys go to that server, which may be none. If the job has several
 * servers, each answers its count once it has the share of every worker. When all have answered,
 * one more subrequest for each server commits the share. */
#include "base/sized.h"
#include "collective/worker_operation.h"

#include <stdlib.h>

struct round {
  struct operation operation;
  pslite_transfer transfer;
  atomic_int accepting_servers;
  uint64_t key_counts[]; /* indexed by the server's rank */
};

static enum request_kind kind_of_subrequest(const struct subrequest *subrequest) {
  size_t server_count = (size_t)subrequest->operation->group->server_count;
  return !subrequest->index                  ? KIND_ROUND_KEYS
         : subrequest->index <= server_count ? KIND_ROUND_COUNT
                                             : KIND_ROUND_COMMIT;
}

static pslite_status send_part(struct subrequest *subrequest, pslite_transfer *transfer,
                               pslite_ticket **ticket, struct error *error) {
  const struct round *round = CONTAINER_OF(subrequest->operation, struct round, operation);
  const pslite_group *group = round->operation.group;
  enum request_kind kind = kind_of_subrequest(subrequest);
  if (kind != KIND_ROUND_KEYS) {
    subrequest->state.key = (subrequest->index - 1) % (size_t)group->server_count;
    transfer->keys = &subrequest->state.key;
    transfer->key_count = 1;
    transfer->values = &round->key_counts[subrequest->state.key];
    transfer->values_size = kind == KIND_ROUND_COUNT ? sizeof(uint64_t) : 0;
    transfer->command = kind;
    transfer->tag = round->operation.id;
    transfer->priority = round->transfer.priority;
    return public_result(pslite_push(group->by_piece, transfer, ticket), error);
  }
  pslite_transfer keys = round->transfer;
  keys.struct_size = sizeof keys;
  keys.command = kind;
  keys.tag = round->operation.id;
  keys.deadline = transfer->deadline;
  keys.callback = transfer->callback;
  keys.context = transfer->context;
  return public_result((keys.out ? pslite_push_pull : pslite_push)(group->by_key, &keys, ticket),
                       error);
}

static pslite_status commit_when_accepted(struct subrequest *subrequest, pslite_ticket *ticket,
                                          pslite_status status, struct error *error) {
  (void)ticket;
  (void)error;
  struct round *round = CONTAINER_OF(subrequest->operation, struct round, operation);
  int server_count = round->operation.group->server_count;
  if (status == PSLITE_OK && round->operation.has_commit &&
      kind_of_subrequest(subrequest) == KIND_ROUND_COUNT &&
      ++round->accepting_servers == server_count)
    operation_commit(&round->operation, (size_t)server_count);
  return status;
}

static void allow_next_round(struct operation *operation) {
  atomic_store(&operation->group->is_in_round, false);
}

/* This skips missing keys and invalid placements, because the push reports them. */
static void count_keys(const pslite_group *group, struct round *round) {
  const pslite_transfer *transfer = &round->transfer;
  pslite_placement place =
      group->options.placement ? group->options.placement : pslite_place_by_hash;
  if (group->server_count == 1) {
    round->key_counts[0] = transfer->key_count;
    return;
  }
  for (size_t i = 0; transfer->keys && i < transfer->key_count; i++) {
    int server = place(group->options.placement_context, transfer->keys[i], group->server_count);
    if (server >= 0 && server < group->server_count)
      round->key_counts[server]++;
  }
}

static pslite_status start(pslite_group *group, const pslite_transfer *transfer,
                           pslite_ticket **ticket, struct error *error) {
  static const struct operation_ops ops = {"a round", send_part, commit_when_accepted,
                                           allow_next_round};
  uint64_t id = 0;
  pslite_status status = group_declare_placement(group, error);
  if (status == PSLITE_OK)
    status = group_make_id(group, group->round_count, &id, error);
  if (status != PSLITE_OK)
    return status;
  size_t server_count = (size_t)group->server_count;
  struct round *round = calloc(1, sizeof *round + server_count * sizeof(uint64_t));
  if (!round)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  round->transfer = *transfer;
  group->round_count++;
  count_keys(group, round);
  round->operation = (struct operation){.ops = &ops,
                                        .group = group,
                                        .subrequest_count = 1 + server_count,
                                        .window = SIZE_MAX,
                                        .id = id,
                                        .is_round = true,
                                        .has_commit = server_count > 1,
                                        .callback = transfer->callback,
                                        .context = transfer->context};
  status = operation_start(&round->operation, transfer->deadline, ticket, error);
  if (status != PSLITE_OK)
    group->round_count--;
  return status;
}

pslite_status pslite_push_round(pslite_group *group, const pslite_transfer *given,
                                pslite_ticket **ticket) {
  struct error *error = &thread_error;
  if (ticket)
    *ticket = NULL;
  pslite_transfer transfer;
  pslite_status status = sized_read(&transfer, sizeof transfer, given, "pslite_transfer", error);
  if (status == PSLITE_OK)
    status = group_check_call(group, given, transfer.deadline, transfer.callback, ticket, error);
  if (status == PSLITE_OK && !transfer.out && transfer.out_size)
    status = FAIL(error, PSLITE_INVALID, "`out` is NULL, but `out_size` is %zu", transfer.out_size);
  if (status == PSLITE_OK && atomic_exchange(&group->is_in_round, true))
    status = FAIL(error, PSLITE_INVALID,
                  "this worker's last round is still in flight. Wait for it first");
  if (status == PSLITE_OK && (status = start(group, &transfer, ticket, error)) != PSLITE_OK)
    atomic_store(&group->is_in_round, false);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
