/* What rules moves and replicas out: a placement other than by hash, and unequal threads. */
#include "control/scheduler/job.h"

#include <stdio.h>
#include <string.h>

pslite_status move_rules_check_placement(const struct scheduler *scheduler, struct error *error) {
  if (!*scheduler->moves.fixed_placement)
    return PSLITE_OK;
  return FAIL(error, PSLITE_REFUSED,
              "shards cannot move in this job, because a worker uses the placement \"%s\".\n"
              "  Place the keys by hash, which is the default, or start the job with one server.",
              scheduler->moves.fixed_placement);
}

pslite_status move_rules_check_threads(const struct scheduler *scheduler,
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

pslite_status move_rules_accept_placement(struct scheduler *scheduler, const char *placement,
                                          struct error *error) {
  struct moves *moves = &scheduler->moves;
  if (scheduler->settings->server_count < 2 || strcmp(placement, MOVABLE_PLACEMENT) == 0)
    return PSLITE_OK;
  if (moves->planner.replicas > 1 || moves->planner.map->epoch ||
      planner_is_moving(&moves->planner))
    return FAIL(error, PSLITE_INVALID,
                "the placement \"%s\" cannot be used, because this job %s. Place the keys by hash, "
                "which is the default, or start the job with one server",
                placement,
                moves->planner.replicas > 1 ? "has replicas (PSLITE_REPLICAS)"
                                            : "moves shards between its servers");
  (void)snprintf(moves->fixed_placement, sizeof moves->fixed_placement, "%s", placement);
  return PSLITE_OK;
}
