/* Carries the planner's decisions out. It publishes the map to every node and the plan to the
 * servers, seals the givers once their copies are complete, and handles the servers' reports. */
#include "control/scheduler/job.h"

#include "control/protocol/shard_messages.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEAL_TIMEOUT (2 * SECOND)
#define FIRST_RETRY_DELAY (200 * MILLISECOND)
#define LONGEST_RETRY_DELAY (30 * SECOND)
#define CUT_WAIT (300 * MILLISECOND) /* from a broken link to the reports of its cause */
#define MOST_TRIES 6 /* for a drain or a join; missing replicas are tried for ever */
#define MOST_LISTED_RUNS 8

/* ---- What rules moves out ---- */

pslite_status moves_check_placement(const struct scheduler *scheduler, struct error *error) {
  if (!*scheduler->moves.fixed_placement)
    return PSLITE_OK;
  return FAIL(error, PSLITE_REFUSED,
              "shards cannot move in this job, because a worker uses the placement \"%s\".\n"
              "  Place the keys by hash, which is the default, or start the job with one server.",
              scheduler->moves.fixed_placement);
}

pslite_status moves_check_threads(const struct scheduler *scheduler,
                                  const struct member_record *server, struct error *error) {
  for (uint32_t index = 1; index < scheduler->record_count; index++) {
    const struct node_info *other = &scheduler->records[index]->node;
    if ((other->roles & server->node.roles & PSLITE_SERVER) && !other->lost &&
        other->threads != server->node.threads)
      return FAIL(error, PSLITE_REFUSED,
                  "it has PSLITE_THREADS=%u, and %s has %u.\n"
                  "  Servers that pass shards to each other need the same PSLITE_THREADS.",
                  server->node.threads, node_info_name(other).text, other->threads);
  }
  return PSLITE_OK;
}

static bool is_moving(const struct planner *planner) {
  for (uint32_t rank = 0; rank < planner->map->server_count; rank++)
    if (planner->servers[rank].is_giving)
      return true;
  return false;
}

pslite_status moves_accept_placement(struct scheduler *scheduler, const char *placement,
                                     struct error *error) {
  struct moves *moves = &scheduler->moves;
  if (scheduler->settings->server_count < 2 || strcmp(placement, MOVABLE_PLACEMENT) == 0)
    return PSLITE_OK;
  if (moves->planner.replicas > 1 || moves->planner.map->epoch || is_moving(&moves->planner))
    return FAIL(error, PSLITE_INVALID,
                "the placement \"%s\" cannot be used, because this job %s. Place the keys by hash, "
                "which is the default, or start the job with one server",
                placement,
                moves->planner.replicas > 1 ? "has replicas (PSLITE_REPLICAS)"
                                            : "moves shards between its servers");
  (void)snprintf(moves->fixed_placement, sizeof moves->fixed_placement, "%s", placement);
  return PSLITE_OK;
}

/* ---- Publishing ---- */

static struct packet *encode_plan(const struct scheduler *scheduler) {
  const struct planner *planner = &scheduler->moves.planner;
  Ctl__ShardPlan *message = shard_messages_write_plan(planner->plan, planner->map);
  uint32_t *sealed = calloc(planner->map->server_count + 1, sizeof *sealed);
  struct packet *packet = NULL;
  if (message && sealed) {
    message->members_epoch = scheduler->epoch;
    message->sealed = sealed;
    for (uint32_t rank = 0; rank < planner->map->server_count; rank++)
      if (scheduler->moves.seal_version && planner->servers[rank].is_giving)
        sealed[message->n_sealed++] = rank;
    packet = codec_encode(TO_NODE(PLAN, plan, message));
  }
  free(sealed);
  free(message);
  return packet;
}

static void renew_plan(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  moves->planner.plan->version++;
  moves->is_plan_due = moves->has_news = false;
  codec_free(moves->plan);
  moves->plan = encode_plan(scheduler);
}

void moves_introduce(struct scheduler *scheduler, struct member_record *record) {
  if ((record->node.roles & PSLITE_SERVER) && scheduler->moves.planner.plan->version)
    job_send_packet(scheduler, record, scheduler->moves.plan);
}

static void publish_plan(struct scheduler *scheduler) {
  renew_plan(scheduler);
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    moves_introduce(scheduler, scheduler->servers.holders[rank]);
}

