/* The part of the job's status that describes the shards. */
#include "control/scheduler/job.h"

#include "pslite/inspect.h"

#include <stdlib.h>

void shard_status_describe_server(const struct scheduler *scheduler,
                                  const struct member_record *server, Ctl__NodeStatus *status) {
  status->owned_shards = job_owned_shards(scheduler, server);
  status->followed_shards = scheduler->moves.planner.servers[server->node.server_rank].followed;
  if (server->progress.refusal.message && server->connection)
    status->copy_failure = server->progress.refusal.message;
  if (server->state == RECORD_VACANT)
    status->server_state = PSLITE_SERVER_VACANT;
  else if (server->progress.is_draining)
    status->server_state = PSLITE_SERVER_DRAINING;
  else if (!status->owned_shards && !server->node.lost)
    status->server_state = PSLITE_SERVER_JOINING;
}

/* Counts one shard. A giver has few takers, whose moves tend to be the latest in the list. */
static void add_move(Ctl__Status *status, Ctl__MoveStatus *moves, Ctl__MoveStatus move) {
  size_t index = status->n_moves;
  while (index && (moves[index - 1].from != move.from || moves[index - 1].to != move.to ||
                   moves[index - 1].makes_replicas != move.makes_replicas))
    index--;
  if (!index) {
    moves[status->n_moves] = move;
    status->moves[status->n_moves] = &moves[status->n_moves];
    index = ++status->n_moves;
  }
  moves[index - 1].shard_count++;
}

bool shard_status_describe_job(const struct scheduler *scheduler, Ctl__Status *status) {
  const struct planner *planner = &scheduler->moves.planner;
  status->map_epoch = planner->map->epoch;
  status->shard_count = planner->map->shard_count;
  status->replicas = (uint32_t)planner->replicas;
  if (scheduler->phase < JOB_LINKING)
    return true;
  for (int rank = 0; rank < scheduler->servers.count; rank++) {
    const struct member_record *server = scheduler->servers.holders[rank];
    if (server && server->node.lost)
      status->lost_shards += job_owned_shards(scheduler, server);
    else if (planner->replicas > 1)
      status->unreplicated_shards += planner->servers[rank].unreplicated;
  }
  size_t most = (size_t)status->shard_count * MAX_FOLLOWERS + 1;
  status->moves = calloc(most, sizeof(Ctl__MoveStatus *) + sizeof(Ctl__MoveStatus));
  for (uint32_t shard = 0; shard < status->shard_count && status->moves; shard++) {
    for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
      const struct follower *entry = &planner->plan->followers[shard][i];
      Ctl__MoveStatus move = CTL__MOVE_STATUS__INIT;
      move.from = planner->map->servers[shard];
      move.to = entry->server;
      move.makes_replicas = entry->server != planner->targets[shard];
      move.is_handing_over = !move.makes_replicas && scheduler->moves.seal_version;
      if (entry->server != NO_SERVER && !(move.makes_replicas && entry->is_complete))
        add_move(status, (Ctl__MoveStatus *)(status->moves + most), move);
    }
  }
  return status->moves != NULL;
}
