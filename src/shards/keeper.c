/* The keeper's life, and the steps that its owner calls. */
#include "shards/state.h"

#define TICK SECOND

/* A follower may take the start timeout to set its handlers, and never less than this to answer. */
#define LEAST_ANSWER_TIME (30 * SECOND)

/* ---- Beginning and ending ---- */

static void serve(struct guard *guard, struct served *served) {
  struct keeper *keeper = CONTAINER_OF(guard, struct keeper, guard);
  if (served->link->peer->role == PSLITE_SERVER)
    follower_serve(keeper, served);
  else
    owner_serve(keeper, served);
}

pslite_status keeper_create(const struct keeper_config *config, struct keeper **created,
                            struct error *error) {
  struct keeper *keeper = calloc(1, sizeof *keeper);
  if (!keeper)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the server's shards");
  const struct transport_config *shared = &config->server->config;
  keeper->guard = (struct guard){.service = {.client_role = PSLITE_SERVER,
                                             .options = {.app = FOLLOWER_APP},
                                             .open = {.head = {.type = WIRE_OPEN,
                                                               .flags = WIRE_ALL_APPS,
                                                               .id = FOLLOWER_APP}}},
                                 .check_change = follower_check,
                                 .serve = serve,
                                 .hold_answer = owner_hold_answer};
  keeper->config = *config;
  keeper->cluster = shared->cluster;
  keeper->memory = shared->memory;
  keeper->log = shared->log;
  keeper->lane_count = config->server->lane_count;
  keeper->drop_at = NEVER;
  for (unsigned lane = 0; lane < keeper->lane_count; lane++)
    keeper->lanes[lane].readers = HASH_TABLE_OF(struct stream_reader *);
  pthread_mutex_init(&keeper->lock, NULL);
  pthread_cond_init(&keeper->changed, NULL);
  list_init(&keeper->awaited);
  ledger_init(&keeper->ledger, 0);
  gate_set_guard(config->server, &keeper->guard);
  *created = keeper;
  return PSLITE_OK;
}

pslite_status keeper_start(struct keeper *keeper, int rank, struct error *error) {
  const struct shard_map *map = cluster_shard_map(keeper->cluster);
  uint32_t shard_count = map->shard_count;
  /* One allocation has three sets of bits, and then four arrays of flags. */
  keeper->owned = calloc(1, 3 * bits_size(shard_count) + 4 * (size_t)shard_count * sizeof(bool));
  if (!keeper->owned)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the server's shards");
  keeper->scratch_bits = keeper->owned + shard_count / 64;
  keeper->may_hold = (bool *)keeper->owned + 3 * bits_size(shard_count);
  keeper->copy.remaining = keeper->may_hold + 2 * (size_t)shard_count;
  keeper->copy.group = keeper->copy.remaining + shard_count;
  keeper->rank = (uint32_t)rank;
  keeper->shard_count = shard_count;
  keeper->has_replicas = cluster_replicas(keeper->cluster) > 1;
  ledger_init(&keeper->ledger, shard_count);
  plan_take_map(keeper, map);
  gate_use_guard(keeper->config.server, keeper->has_replicas);
  plan_set_gate(keeper, keeper->has_replicas || map->epoch);
  pthread_mutex_lock(&keeper->lock);
  keeper->is_started = true;
  if (keeper->next_plan)
    keeper_wake(keeper);
  pthread_mutex_unlock(&keeper->lock);
  return PSLITE_OK;
}

void keeper_stop(struct keeper *keeper) {
  copy_abandon(keeper);
  pthread_mutex_lock(&keeper->lock);
  keeper->is_stopped = true;
  pthread_cond_broadcast(&keeper->changed);
  pthread_mutex_unlock(&keeper->lock);
}

void keeper_close(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  keeper->is_closed = true;
  streams_unlock_and_answer(keeper);
}

void keeper_destroy(struct keeper *keeper) {
  if (!keeper)
    return;
  follower_free(keeper);
  streams_free(keeper);
  ledger_clear(&keeper->ledger);
  free(keeper->plan);
  free(keeper->next_plan);
  free(keeper->owned);
  pthread_cond_destroy(&keeper->changed);
  pthread_mutex_destroy(&keeper->lock);
  free(keeper);
}

/* ---- Sources ---- */

void keeper_add_source(struct keeper *keeper, struct source *source) {
  source->change_lock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
  source->next_kept = atomic_load(&keeper->sources);
  while (!atomic_compare_exchange_weak(&keeper->sources, &source->next_kept, source)) {
  }
  lanes_announce_news(keeper->config.server);
}