/* Without memory for the map, the nodes could not go on. */
static void publish_map(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  moves->next_epoch = moves->planner.map->epoch + 1;
  moves->changed_at = scheduler->awake_time;
  moves->is_plan_due = true;
  job_forget_rosters(scheduler);
  Ctl__ShardMap *message = shard_messages_write_map(moves->planner.map);
  if (message)
    job_broadcast(scheduler, EVERY_ROLE | PSLITE_GUEST, TO_NODE(MAP, map, message));
  else
    scheduler_leave(scheduler, "it ran out of memory");
  free(message);
}

/* ---- Steps ---- */

static void describe_servers(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    struct member_record *record = scheduler->servers.holders[rank];
    struct planner_server *server = &moves->planner.servers[rank];
    if (record->progress.retry_at <= scheduler->awake_time)
      record->progress.retry_at = 0;
    server->use = !record->connection            ? USE_NONE
                  : record->progress.is_draining ? USE_DRAINING
                                                 : USE_ACTIVE;
    server->is_paused = record->progress.retry_at || record->progress.missed.cause.status ||
                        *moves->fixed_placement;
    server->host = record->own_host_id;
  }
}

static void warn_of_single_server(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  int present = 0;
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    present += !scheduler->servers.holders[rank]->node.lost;
  bool lacks_server = moves->planner.replicas > 1 && present == 1;
  if (lacks_server && !moves->has_warned)
    log_write(scheduler->log, PSLITE_LOG_WARNING,
              "PSLITE_REPLICAS is 2, but the job has only one server, so no key has a replica.\n"
              "  The job continues, and makes replicas when a server joins: pslite serve --join");
  moves->has_warned = lacks_server;
}

void moves_start(struct scheduler *scheduler) {
  if (scheduler->moves.planner.replicas < 2)
    return;
  describe_servers(scheduler);
  planner_place_first_replicas(&scheduler->moves.planner);
  renew_plan(scheduler);
  warn_of_single_server(scheduler);
}

/* Whether there is a move, and each of its givers has copied its shards, or has also sealed them.
 */
static bool are_givers_ready(const struct scheduler *scheduler, bool must_have_sealed) {
  const struct planner *planner = &scheduler->moves.planner;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    const struct planner_server *server = &planner->servers[rank];
    if (server->is_giving &&
        (server->is_copying || scheduler->servers.holders[rank]->progress.missed.cause.status ||
         (must_have_sealed && !scheduler->servers.holders[rank]->progress.has_sealed)))
      return false;
  }
  return is_moving(planner);
}

static void seal(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  moves->seal_version = moves->planner.plan->version + 1;
  moves->sealed_at = scheduler->awake_time;
  moves->is_plan_due = true;
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    scheduler->servers.holders[rank]->progress.has_sealed = false;
}

static void forget_failures(struct server_progress *progress) {
  progress->failures = 0;
  progress->retry_at = 0;
  failure_clear(&progress->refusal);
}

void moves_forget_failures(struct scheduler *scheduler) {
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    forget_failures(&scheduler->servers.holders[rank]->progress);
}

static void hand_over(struct scheduler *scheduler) {
  struct planner *planner = &scheduler->moves.planner;
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    if (planner->servers[rank].is_giving)
      forget_failures(&scheduler->servers.holders[rank]->progress);
  planner_hand_over(planner, scheduler->moves.next_epoch);
  log_write(scheduler->log, PSLITE_LOG_INFO, "shards have moved: %u servers own them in epoch %llu",
            planner->map->owner_count, (unsigned long long)planner->map->epoch);
  publish_map(scheduler);
}

/* News that no server waits for is published when the last copy ends, so that the reports of many
 * owners lead to one plan. */
void moves_review(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  struct planner *planner = &moves->planner;
  if (scheduler->phase != JOB_RUNNING || moves->is_held)
    return;
  describe_servers(scheduler);
  if (moves->seal_version && are_givers_ready(scheduler, true))
    hand_over(scheduler);
  if (!is_moving(planner))
    moves->seal_version = 0;
  moves->has_news |= planner_tidy(planner);
  moves->is_plan_due |= planner_advance(planner);
  if (!moves->seal_version && are_givers_ready(scheduler, false))
    seal(scheduler);
  bool is_copying = false;
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    is_copying |= planner->servers[rank].is_copying;
  if (moves->is_plan_due || (moves->has_news && !is_copying))
    publish_plan(scheduler);
  warn_of_single_server(scheduler);
  drains_review(scheduler);
}

/* ---- Failures ---- */

static bool is_empty_joiner(const struct scheduler *scheduler, const struct member_record *record) {
  return record->connection && record->node.is_added && !job_owned_shards(scheduler, record);
}

