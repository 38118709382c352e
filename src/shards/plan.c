/* Takes up the scheduler's plans. */
#include "shards/state.h"

/* The messages that were on their way to a former follower get this long to arrive. */
#define DROP_DELAY SECOND
#define FIRST_PLAN 1

void plan_take_map(struct keeper *keeper, const struct shard_map *map) {
  memset(keeper->owned, 0, bits_size(keeper->shard_count));
  keeper->owned_count = 0;
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    if (map->servers[shard] != keeper->rank)
      continue;
    bits_add(keeper->owned, shard);
    keeper->owned_count++;
    keeper->may_hold[shard] = true;
  }
  atomic_store(&keeper->map, map);
}

static uint64_t oldest_epoch(const struct keeper *keeper, const struct shard_map *map) {
  return keeper->rank < map->server_count ? map->ranks[keeper->rank].oldest_epoch : 0;
}

void plan_set_gate(struct keeper *keeper, bool is_closed) {
  if (keeper->is_gate_closed != is_closed)
    (is_closed ? gate_close : gate_open)(keeper->config.server, CLOSED_FOR_PLAN);
  keeper->is_gate_closed = is_closed;
}

void keeper_take_plan(struct keeper *keeper, struct shard_plan *plan) {
  pthread_mutex_lock(&keeper->lock);
  free(keeper->next_plan);
  keeper->next_plan = plan;
  keeper_wake(keeper);
  pthread_mutex_unlock(&keeper->lock);
}

/* A follower that the scheduler knows to be complete stays attached under whatever `since`. */
static void detach_former_followers(struct keeper *keeper, struct stream *stream) {
  for (uint32_t shard = 0; shard < keeper->shard_count && stream->shard_count; shard++) {
    const struct follower *follower = plan_find_follower(keeper->plan, shard, stream->rank);
    if (bits_have(stream->bits, shard) &&
        (!bits_have(keeper->owned, shard) || !follower ||
         (!follower->is_complete && follower->since != stream->since[shard])))
      stream_detach(keeper, stream, shard);
  }
}

/* Those that are not attached yet belong to the first plan, or to shards that this server has just
 * been given. The gate is quiet in both cases. */
static void attach_complete_followers(struct keeper *keeper, uint32_t shard) {
  for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
    const struct follower *follower = &keeper->plan->followers[shard][i];
    keeper->may_hold[shard] |= follower->server == keeper->rank;
    if (follower->server == NO_SERVER || !follower->is_complete || !bits_have(keeper->owned, shard))
      continue;
    struct stream *stream = stream_get(keeper, follower->server);
    if (!stream) {
      keeper_lack_memory(keeper);
      return;
    }
    stream_restart_if_unused(keeper, stream);
    stream_attach(keeper, stream, shard, follower->since);
    bits_add(stream->copied, shard);
  }
}

void plan_note_followers(struct keeper *keeper) {
  bool has_followers = false;
  for (struct stream *stream = keeper->streams; stream; stream = stream->next)
    has_followers |= stream->shard_count > 0;
  atomic_store(&keeper->has_followers, has_followers);
  gate_use_guard(keeper->config.server, has_followers || keeper->has_replicas);
}

/* Under the lock. The scheduler may still count a seal that was reported for an earlier plan, so
 * that seal stays, and is reported again. */
static void switch_plan(struct keeper *keeper, struct shard_plan *plan) {
  bool keeps_seal = keeper->seal >= SEAL_FLUSHING && plan->map == keeper_map(keeper);
  free(keeper->plan);
  keeper->plan = plan;
  plan_take_map(keeper, plan->map);
  for (struct stream *stream = keeper->streams; stream; stream = stream->next) {
    detach_former_followers(keeper, stream);
    stream->is_failure_reported = false;
  }
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    attach_complete_followers(keeper, shard);
  plan_note_followers(keeper);
  keeper->seal = !plan->is_sealed ? SEAL_NONE : keeps_seal ? SEAL_FLUSHING : SEAL_WANTED;
  keeper->drop_at = clock_now() + DROP_DELAY;
  pthread_cond_broadcast(&keeper->changed);
  keeper_wake(keeper);
}