void keeper_set_table_maker(struct keeper *keeper, table_maker make, void *context) {
  keeper->maker_context = context;
  atomic_store(&keeper->make_table, make);
  lanes_announce_news(keeper->config.server);
}

/* ---- Reports ---- */

static void report_failures(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  for (struct stream *stream = keeper->streams; stream; stream = stream->next) {
    if (stream->failure.status == PSLITE_OK || stream->is_failure_reported)
      continue;
    stream->is_failure_reported = true;
    keeper_report(keeper, stream->has_missed_load ? REPORT_CHANGED : REPORT_FOLLOWER_FAILED,
                  keeper->plan->version, stream->rank, failure_message(&stream->failure));
    pthread_cond_broadcast(&keeper->changed);
  }
  pthread_mutex_unlock(&keeper->lock);
}

/* A restarted scheduler gives up the step that was under way, so only the failures matter. */
void keeper_repeat_reports(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  for (struct stream *stream = keeper->streams; stream; stream = stream->next)
    stream->is_failure_reported = false;
  if (keeper->plan)
    keeper_wake(keeper);
  pthread_mutex_unlock(&keeper->lock);
}

/* ---- Each second ---- */

static bool is_client_gone(void *context, uint64_t client) {
  struct cluster *cluster = context;
  int rank = (int)(client & INT32_MAX);
  if (client & CLIENT_IS_NAME)
    return false;
  if (rank >= cluster_count(cluster, PSLITE_WORKER))
    return !cluster_has_guest(cluster, rank);
  struct member worker = cluster_member(cluster, PSLITE_WORKER, rank);
  uint32_t incarnation = (uint32_t)((client & ~CLIENT_IS_NODE) >> 32);
  return incarnation < worker.incarnation ||
         (incarnation == worker.incarnation && worker.reported_state != MEMBER_ALIVE);
}

/* Under the lock. A scheduler that has finished will promote no follower, so none is needed. */
static void go_on_alone(struct keeper *keeper) {
  for (struct stream *stream = keeper->streams; stream; stream = stream->next)
    for (uint32_t shard = 0; shard < keeper->shard_count && stream->failure.status; shard++)
      if (bits_have(stream->bits, shard))
        stream_detach(keeper, stream, shard);
  plan_note_followers(keeper);
  keeper->seal = SEAL_NONE;
}

/* A scheduler that is lost may have made a plan that this server never got, so the server cannot
 * tell whether its shards are still its own. */
static void outlive_scheduler(struct keeper *keeper) {
  struct member scheduler = cluster_member(keeper->cluster, PSLITE_SCHEDULER, 0);
  if (scheduler.state == MEMBER_ALIVE)
    return;
  bool is_behind = gate_has_early_request(keeper->config.server);
  pthread_mutex_lock(&keeper->lock);
  keeper->has_scheduler_gone = true;
  if (scheduler.state == MEMBER_DEPARTED)
    go_on_alone(keeper);
  else if (keeper->seal != SEAL_REPORTED)
    keeper->seal = SEAL_NONE;
  if (keeper->seal == SEAL_REPORTED || keeper->failed_streams || (is_behind && !keeper->next_plan))
    keeper->config.resign(keeper->config.context,
                          "its shards were moving, or their replica had failed, and the job has no "
                          "scheduler to decide who owns them");
  pthread_cond_broadcast(&keeper->changed);
  streams_unlock_and_answer(keeper);
}

static void tick(struct keeper *keeper, int64_t now) {
  int64_t timeout = keeper->config.server->config.settings->start_timeout;
  keeper->next_tick = now + TICK;
  pthread_mutex_lock(&keeper->lock);
  keeper->deadline =
      timeout > NEVER - now - LEAST_ANSWER_TIME ? NEVER : now + timeout + LEAST_ANSWER_TIME;
  ledger_forget_clients(&keeper->ledger, is_client_gone, keeper->cluster);
  pthread_mutex_unlock(&keeper->lock);
  if (keeper->plan)
    outlive_scheduler(keeper);
}

static bool is_started(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  bool has_started = keeper->is_started;
  pthread_mutex_unlock(&keeper->lock);
  return has_started;
}

int64_t keeper_step(struct keeper *keeper) {
  if (!is_started(keeper))
    return NEVER;
  int64_t now = clock_now();
  if (now >= keeper->next_tick)
    tick(keeper, now);
  bool is_settled = plan_take_up_next(keeper) && seal_step(keeper);
  report_failures(keeper);
  return is_settled ? keeper->next_tick : now + KEEPER_POLL_TIME;
}

int64_t keeper_work(struct keeper *keeper) {
  if (!is_started(keeper))
    return NEVER;
  int64_t due_at = copy_work(keeper);
  return clock_earlier(due_at, cleanup_work(keeper));
}