/* Returns a server that has joined in vain if `owner` cannot pass shards to `follower`, or NULL. */
static struct member_record *find_joiner(const struct scheduler *scheduler,
                                         const struct member_record *owner, uint32_t follower) {
  for (uint32_t rank = 0; rank < (uint32_t)scheduler->servers.count; rank++) {
    struct member_record *record = scheduler->servers.holders[rank];
    if (is_empty_joiner(scheduler, record) &&
        (follower == NO_SERVER ? planner_holds_copy(&scheduler->moves.planner, rank,
                                                    (uint32_t)owner->node.server_rank)
                               : rank == follower))
      return record;
  }
  return NULL;
}

/* Takes an owner out of the move, and pauses it. If more tries will not help, the join or the drain
 * that needs it fails. Call moves_review afterwards. */
static void pause_owner(struct scheduler *scheduler, struct member_record *owner, uint32_t follower,
                        bool is_final, const char *reason) {
  struct server_progress *progress = &owner->progress;
  struct member_record *joiner = find_joiner(scheduler, owner, follower);
  struct error cause = {0};
  error_set(&cause, "%s could not pass its shards on: %s", node_info_name(&owner->node).text,
            reason);
  int64_t delay = FIRST_RETRY_DELAY << min_size(progress->failures++, 2 * (size_t)MOST_TRIES);
  progress->retry_at =
      is_final ? NEVER : scheduler->awake_time + clock_earlier(delay, LONGEST_RETRY_DELAY);
  bool gives_up = is_final || progress->failures >= MOST_TRIES;
  log_write(scheduler->log, gives_up ? PSLITE_LOG_WARNING : PSLITE_LOG_INFO, "%s", cause.text);
  (void)planner_withdraw(&scheduler->moves.planner, (uint32_t)owner->node.server_rank);
  scheduler->moves.is_plan_due = true;
  if (gives_up && joiner)
    liveness_lose(scheduler, joiner, "it cannot be given any shard. %s", cause.text);
  else if (gives_up)
    failure_record(&progress->refusal, PSLITE_REFUSED, cause.text);
}

/* A refusal counts only if it concerns a copy or a seal that is still asked for. */
static void on_refusal(struct scheduler *scheduler, struct member_record *owner,
                       const Ctl__ShardReport *report, const char *reason) {
  struct planner *planner = &scheduler->moves.planner;
  uint32_t rank = (uint32_t)owner->node.server_rank;
  if (!planner_is_asked(planner, rank, report->version) &&
      !(planner->servers[rank].is_giving && scheduler->moves.seal_version &&
        report->version >= scheduler->moves.seal_version))
    return;
  pause_owner(scheduler, owner, report->follower, true, reason);
  scheduler->moves.is_plan_due |= planner_drop_incomplete(planner, rank, report->version);
}

static void drop_failed_follower(struct scheduler *scheduler, struct member_record *owner) {
  struct missed_change missed = owner->progress.missed;
  owner->progress.missed = (struct missed_change){0};
  if (missed.cause.status &&
      planner_drop(&scheduler->moves.planner, (uint32_t)owner->node.server_rank, missed.follower,
                   missed.version))
    pause_owner(scheduler, owner, missed.follower, false, failure_message(&missed.cause));
  scheduler->moves.is_plan_due |= missed.cause.status != PSLITE_OK;
  failure_clear(&missed.cause);
}

/* The owner holds its answers back, so a replica that has missed a change can still take over. It
 * is kept for a moment, in case it is the owner that is cut off. */
static void on_follower_failure(struct scheduler *scheduler, struct member_record *owner,
                                const Ctl__ShardReport *report, const char *reason) {
  const struct planner *planner = &scheduler->moves.planner;
  struct missed_change *missed = &owner->progress.missed;
  drop_failed_follower(scheduler, owner);
  *missed = (struct missed_change){{0}, report->follower, report->version, scheduler->awake_time};
  failure_record(&missed->cause, PSLITE_PEER_LOST, reason);
  if (planner->replicas < 2 ||
      !planner_holds_replica(planner, report->follower, (uint32_t)owner->node.server_rank))
    drop_failed_follower(scheduler, owner);
}

