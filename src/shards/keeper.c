/* Takes up the scheduler's plans, seals the server when a plan asks for that, and reports the
 * followers that have failed. */
#include "shards/state.h"

#include <inttypes.h>

#define TICK SECOND

/* The messages that were on their way to a former follower get this long to arrive. */
#define DROP_DELAY SECOND

/* A follower may take the start timeout to set its handlers, and never less than this to answer. */
#define LEAST_ANSWER_TIME (30 * SECOND)

/* A seal that takes this long is refused, because a handler is keeping a request. */
#define BUSY_SEAL_TIME (1500 * MILLISECOND)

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

/* Under the lock. */
static void take_map(struct keeper *keeper, const struct shard_map *map) {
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

static void set_gate(struct keeper *keeper, bool is_closed) {
  if (keeper->is_gate_closed != is_closed)
    (is_closed ? gate_close : gate_open)(keeper->config.server, CLOSED_FOR_PLAN);
  keeper->is_gate_closed = is_closed;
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
  take_map(keeper, map);
  gate_use_guard(keeper->config.server, keeper->has_replicas);
  set_gate(keeper, keeper->has_replicas || map->epoch);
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

/* ---- Taking up a plan ---- */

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

static void note_followers(struct keeper *keeper) {
  bool has_followers = false;
  for (struct stream *stream = keeper->streams; stream; stream = stream->next)
    has_followers |= stream->shard_count > 0;
  atomic_store(&keeper->has_followers, has_followers);
  gate_use_guard(keeper->config.server, has_followers || keeper->has_replicas);
}

/* Under the lock. */
static void switch_plan(struct keeper *keeper, struct shard_plan *plan) {
  free(keeper->plan);
  keeper->plan = plan;
  take_map(keeper, plan->map);
  for (struct stream *stream = keeper->streams; stream; stream = stream->next) {
    detach_former_followers(keeper, stream);
    stream->is_failure_reported = false;
  }
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    attach_complete_followers(keeper, shard);
  note_followers(keeper);
  keeper->seal = plan->is_sealed ? SEAL_WANTED : SEAL_NONE;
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
    set_gate(keeper, true);
    if (!gate_is_quiet(keeper->config.server, false, &app))
      return false;
  }
  pthread_mutex_lock(&keeper->lock);
  switch_plan(keeper, plan);
  streams_unlock_and_answer(keeper);
  if (changes_map)
    tell_handlers(keeper, map);
  if (moves_gate)
    gate_set_epochs(keeper->config.server, map->epoch, oldest_epoch(keeper, map));
  set_gate(keeper, false);
  return true;
}

/* Returns false if a plan is still waiting. */
static bool take_up_next_plan(struct keeper *keeper) {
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

/* ---- Sealing ---- */

static void refuse_seal(struct keeper *keeper, const char *reason) {
  keeper->seal = SEAL_NONE;
  keeper_report(keeper, REPORT_REFUSED, keeper->plan->version, NO_SERVER, reason);
  pthread_cond_broadcast(&keeper->changed);
}

/* Under the lock, which it releases meanwhile. Only a handler that keeps a request unanswered is
 * refused. One that is merely slow is left to the scheduler's deadline. */
static void flush(struct keeper *keeper) {
  uint32_t app = 0;
  pthread_mutex_unlock(&keeper->lock);
  set_gate(keeper, true);
  bool is_idle = gate_is_quiet(keeper->config.server, false, &app);
  bool is_quiet = is_idle && gate_is_quiet(keeper->config.server, true, &app);
  pthread_mutex_lock(&keeper->lock);
  struct error error;
  if (copy_check_handlers(keeper, &error) != PSLITE_OK) {
    refuse_seal(keeper, error.text);
  } else if (is_idle && !is_quiet && clock_now() - keeper->sealed_at > BUSY_SEAL_TIME) {
    error_set(&error,
              "the handler of application %" PRIu32
              " keeps requests unanswered, so its keys cannot move.\n  A handler whose shards move "
              "must answer each request without waiting for another",
              app);
    refuse_seal(keeper, error.text);
  } else if (is_quiet && streams_have_reached(keeper, keeper->last_number)) {
    keeper->seal = SEAL_REPORTED;
    keeper_report(keeper, REPORT_SEALED, keeper->plan->version, NO_SERVER, "");
  }
}

/* Returns false if the seal is under way. */
static bool seal(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  if (keeper->seal == SEAL_WANTED && !keeper->is_reserved) {
    keeper->seal = SEAL_FLUSHING;
    keeper->sealed_at = clock_now();
  }
  if (keeper->seal == SEAL_FLUSHING)
    flush(keeper);
  enum seal_state state = keeper->seal;
  pthread_mutex_unlock(&keeper->lock);
  if (state == SEAL_NONE && keeper->plan)
    set_gate(keeper, false);
  return state != SEAL_FLUSHING;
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
  note_followers(keeper);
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
  keeper->given_up_version = UINT64_MAX;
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
  bool is_settled = take_up_next_plan(keeper) && seal(keeper);
  report_failures(keeper);
  return is_settled ? keeper->next_tick : now + KEEPER_POLL_TIME;
}

int64_t keeper_work(struct keeper *keeper) {
  if (!is_started(keeper))
    return NEVER;
  int64_t due_at = copy_work(keeper);
  return clock_earlier(due_at, cleanup_work(keeper));
}
