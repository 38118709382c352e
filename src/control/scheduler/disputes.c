/* A node that has given a peer up never talks to it again. If the job may be able to go on without
 * one of the two, the scheduler removes the one that costs less. It does so only when the other has
 * answered a ping, so that a dead or frozen node never costs a healthy one. */
#include "control/scheduler/job.h"

#include <stdlib.h>
#include <string.h>

/* What it costs the job to lose a node, from the least to the most. */
enum cost {
  COST_GUEST,
  COST_EMPTY_SERVER,
  COST_CUT_OFF_WORKER, /* a server has just been removed for it, and it cannot reach another */
  COST_COVERED_SERVER,
  COST_WORKER,
  COST_VALUES
};

struct dispute {
  struct list link;
  struct member_record *reporter;
  struct member_record *other;
  bool holds_calls; /* a worker or a guest cannot go on until the dispute ends */
  uint64_t ping;
  int64_t began_at; /* in awake time */
  char reason[MAX_REASON_SIZE];
};

static struct dispute *dispute_of(struct list *entry) {
  return CONTAINER_OF(entry, struct dispute, link);
}

static const struct planner_server *server_of(const struct scheduler *scheduler,
                                              const struct member_record *record) {
  return &scheduler->moves.planner.servers[record->node.server_rank];
}

static enum cost find_cost(const struct scheduler *scheduler, const struct dispute *dispute,
                           const struct member_record *record) {
  if (job_is_guest(record))
    return COST_GUEST;
  if ((record->node.roles & PSLITE_SERVER) && server_of(scheduler, record)->unreplicated)
    return COST_VALUES;
  if (record->node.roles & PSLITE_WORKER)
    return dispute->began_at < record->spared_until ? COST_CUT_OFF_WORKER : COST_WORKER;
  return job_owned_shards(scheduler, record) ? COST_COVERED_SERVER : COST_EMPTY_SERVER;
}

/* How long two equals wait for other nodes' reports to show which of them is cut off. Links to the
 * same node time out up to one interval between pings apart. */
static int64_t time_for_tie(const struct scheduler *scheduler) {
  return scheduler->settings->peer_timeout / PINGS_PER_TIMEOUT + 2 * LONGEST_TICK;
}

static int count_disputes(struct scheduler *scheduler, const struct member_record *record) {
  int count = 0;
  LIST_EACH (entry, &scheduler->disputes)
    count += dispute_of(entry)->reporter == record || dispute_of(entry)->other == record;
  return count;
}

bool disputes_await_evidence(struct scheduler *scheduler, const struct member_record *reporter) {
  LIST_EACH (entry, &scheduler->disputes)
    if (dispute_of(entry)->reporter == reporter &&
        scheduler->awake_time - dispute_of(entry)->began_at < time_for_tie(scheduler))
      return true;
  return false;
}

/* Whether each server that shares a shard with this one has answered. If one of them had died
 * unnoticed, this one would have the only copy. */
static bool are_partners_alive(struct scheduler *scheduler, const struct dispute *dispute,
                               const struct member_record *server) {
  const struct planner *planner = &scheduler->moves.planner;
  uint32_t own = (uint32_t)server->node.server_rank;
  bool are_alive = true;
  for (uint32_t rank = 0; rank < (uint32_t)scheduler->servers.count; rank++)
    if (rank != own && scheduler->servers.holders[rank]->connection &&
        (planner_holds_replica(planner, rank, own) || planner_holds_replica(planner, own, rank)))
      are_alive &= job_has_answered(scheduler, scheduler->servers.holders[rank], dispute->ping);
  return are_alive;
}

/* Returns the node to remove now, or NULL. Two servers that both have the only copy of a shard stay
 * until one of them has none. A worker waits a while for a server that is making its replicas. */
static struct member_record *find_loser(struct scheduler *scheduler,
                                        const struct dispute *dispute) {
  enum cost reporter_cost = find_cost(scheduler, dispute, dispute->reporter);
  enum cost other_cost = find_cost(scheduler, dispute, dispute->other);
  int lead = reporter_cost == other_cost ? count_disputes(scheduler, dispute->reporter) -
                                               count_disputes(scheduler, dispute->other)
                                         : (int)other_cost - (int)reporter_cost;
  bool removes_reporter = lead > 0 || other_cost == COST_VALUES;
  struct member_record *kept = removes_reporter ? dispute->other : dispute->reporter;
  enum cost cost = removes_reporter ? reporter_cost : other_cost;
  int64_t waited = scheduler->awake_time - dispute->began_at;
  if (!job_has_answered(scheduler, kept, dispute->ping) ||
      (!lead && waited < time_for_tie(scheduler)) ||
      (cost >= COST_WORKER && !dispute->holds_calls) ||
      (cost >= COST_WORKER && (kept->node.roles & PSLITE_SERVER) &&
       server_of(scheduler, kept)->is_copying && waited < scheduler->settings->peer_timeout))
    return NULL;
  return removes_reporter ? dispute->reporter : dispute->other;
}

/* Returns whether it has removed a node, which frees this dispute and perhaps others. */
static bool review(struct scheduler *scheduler, struct dispute *dispute) {
  if (dispute->other->connection->is_disconnected && !job_is_guest(dispute->reporter)) {
    liveness_lose_connection(scheduler, dispute->other);
    return true;
  }
  struct member_record *loser = find_loser(scheduler, dispute);
  if (!loser ||
      ((loser->node.roles & PSLITE_SERVER) && !are_partners_alive(scheduler, dispute, loser)))
    return false;
  struct member_record *kept = loser == dispute->other ? dispute->reporter : dispute->other;
  if (job_owned_shards(scheduler, loser))
    kept->spared_until = scheduler->awake_time + scheduler->settings->peer_timeout / 2;
  liveness_lose(scheduler, loser, "it and %s cannot reach each other: %s",
                node_info_name(&kept->node).text, dispute->reason);
  return true;
}

void disputes_review(struct scheduler *scheduler) {
  struct list *disputes = &scheduler->disputes;
  for (struct list *entry = disputes->next; entry != disputes && scheduler->phase == JOB_RUNNING;)
    entry = review(scheduler, dispute_of(entry)) ? disputes->next : entry->next;
}

void disputes_open(struct scheduler *scheduler, struct member_record *reporter,
                   struct member_record *other, const Ctl__Cut *cut) {
  LIST_EACH (entry, &scheduler->disputes)
    if (dispute_of(entry)->reporter == reporter && dispute_of(entry)->other == other)
      return;
  struct dispute *dispute = malloc(sizeof *dispute);
  if (!dispute) {
    liveness_lose(scheduler, reporter, "the scheduler had no memory for its report of a lost link");
    return;
  }
  *dispute = (struct dispute){.reporter = reporter,
                              .other = other,
                              .holds_calls =
                                  cut->role == PSLITE_WORKER ||
                                  (cut->awaits_verdict && reporter->node.roles != PSLITE_SERVER),
                              .ping = ++scheduler->arrivals,
                              .began_at = scheduler->awake_time};
  text_escape_lines(dispute->reason, sizeof dispute->reason, cut->text, strlen(cut->text));
  list_append(&scheduler->disputes, &dispute->link);
  (void)review(scheduler, dispute);
}

void disputes_forget(struct scheduler *scheduler, const struct member_record *record) {
  LIST_EACH (entry, &scheduler->disputes) {
    struct dispute *dispute = dispute_of(entry);
    if (!record || dispute->reporter == record || dispute->other == record) {
      list_remove(entry);
      free(dispute);
    }
  }
}
