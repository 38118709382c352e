/* pslite_push_round. The first subrequest is the caller's transfer. Then one subrequest for each
 * server says how many of the keys go to that server, which may be none. If the job has several
 * servers, each answers its count once it has the share of every worker. When all have answered,
 * one more subrequest for each server commits the share.
 *
 * All of that is one attempt, which belongs to one shard map. If the map changes first, the worker
 * makes another attempt with the same id. The servers then skip the shards that have applied the
 * round. Only the values of those shards can have been overwritten by an answer. */
#include "base/sized.h"
#include "collective/worker_operation.h"
#include "kv/worker.h"

#include <stdlib.h>

struct round {
  struct operation operation;
  pslite_transfer transfer;

  /* The attempt. These change only while none of its subrequests is in flight. */
  const struct shard_map *map;
  size_t first_index;
  uint64_t *key_counts; /* indexed by the server's rank */
  uint64_t *owners;     /* the ranks that have shards; it lies behind `key_counts` */

  atomic_size_t unanswered, accepting_servers;
  atomic_bool has_moved;
  uint64_t first_arrays[]; /* for the two arrays of the first attempt */
};

static struct round *round_of(struct operation *operation) {
  return CONTAINER_OF(operation, struct round, operation);
}

static enum request_kind kind_of_subrequest(const struct subrequest *subrequest) {
  const struct round *round = round_of(subrequest->operation);
  size_t index = subrequest->index - round->first_index;
  return !index                             ? KIND_ROUND_KEYS
         : index <= round->map->owner_count ? KIND_ROUND_COUNT
                                            : KIND_ROUND_COMMIT;
}

static pslite_status send_part(struct subrequest *subrequest, pslite_transfer *transfer,
                               pslite_ticket **ticket, struct error *error) {
  const struct round *round = round_of(subrequest->operation);
  const pslite_group *group = round->operation.group;
  enum request_kind kind = kind_of_subrequest(subrequest);
  struct routed_request routed = {.epoch = round->map->epoch, .map = round->map};
  if (kind != KIND_ROUND_KEYS) {
    subrequest->state.key =
        round->owners[(subrequest->index - round->first_index - 1) % round->map->owner_count];
    transfer->keys = &subrequest->state.key;
    transfer->key_count = 1;
    transfer->values = &round->key_counts[subrequest->state.key];
    transfer->values_size = kind == KIND_ROUND_COUNT ? sizeof(uint64_t) : 0;
    transfer->command = kind;
    transfer->tag = round->operation.id;
    transfer->priority = round->transfer.priority;
    return worker_check_and_issue(group->by_owner, PSLITE_PUSH, transfer, &routed, ticket, error);
  }
  pslite_transfer keys = round->transfer;
  keys.struct_size = sizeof keys;
  keys.command = kind;
  keys.tag = round->operation.id;
  keys.deadline = transfer->deadline;
  keys.callback = transfer->callback;
  keys.context = transfer->context;
  return worker_check_and_issue(group->by_key, keys.out ? PSLITE_PUSH | PSLITE_PULL : PSLITE_PUSH,
                                &keys, &routed, ticket, error);
}

/* This skips missing keys and invalid placements, because the push reports them. */
static void count_keys(const pslite_group *group, struct round *round) {
  const pslite_transfer *transfer = &round->transfer;
  const struct shard_map *map = round->map;
  if (map->owner_count == 1) {
    round->key_counts[round->owners[0]] = transfer->key_count;
    return;
  }
  bool is_by_map = group->by_key->routing.divides_by_key;
  for (size_t i = 0; transfer->keys && i < transfer->key_count; i++) {
    uint64_t key = transfer->keys[i];
    uint32_t server = is_by_map ? shard_map_server(map, key)
                                : (uint32_t)group->options.placement(
                                      group->options.placement_context, key, group->server_count);
    if (server < map->server_count)
      round->key_counts[server]++;
  }
}

static size_t arrays_size(const struct shard_map *map) {
  return ((size_t)map->server_count + map->owner_count) * sizeof(uint64_t);
}

/* `arrays` is zeroed. Returns how many subrequests the attempt has before its commit. */
static size_t plan_attempt(const pslite_group *group, struct round *round,
                           const struct shard_map *map, uint64_t *arrays) {
  round->map = map;
  round->key_counts = arrays;
  round->owners = arrays + map->server_count;
  for (uint32_t rank = 0, count = 0; rank < map->server_count; rank++)
    if (map->ranks[rank].shard_count)
      round->owners[count++] = rank;
  count_keys(group, round);
  round->accepting_servers = 0;
  round->has_moved = false;
  size_t count = 1 + (size_t)map->owner_count;
  round->unanswered = count;
  return count;
}

static void free_arrays(struct round *round) {
  if (round->key_counts != round->first_arrays)
    free(round->key_counts);
}

static pslite_status repeat(struct round *round, struct error *error) {
  const pslite_group *group = round->operation.group;
  const struct shard_map *map = worker_map(group->by_key);
  uint64_t *arrays = calloc(1, arrays_size(map));
  if (!arrays)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  bool had_commit =
      round->map->owner_count > 1 && round->accepting_servers == round->map->owner_count;
  round->first_index += 1 + (size_t)round->map->owner_count * (had_commit ? 2 : 1);
  free_arrays(round);
  operation_repeat(&round->operation, plan_attempt(group, round, map, arrays),
                   map->owner_count > 1);
  return PSLITE_OK;
}

/* A subrequest that fails stays unanswered, so that no attempt follows a failure. */
static pslite_status take_answer(struct subrequest *subrequest, pslite_ticket *ticket,
                                 pslite_status status, struct error *error) {
  (void)ticket;
  struct round *round = round_of(subrequest->operation);
  size_t owner_count = round->map->owner_count;
  if (status == STATUS_MOVED) {
    round->has_moved = true;
  } else if (status != PSLITE_OK) {
    return status;
  } else if (owner_count > 1 && kind_of_subrequest(subrequest) == KIND_ROUND_COUNT &&
             ++round->accepting_servers == owner_count) {
    round->unanswered += owner_count;
    operation_commit(&round->operation, owner_count);
  }
  return --round->unanswered == 0 && round->has_moved ? repeat(round, error) : PSLITE_OK;
}

static void allow_next_round(struct operation *operation) {
  free_arrays(round_of(operation));
  atomic_store(&operation->group->is_in_round, false);
}

static pslite_status start(pslite_group *group, const pslite_transfer *transfer,
                           pslite_ticket **ticket, struct error *error) {
  static const struct operation_ops ops = {"a round", send_part, take_answer, allow_next_round};
  uint64_t id = 0;
  pslite_status status = group_declare_placement(group, error);
  if (status == PSLITE_OK)
    status = group_make_id(group, group->round_count, &id, error);
  if (status != PSLITE_OK)
    return status;
  const struct shard_map *map = worker_map(group->by_key);
  struct round *round = calloc(1, sizeof *round + arrays_size(map));
  if (!round)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  round->transfer = *transfer;
  group->round_count++;
  size_t subrequest_count = plan_attempt(group, round, map, round->first_arrays);
  round->operation = (struct operation){.ops = &ops,
                                        .group = group,
                                        .subrequest_count = subrequest_count,
                                        .window = SIZE_MAX,
                                        .id = id,
                                        .is_round = true,
                                        .has_commit = map->owner_count > 1,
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
