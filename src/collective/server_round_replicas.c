#include "collective/server_round_replicas.h"

#include "table/store_records.h"
#include "table/store_round.h"

static struct change_id change_of(const struct summing_server *server, uint64_t id) {
  return (struct change_id){.client = change_client_of_name(SOURCE_SUMMING, "", server->source.app),
                            .sequence = id + 1,
                            .settled = id + 1,
                            .is_repeated = true};
}

pslite_status replicas_find_applied(struct round_replicas *replicas, uint64_t id,
                                    enum applied_shards *applied, struct error *error) {
  const struct summing_server *server = replicas->server;
  const struct shard_map *map = server->keeper ? keeper_map(server->keeper) : NULL;
  *applied = APPLIED_TO_NONE;
  if (!map || LIKELY(!map->epoch))
    return PSLITE_OK;
  if (!mapped_array_reserve(&replicas->is_applied, map->shard_count * sizeof(bool)))
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  bool *is_applied = replicas->is_applied.address;
  size_t count = 0, own_count = 0;
  for (unsigned lane = 0; lane < server->source.part_count; lane++) {
    bool has_any = keeper_find_applied(server->keeper, change_of(server, id), lane, is_applied);
    for (uint32_t shard = 0; shard < map->shard_count; shard++) {
      bool is_own = map->servers[shard] == (uint32_t)server->loss.server_rank;
      own_count += is_own;
      count += is_own && has_any && is_applied[shard];
    }
  }
  if (count)
    *applied = count == own_count ? APPLIED_TO_ALL : APPLIED_TO_SOME;
  return PSLITE_OK;
}

void replicas_leave_out_applied(struct round_replicas *replicas, uint64_t id, size_t store_count) {
  struct summing_server *server = replicas->server;
  struct shard_set shards = {keeper_map(server->keeper)->shard_count, replicas->is_applied.address};
  for (unsigned lane = 0; lane < store_count; lane++)
    if (keeper_find_applied(server->keeper, change_of(server, id), lane,
                            replicas->is_applied.address))
      store_leave_out_of_round(&server->stores[lane], &shards);
}

pslite_status replicas_prepare(struct round_replicas *replicas, size_t store_count,
                               struct error *error) {
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < store_count && status == PSLITE_OK; i++) {
    const struct store *store = &replicas->server->stores[i];
    replicas->keys[i] = store->round_keys;
    status = store_reserve_records(store, &replicas->keys[i], &replicas->records, error);
  }
  return status;
}

void replicas_commit(struct round_replicas *replicas, const struct round_count *count,
                     bool has_followers) {
  struct summing_server *server = replicas->server;
  struct fields state;
  state.count = 0;
  if (count && has_followers)
    source_describe_count(*count, &state);
  struct change_id id = count ? change_of(server, count->latest - 1) : (struct change_id){0};
  for (unsigned lane = 0; lane < server->source.part_count; lane++) {
    struct records records = {0};
    if (has_followers && replicas->keys[lane].count)
      records =
          store_gather_records(&server->stores[lane], &replicas->keys[lane], &replicas->records);
    struct source_change change = {.lane = lane,
                                   .records = records.count ? &records : NULL,
                                   .state = state.count ? &state : NULL};
    keeper_commit(server->keeper, &server->source, &change, id, NULL);
  }
}

void replicas_free(struct round_replicas *replicas) {
  mapped_array_free(&replicas->is_applied);
  mapped_array_free(&replicas->records);
}
