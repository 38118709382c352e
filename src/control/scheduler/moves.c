/* Carries the planner's decisions out. It seals the givers once their copies are complete, hands
 * the shards over, and handles the servers' reports. */
#include "control/scheduler/job.h"

#include <string.h>

#define SEAL_TIMEOUT (2 * SECOND)
#define FIRST_RETRY_DELAY (200 * MILLISECOND)
#define LONGEST_RETRY_DELAY (30 * SECOND)
#define CUT_WAIT (300 * MILLISECOND) /* from a broken link to the reports of its cause */
#define MOST_TRIES 6 /* for a drain or a join; missing replicas are tried for ever */

/* ---- Steps ---- */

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
  return planner_is_moving(planner);
}

static void seal(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  moves->seal_version = moves->planner.plan->version + 1;
  moves->sealed_at = scheduler->awake_time;
  moves->is_plan_due = true;
}

static void hand_over(struct scheduler *scheduler) {
  struct planner *planner = &scheduler->moves.planner;
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    if (planner->servers[rank].is_giving)
      plans_forget_failures(&scheduler->servers.holders[rank]->progress);
  planner_hand_over(planner, scheduler->moves.next_epoch);
  log_write(scheduler->log, PSLITE_LOG_INFO, "shards have moved: %u servers own them in epoch %llu",
            planner->map->owner_count, (unsigned long long)planner->map->epoch);
  plans_publish_map(scheduler);
}

/* News that no server waits for is published when the last copy ends, so that the reports of many
 * owners lead to one plan. */
void moves_review(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  struct planner *planner = &moves->planner;
  moves->is_review_due = false;
  if (scheduler->phase != JOB_RUNNING)
    return;
  plans_describe_servers(scheduler);
  if (moves->seal_version && are_givers_ready(scheduler, true))
    hand_over(scheduler);
  if (!planner_is_moving(planner))
    moves->seal_version = 0;
  moves->has_news |= planner_tidy(planner);
  moves->is_plan_due |= planner_advance(planner);
  if (!moves->seal_version && are_givers_ready(scheduler, false))
    seal(scheduler);
  bool is_copying = false;
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    is_copying |= planner->servers[rank].is_copying;
  if (moves->is_plan_due || (moves->has_news && (!is_copying || moves->awaits_witness)))
    plans_publish_plan(scheduler);
  plans_review_witnesses(scheduler);
  plans_warn_of_single_server(scheduler);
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
 * that needs it fails. */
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

/* Acts on a report of a failed follower, and empties it. */
static void drop_failed_follower(struct scheduler *scheduler, struct member_record *owner,
                                 struct missed_change *report) {
  struct missed_change missed = *report;
  *report = (struct missed_change){0};
  if (missed.cause.status &&
      planner_drop(&scheduler->moves.planner, (uint32_t)owner->node.server_rank, missed.follower,
                   missed.version))
    pause_owner(scheduler, owner, missed.follower, false, failure_message(&missed.cause));
  scheduler->moves.is_plan_due |= missed.cause.status != PSLITE_OK;
  failure_clear(&missed.cause);
}

/* The owner holds its answers back, so a replica that has missed a change can still take over. It
 * is kept for a moment, in case it is the owner that is cut off. Such an owner also reports its
 * other followers, and repeats its reports after each plan. Neither shortens that moment. */
static void on_follower_failure(struct scheduler *scheduler, struct member_record *owner,
                                const Ctl__ShardReport *report, const char *reason) {
  const struct planner *planner = &scheduler->moves.planner;
  struct missed_change *kept = &owner->progress.missed;
  if (kept->cause.status && kept->follower == report->follower) {
    kept->version = report->version;
    return;
  }
  struct missed_change missed = {{0}, report->follower, report->version, scheduler->awake_time};
  failure_record(&missed.cause, PSLITE_PEER_LOST, reason);
  if (planner->replicas > 1 &&
      planner_holds_replica(planner, report->follower, (uint32_t)owner->node.server_rank)) {
    drop_failed_follower(scheduler, owner, kept);
    *kept = missed;
  } else {
    drop_failed_follower(scheduler, owner, &missed);
  }
}

bool moves_on_report(struct scheduler *scheduler, struct member_record *server,
                     const Ctl__ShardReport *report) {
  struct moves *moves = &scheduler->moves;
  struct planner *planner = &moves->planner;
  uint32_t rank = (uint32_t)server->node.server_rank;
  if (!(server->node.roles & PSLITE_SERVER) || report->kind > REPORT_RECOVERED ||
      report->version > planner->plan->version)
    return false;
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, report->text, strlen(report->text));
  if (report->kind == REPORT_COPIED && planner_set_copied(planner, rank, report->version)) {
    moves->has_news = true;
    if (!planner->servers[rank].is_giving)
      plans_forget_failures(&server->progress);
  } else if (report->kind == REPORT_SEALED) {
    server->progress.has_sealed |= moves->seal_version && report->version == planner->plan->version;
  } else if (report->kind == REPORT_FOLLOWER_FAILED && report->follower < ANY_SERVER) {
    on_follower_failure(scheduler, server, report, reason);
  } else if (report->kind == REPORT_REFUSED) {
    on_refusal(scheduler, server, report, reason);
  } else if (report->kind == REPORT_RECOVERED) {
    plans_forget_failures(&server->progress);
  } else if (report->kind == REPORT_CHANGED &&
             planner_drop(planner, rank, ANY_SERVER, report->version)) {
    (void)planner_withdraw(planner, rank);
    moves->is_plan_due = true;
  }
  moves->is_review_due = true;
  return true;
}

void moves_tick(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  if (scheduler->phase != JOB_RUNNING || !moves->planner.plan->version)
    return;
  bool is_overdue = moves->seal_version && scheduler->awake_time - moves->sealed_at >= SEAL_TIMEOUT;
  moves->is_plan_due |= moves->has_news;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    struct member_record *server = scheduler->servers.holders[rank];
    if (server->progress.missed.cause.status &&
        scheduler->awake_time - server->progress.missed.reported_at >= CUT_WAIT &&
        !disputes_await_evidence(scheduler, server))
      drop_failed_follower(scheduler, server, &server->progress.missed);
    if (is_overdue && moves->planner.servers[rank].is_giving && !server->progress.has_sealed)
      pause_owner(scheduler, server, NO_SERVER, false,
                  "it did not come to rest within 2 s. A handler, a save or a load may be "
                  "running there, or one of the servers may be frozen");
    moves->is_review_due |=
        server->progress.retry_at && server->progress.retry_at <= scheduler->awake_time;
  }
  moves->is_review_due |= moves->is_plan_due || moves->awaits_witness;
}
