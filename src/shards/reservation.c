/* Lets a save or a load have the sources to itself. */
#include "shards/state.h"

bool keeper_reserve_sources(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  keeper->reserve_waiters++;
  while (!keeper->is_stopped && (keeper->is_working || keeper->is_reserved))
    pthread_cond_wait(&keeper->changed, &keeper->lock);
  keeper->reserve_waiters--;
  bool is_granted = keeper->is_stopped || keeper->seal == SEAL_NONE;
  keeper->is_reserved |= is_granted;
  if (!is_granted)
    keeper_wake(keeper); /* work may have stood back for this caller */
  pthread_mutex_unlock(&keeper->lock);
  return is_granted;
}

void keeper_release_sources(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  keeper->is_reserved = false;
  pthread_cond_broadcast(&keeper->changed);
  if (keeper->plan)
    keeper_wake(keeper);
  pthread_mutex_unlock(&keeper->lock);
}

bool keeper_holds_copies(struct keeper *keeper) {
  bool has_any = keeper->has_replicas;
  pthread_mutex_lock(&keeper->lock);
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    has_any |= keeper->may_hold[shard] && !bits_have(keeper->owned, shard);
  pthread_mutex_unlock(&keeper->lock);
  return has_any;
}

void keeper_note_recovery(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  keeper->has_recovered = true;
  if (keeper->plan)
    keeper_wake(keeper);
  pthread_mutex_unlock(&keeper->lock);
}

/* The first plan has followers that count as complete, so it must have been taken up. */
void keeper_note_load(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  while (keeper->has_replicas && !keeper->plan && !keeper->is_stopped)
    pthread_cond_wait(&keeper->changed, &keeper->lock);
  for (struct stream *stream = keeper->streams; stream; stream = stream->next) {
    stream->has_missed_load |= stream_is_live(stream);
    stream_fail(keeper, stream, "the owner's shards were loaded");
  }
  keeper->failures_at_load = keeper->failure_count;
  pthread_mutex_unlock(&keeper->lock);
  keeper_note_recovery(keeper);
}

bool keeper_note_first_load(struct keeper *keeper, const struct shard_map *map) {
  keeper_note_load(keeper);
  pthread_mutex_lock(&keeper->lock);
  bool is_current = keeper_map(keeper)->epoch == map->epoch;
  keeper->has_loaded_first |= is_current;
  pthread_mutex_unlock(&keeper->lock);
  return is_current;
}

static bool has_other_server(struct keeper *keeper) {
  for (int rank = 0; rank < cluster_count(keeper->cluster, PSLITE_SERVER); rank++)
    if ((uint32_t)rank != keeper->rank &&
        cluster_member(keeper->cluster, PSLITE_SERVER, rank).reported_state == MEMBER_ALIVE)
      return true;
  return false;
}

static bool lacks_replica(const struct keeper *keeper) {
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    bool has_replica = !bits_have(keeper->owned, shard);
    for (size_t i = 0; i < MAX_FOLLOWERS; i++)
      has_replica |= keeper->plan->followers[shard][i].server != NO_SERVER &&
                     keeper->plan->followers[shard][i].is_complete;
    if (!has_replica)
      return true;
  }
  return false;
}

/* After a copy has failed, the scheduler tries again by itself, and the load need not wait. */
static bool must_wait(struct keeper *keeper, bool awaits_copies) {
  if (!keeper->plan || keeper->has_scheduler_gone)
    return false;
  return keeper->failed_streams ||
         (awaits_copies && keeper->has_replicas &&
          keeper->failure_count == keeper->failures_at_load && lacks_replica(keeper) &&
          has_other_server(keeper) && !copy_awaits_serving(keeper));
}

pslite_status keeper_await_replicas(struct keeper *keeper, bool awaits_copies,
                                    struct error *error) {
  pthread_mutex_lock(&keeper->lock);
  while (!keeper->is_stopped && must_wait(keeper, awaits_copies))
    pthread_cond_wait(&keeper->changed, &keeper->lock);
  bool is_stopped = keeper->is_stopped;
  pthread_mutex_unlock(&keeper->lock);
  return is_stopped ? FAIL(error, PSLITE_FINISHED, "this server is leaving the job") : PSLITE_OK;
}