static bool needs_peers(const struct keeper *keeper, const struct shard_plan *plan) {
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    for (size_t i = 0; i < MAX_FOLLOWERS; i++)
      if (plan->map->servers[shard] == keeper->rank &&
          plan->followers[shard][i].server != NO_SERVER)
        return true;
  return false;
}

static bool open_peers(struct keeper *keeper) {
  struct transport *peers = NULL;
  struct error error;
  if (keeper->config.open_peers(keeper->config.context, &peers, &error) == PSLITE_OK) {
    atomic_store(&keeper->peers, peers);
    return true;
  }
  log_write(keeper->log, PSLITE_LOG_WARNING, "this server cannot reach the other servers: %s",
            error.text);
  keeper->config.resign(keeper->config.context, "it could not open links to the other servers");
  return false;
}

static void tell_handlers(struct keeper *keeper, const struct shard_map *map) {
  const struct server_transport *server = server_of(keeper->config.server);
  for (unsigned i = 0; i < atomic_load(&server->service_count); i++) {
    const struct service *service = server->services[i];
    if (service->sharding.map_changed)
      service->sharding.map_changed(service->options.context, map);
  }
}

/* Under the lock. A load ends the replicas of the job's first plan. So if one of those gives this
 * server a shard, its owner has not begun the load that this server has made. */
static bool gains_unloaded_shard(const struct keeper *keeper, const struct shard_map *map) {
  if (!keeper->has_loaded_first || !keeper->has_replicas)
    return false;
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    const struct follower *own = plan_find_follower(keeper->plan, shard, keeper->rank);
    if (map->servers[shard] == keeper->rank && own && own->since == FIRST_PLAN)
      return true;
  }
  return false;
}

/* Returns false if the gate must become quiet first. */
static bool take_up(struct keeper *keeper, struct shard_plan *plan) {
  const struct shard_map *map = plan->map;
  bool changes_map = map != atomic_load(&keeper->map);
  bool moves_gate = changes_map || (!keeper->plan && keeper->is_gate_closed);
  bool is_outdated = map->epoch < keeper_map(keeper)->epoch; /* it came before the server started */
  if (is_outdated || (!keeper->peers && needs_peers(keeper, plan) && !open_peers(keeper))) {
    free(plan);
    return true;
  }
  uint32_t app = 0;
  if (moves_gate) {
    plan_set_gate(keeper, true);
    if (!gate_is_quiet(keeper->config.server, false, &app))
      return false;
  }
  pthread_mutex_lock(&keeper->lock);
  if (gains_unloaded_shard(keeper, map)) {
    pthread_mutex_unlock(&keeper->lock);
    keeper->config.resign(keeper->config.context,
                          "it was given the shards of a server that had left before it loaded the "
                          "snapshot, so their values are missing.\n  Start the job again");
    free(plan);
    return true;
  }
  switch_plan(keeper, plan);
  bool stays_sealed = keeper->seal == SEAL_FLUSHING;
  streams_unlock_and_answer(keeper);
  if (changes_map)
    tell_handlers(keeper, map);
  if (moves_gate)
    gate_set_epochs(keeper->config.server, map->epoch, oldest_epoch(keeper, map));
  plan_set_gate(keeper, stays_sealed);
  return true;
}

bool plan_take_up_next(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  struct shard_plan *plan = keeper->next_plan;
  keeper->next_plan = NULL;
  pthread_mutex_unlock(&keeper->lock);
  if (!plan || take_up(keeper, plan))
    return true;
  pthread_mutex_lock(&keeper->lock);
  if (keeper->next_plan)
    free(plan);
  else
    keeper->next_plan = plan;
  pthread_mutex_unlock(&keeper->lock);
  return false;
}