bool moves_on_report(struct scheduler *scheduler, struct member_record *server,
                     const Ctl__ShardReport *report) {
  struct moves *moves = &scheduler->moves;
  struct planner *planner = &moves->planner;
  uint32_t rank = (uint32_t)server->node.server_rank;
  if (!(server->node.roles & PSLITE_SERVER) || report->kind > REPORT_CHANGED ||
      report->version > planner->plan->version)
    return false;
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, report->text, strlen(report->text));
  if (report->kind == REPORT_COPIED && planner_set_copied(planner, rank, report->version)) {
    moves->has_news = true;
    if (!planner->servers[rank].is_giving)
      forget_failures(&server->progress);
  } else if (report->kind == REPORT_SEALED) {
    server->progress.has_sealed |= moves->seal_version && report->version >= moves->seal_version;
  } else if (report->kind == REPORT_FOLLOWER_FAILED && report->follower < ANY_SERVER) {
    on_follower_failure(scheduler, server, report, reason);
  } else if (report->kind == REPORT_REFUSED) {
    on_refusal(scheduler, server, report, reason);
  } else if (report->kind == REPORT_CHANGED &&
             planner_drop(planner, rank, ANY_SERVER, report->version)) {
    (void)planner_withdraw(planner, rank);
    moves->is_plan_due = true;
  }
  moves_review(scheduler);
  return true;
}

void moves_tick(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  if (scheduler->phase != JOB_RUNNING || !moves->planner.plan->version)
    return;
  bool is_overdue = moves->seal_version && scheduler->awake_time - moves->sealed_at >= SEAL_TIMEOUT;
  uint64_t seal_version = moves->seal_version;
  moves->is_plan_due |= moves->has_news;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    struct member_record *server = scheduler->servers.holders[rank];
    if (server->progress.missed.cause.status &&
        scheduler->awake_time - server->progress.missed.reported_at >= CUT_WAIT &&
        !disputes_await_evidence(scheduler, server))
      drop_failed_follower(scheduler, server);
    if (is_overdue && moves->seal_version == seal_version &&
        moves->planner.servers[rank].is_giving && !server->progress.has_sealed)
      pause_owner(scheduler, server, NO_SERVER, false,
                  "it did not come to rest within 2 s. A handler, a save or a load may be "
                  "running there, or one of the servers may be frozen");
  }
  bool is_due = moves->is_plan_due;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    int64_t retry_at = scheduler->servers.holders[rank]->progress.retry_at;
    is_due |= retry_at && retry_at <= scheduler->awake_time;
  }
  if (is_due)
    moves_review(scheduler);
  else
    drains_review(scheduler);
}

/* ---- Losses ---- */

static void list_shards(const struct shard_map *map, uint32_t rank, struct error *message) {
  unsigned runs = 0;
  for (uint32_t first = 0, end = 0; first < map->shard_count; first = end) {
    while (end < map->shard_count && map->servers[end] == map->servers[first])
      end++;
    if (map->servers[first] != rank || runs++ > MOST_LISTED_RUNS)
      continue;
    if (runs > MOST_LISTED_RUNS)
      text_append(message->text, sizeof message->text, " and more");
    else
      text_append(message->text, sizeof message->text, "%s%u", runs > 1 ? ", " : "", first);
    if (runs <= MOST_LISTED_RUNS && end - first > 1)
      text_append(message->text, sizeof message->text, "-%u", end - 1);
  }
}

void moves_remove_server(struct scheduler *scheduler, struct member_record *server,
                         struct error *message) {
  struct moves *moves = &scheduler->moves;
  struct planner *planner = &moves->planner;
  uint32_t rank = (uint32_t)server->node.server_rank, owned = job_owned_shards(scheduler, server);
  for (int owner = 0; owner < scheduler->servers.count; owner++)
    if (scheduler->servers.holders[owner]->progress.missed.follower == rank)
      failure_clear(&scheduler->servers.holders[owner]->progress.missed.cause);
  describe_servers(scheduler);
  moves->is_plan_due |= planner_remove_server(planner, rank, moves->next_epoch);
  moves_forget_failures(scheduler);
  uint32_t lost = job_owned_shards(scheduler, server);
  if (lost < owned)
    publish_map(scheduler);
  if (lost && planner->plan->version) {
    text_append(message->text, sizeof message->text,
                "\n  It had the only complete copy of %u of the job's %u shards, whose values are "
                "lost: shards ",
                lost, planner->map->shard_count);
    list_shards(planner->map, rank, message);
    text_append(message->text, sizeof message->text, ".");
  } else if (!lost && !server->node.departed) {
    text_append(message->text, sizeof message->text, "\n  No value is lost: %s.",
                owned ? "other servers have taken its shards over" : "it owned no shard");
  }
}
