/* Publishes the map to every node and the plan to the servers, and keeps the planner's picture of
 * the servers up to date as they come and go.
 *
 * An owner that loses a complete follower goes on to complete pushes which that follower lacks. If
 * the owner and the scheduler then died as the only nodes that knew, a restarted scheduler would
 * make the follower the owner. So such an owner gets the plan only after a witness, which is
 * another member, has shown that it has the plan. */
#include "control/scheduler/job.h"

#include "control/protocol/shard_messages.h"

#include <stdlib.h>

#define MOST_LISTED_RUNS 8
#define WITNESSES_PER_ROLE 2 /* so many are asked, because one may be frozen */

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

static void send_plan(struct scheduler *scheduler, struct member_record *record) {
  if (record->plan_version == scheduler->moves.planner.plan->version)
    return;
  record->plan_version = scheduler->moves.planner.plan->version;
  record->plan_arrival = ++scheduler->arrivals;
  job_send_packet(scheduler, record, scheduler->moves.plan);
}

void plans_introduce(struct scheduler *scheduler, struct member_record *record) {
  if (record->node.roles & PSLITE_SERVER)
    send_plan(scheduler, record);
}

static bool needs_witness(const struct scheduler *scheduler, const struct member_record *record) {
  return (record->node.roles & PSLITE_SERVER) &&
         scheduler->moves.planner.servers[record->node.server_rank].has_lost_follower;
}

/* A sealed server may serve requests while it takes a new plan up, and then seals again. */
void plans_publish_plan(struct scheduler *scheduler) {
  renew_plan(scheduler);
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    struct member_record *server = scheduler->servers.holders[rank];
    server->progress.has_sealed = false;
    if (needs_witness(scheduler, server))
      scheduler->moves.awaits_witness = true;
    else
      send_plan(scheduler, server);
  }
}

/* Also returns true if no member could be one. */
static bool has_witness(struct scheduler *scheduler) {
  bool has_asked = false;
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    const struct ranks *ranks = job_ranks(scheduler, role);
    for (int rank = 0, asked = 0; rank < ranks->count && asked < WITNESSES_PER_ROLE; rank++) {
      struct member_record *record = ranks->holders[rank];
      if (!record->connection || needs_witness(scheduler, record))
        continue;
      send_plan(scheduler, record);
      if (job_has_answered(scheduler, record, record->plan_arrival))
        return true;
      has_asked = true;
      asked++;
    }
  }
  return !has_asked;
}

void plans_review_witnesses(struct scheduler *scheduler) {
  if (!scheduler->moves.awaits_witness || !has_witness(scheduler))
    return;
  scheduler->moves.awaits_witness = false;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    scheduler->moves.planner.servers[rank].has_lost_follower = false;
    send_plan(scheduler, scheduler->servers.holders[rank]);
  }
}

/* Without memory for the map, the nodes could not go on. */
void plans_publish_map(struct scheduler *scheduler) {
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

/* ---- The servers ---- */

/* A drain may give up replicas. So it waits for a sign of life from a server that stays, which
 * could otherwise have died unnoticed and need them. */
static bool may_drain(struct scheduler *scheduler, const struct member_record *server) {
  if (!server->progress.is_draining || scheduler->moves.planner.replicas < 2)
    return server->progress.is_draining;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    struct member_record *other = scheduler->servers.holders[rank];
    if (other->connection && !other->progress.is_draining &&
        job_has_answered(scheduler, other, server->progress.drain_arrival))
      return true;
  }
  return false;
}

void plans_describe_servers(struct scheduler *scheduler) {
  struct moves *moves = &scheduler->moves;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    struct member_record *record = scheduler->servers.holders[rank];
    struct planner_server *server = &moves->planner.servers[rank];
    if (record->progress.retry_at <= scheduler->awake_time)
      record->progress.retry_at = 0;
    server->use = !record->connection            ? USE_NONE
                  : may_drain(scheduler, record) ? USE_DRAINING
                                                 : USE_ACTIVE;
    server->is_paused = record->progress.retry_at || record->progress.missed.cause.status ||
                        *moves->fixed_placement;
    server->host = record->own_host_id;
  }
}

void plans_warn_of_single_server(struct scheduler *scheduler) {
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

void plans_start(struct scheduler *scheduler) {
  if (scheduler->moves.planner.replicas < 2)
    return;
  plans_describe_servers(scheduler);
  planner_place_first_replicas(&scheduler->moves.planner);
  renew_plan(scheduler);
  plans_warn_of_single_server(scheduler);
}

void plans_forget_failures(struct server_progress *progress) {
  progress->failures = 0;
  progress->retry_at = 0;
  failure_clear(&progress->refusal);
}

void plans_forget_all_failures(struct scheduler *scheduler) {
  for (int rank = 0; rank < scheduler->servers.count; rank++)
    plans_forget_failures(&scheduler->servers.holders[rank]->progress);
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

void plans_remove_server(struct scheduler *scheduler, struct member_record *server,
                         struct error *message) {
  struct moves *moves = &scheduler->moves;
  struct planner *planner = &moves->planner;
  uint32_t rank = (uint32_t)server->node.server_rank, owned = job_owned_shards(scheduler, server);
  for (int owner = 0; owner < scheduler->servers.count; owner++)
    if (scheduler->servers.holders[owner]->progress.missed.follower == rank)
      failure_clear(&scheduler->servers.holders[owner]->progress.missed.cause);
  plans_describe_servers(scheduler);
  moves->is_plan_due |= planner_remove_server(planner, rank, moves->next_epoch);
  plans_forget_all_failures(scheduler);
  uint32_t lost = job_owned_shards(scheduler, server);
  if (lost < owned)
    plans_publish_map(scheduler);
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
