#include "control/protocol/shard_messages.h"

#include <stdlib.h>
#include <string.h>

/* A run of a plan is its length, its owner, and two numbers for each follower. The first of those
 * is 0 for an unused entry, and otherwise 2 * (rank + 1) + is_complete. The second is `since`. */
#define PLAN_RUN (2 + 2 * MAX_FOLLOWERS)
#define MAP_RUN 2

Ctl__ShardMap *shard_messages_write_map(const struct shard_map *map) {
  Ctl__ShardMap *message = malloc(sizeof *message + map->server_count * sizeof(uint64_t) +
                                  (size_t)map->shard_count * MAP_RUN * sizeof(uint32_t));
  if (!message)
    return NULL;
  ctl__shard_map__init(message);
  message->epoch = map->epoch;
  message->n_oldest_epochs = map->server_count;
  message->oldest_epochs = (uint64_t *)(message + 1);
  for (uint32_t rank = 0; rank < map->server_count; rank++)
    message->oldest_epochs[rank] = map->ranks[rank].oldest_epoch;
  message->runs = (uint32_t *)(message->oldest_epochs + map->server_count);
  for (uint32_t first = 0, end = 0; first < map->shard_count; first = end) {
    while (end < map->shard_count && map->servers[end] == map->servers[first])
      end++;
    message->runs[message->n_runs++] = end - first;
    message->runs[message->n_runs++] = map->servers[first];
  }
  return message;
}

static void write_run(uint64_t run[PLAN_RUN], uint32_t owner, const struct follower *followers) {
  *run++ = 1;
  *run++ = owner;
  for (const struct follower *entry = followers; entry < followers + MAX_FOLLOWERS; entry++) {
    *run++ =
        entry->server == NO_SERVER ? 0 : 2 * ((uint64_t)entry->server + 1) + entry->is_complete;
    *run++ = entry->since;
  }
}

Ctl__ShardPlan *shard_messages_write_plan(const struct shard_plan *plan,
                                          const struct shard_map *map) {
  Ctl__ShardPlan *message =
      malloc(sizeof *message + (size_t)map->shard_count * PLAN_RUN * sizeof(uint64_t));
  if (!message)
    return NULL;
  ctl__shard_plan__init(message);
  message->version = plan->version;
  message->map_epoch = map->epoch;
  message->runs = (uint64_t *)(message + 1);
  for (uint32_t shard = 0; shard < map->shard_count; shard++) {
    uint64_t *run = message->runs + message->n_runs;
    write_run(run, map->servers[shard], plan->followers[shard]);
    if (shard && memcmp(run + 1, run + 1 - PLAN_RUN, (PLAN_RUN - 1) * sizeof *run) == 0)
      run[-PLAN_RUN]++;
    else
      message->n_runs += PLAN_RUN;
  }
  return message;
}

static bool fill_map(struct shard_map *map, const Ctl__ShardMap *message) {
  uint32_t shard = 0;
  for (size_t i = 0; i < message->n_runs; i += MAP_RUN) {
    uint32_t length = message->runs[i], owner = message->runs[i + 1];
    if (length > map->shard_count - shard || owner >= map->server_count)
      return false;
    while (length--)
      map->servers[shard++] = owner;
  }
  map->epoch = message->epoch;
  for (uint32_t rank = 0; rank < map->server_count; rank++)
    if ((map->ranks[rank].oldest_epoch = message->oldest_epochs[rank]) > map->epoch)
      return false;
  shard_map_count(map);
  return shard == map->shard_count;
}

pslite_status shard_messages_read_map(const Ctl__ShardMap *message, const struct shard_map *known,
                                      uint32_t server_count, struct shard_map **result,
                                      struct error *error) {
  size_t ranks = message->n_oldest_epochs;
  if (message->n_runs % MAP_RUN == 0 && message->epoch <= INT64_MAX && ranks &&
      ranks >= known->shard_count / SHARDS_PER_SERVER && ranks <= server_count) {
    *result = shard_map_allocate(known->shard_count, (uint32_t)ranks);
    if (!*result)
      return FAIL(error, PSLITE_NO_MEMORY, "no memory for a map of %u shards", known->shard_count);
    if (fill_map(*result, message))
      return PSLITE_OK;
    free(*result);
  }
  return FAIL(error, PSLITE_PROTOCOL, "the map of the shards is malformed");
}

static bool read_followers(const uint64_t run[PLAN_RUN], uint64_t version, uint32_t server_count,
                           struct follower *followers) {
  for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
    uint64_t code = run[2 + 2 * i], since = run[3 + 2 * i], rank = code / 2 - 1;
    followers[i] = (struct follower){.server = NO_SERVER};
    if (code && (rank >= server_count || rank == run[1] || !since || since > version ||
                 (i && rank == followers[0].server)))
      return false;
    if (code)
      followers[i] = (struct follower){(uint32_t)rank, code % 2, since};
  }
  return true;
}

static bool fill_plan(struct shard_plan *plan, const Ctl__ShardPlan *message,
                      uint32_t server_count) {
  uint32_t shard = 0;
  for (size_t at = 0; at < message->n_runs; at += PLAN_RUN) {
    const uint64_t *run = message->runs + at;
    struct follower followers[MAX_FOLLOWERS];
    if (run[0] > plan->map->shard_count - shard ||
        !read_followers(run, plan->version, server_count, followers))
      return false;
    for (uint32_t end = shard + (uint32_t)run[0]; shard < end; shard++)
      for (size_t i = 0; i < MAX_FOLLOWERS; i++)
        plan->followers[shard][i] = plan->map->servers[shard] == run[1]
                                        ? followers[i]
                                        : (struct follower){.server = NO_SERVER};
  }
  return shard == plan->map->shard_count;
}

pslite_status shard_messages_read_plan(const Ctl__ShardPlan *message, const struct shard_map *known,
                                       uint32_t server_count, struct shard_plan **result,
                                       struct error *error) {
  struct shard_plan *plan = malloc(sizeof *plan + known->shard_count * sizeof *plan->followers);
  if (!plan)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a plan of %u shards", known->shard_count);
  *plan = (struct shard_plan){.version = message->version, .map = known};
  if (message->n_runs % PLAN_RUN || !plan->version || plan->version > INT64_MAX ||
      !fill_plan(plan, message, server_count)) {
    free(plan);
    return FAIL(error, PSLITE_PROTOCOL, "the plan for the shards is malformed");
  }
  *result = plan;
  return PSLITE_OK;
}
