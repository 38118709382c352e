/* What servers and workers cannot tell each other over their own links, and so send through the
 * scheduler: broken links, the placement of keys, and which workers have finished. */
#include "control/scheduler/job.h"

#include <stdlib.h>
#include <string.h>

/* A guest that a server has given up is of no more use. */
static void lose_guest(struct scheduler *scheduler, const struct member_record *server,
                       const Ctl__Cut *cut) {
  const struct guests *guests = &scheduler->guests;
  struct member_record *guest =
      (uint32_t)cut->rank < guests->slot_count ? guests->slots[cut->rank] : NULL;
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, cut->text, strlen(cut->text));
  if (guest && guest->node.incarnation == cut->incarnation)
    liveness_lose(scheduler, guest, "server %d has given it up: %s", server->node.server_rank,
                  reason);
}

/* Whether the scheduler must decide a cut, because one end awaits a verdict or would do so on
 * hearing of it. A worker that is finishing has no calls that could wait. */
static bool needs_verdict(const struct scheduler *scheduler, const struct member_record *server,
                          const struct member_record *client, const Ctl__Cut *cut) {
  return !cut->is_doubt &&
         !(client->node.roles == PSLITE_WORKER && client->state == RECORD_FINISHING) &&
         (cut->awaits_verdict || scheduler->moves.planner.replicas > 1 ||
          !job_owned_shards(scheduler, server));
}

bool notices_relay_cut(struct scheduler *scheduler, struct member_record *origin,
                       const Ctl__Cut *cut) {
  unsigned client_role = job_is_guest(origin) ? PSLITE_GUEST : PSLITE_WORKER;
  bool is_between_servers = cut->role == PSLITE_SERVER &&
                            (cut->is_between_servers || origin->node.roles == PSLITE_SERVER);
  unsigned origin_role =
      cut->role == PSLITE_SERVER && !is_between_servers ? client_role : PSLITE_SERVER;
  if (cut->rank < 0 || !(origin->node.roles & origin_role) || strlen(cut->text) >= MAX_REASON_SIZE)
    return false;
  if (cut->role == PSLITE_GUEST) {
    lose_guest(scheduler, origin, cut);
    return true;
  }
  if ((cut->role != PSLITE_SERVER && cut->role != PSLITE_WORKER) ||
      cut->rank >= job_ranks(scheduler, cut->role)->count)
    return false;
  struct member_record *other = job_ranks(scheduler, cut->role)->holders[cut->rank];
  if (!other->connection || other->node.incarnation != cut->incarnation)
    return true;
  /* The node has lost both its data link and its connection to the scheduler. It is gone, so the
   * scheduler does not wait for it to connect again. A guest's word does not count for that. */
  if (other->connection->is_disconnected && other != origin && !job_is_guest(origin)) {
    liveness_lose_connection(scheduler, other);
    return true;
  }
  bool is_about_server = cut->role == PSLITE_SERVER;
  if ((is_between_servers && !cut->is_doubt) ||
      needs_verdict(scheduler, is_about_server ? other : origin, is_about_server ? origin : other,
                    cut)) {
    disputes_open(scheduler, origin, other, cut);
    return true;
  }
  Ctl__Cut relayed = CTL__CUT__INIT;
  relayed.is_between_servers = is_between_servers;
  relayed.role = origin_role;
  relayed.rank =
      job_is_guest(origin) ? (int)origin->index : node_info_rank(&origin->node, origin_role);
  relayed.incarnation = origin->node.incarnation;
  relayed.text = cut->text;
  relayed.is_doubt = cut->is_doubt;
  relayed.link_index = cut->link_index;
  relayed.attempt = cut->attempt;
  job_send(scheduler, other, TO_NODE(CUT, cut, &relayed));
  return true;
}

/* A guest's declaration is checked but not kept, so that it cannot make a worker's fail. */
bool notices_declare(struct scheduler *scheduler, struct member_record *worker,
                     const Ctl__Declaration *declaration) {
  if (!(worker->node.roles & (PSLITE_WORKER | PSLITE_GUEST)) ||
      !text_is_word(declaration->placement, PLACEMENT_CAPACITY))
    return false;
  size_t known = scheduler->declarations.count;
  struct error refusal = {0};
  bool is_custom = strcmp(declaration->placement, CUSTOM_PLACEMENT) == 0;
  const struct declaration *first =
      is_custom ? NULL : declarations_find(&scheduler->declarations, declaration->app);
  bool is_refused =
      !first && move_rules_accept_placement(scheduler, declaration->placement, &refusal);
  Ctl__Declaration answer = CTL__DECLARATION__INIT;
  answer.app = declaration->app;
  answer.refusal = refusal.text;
  if (job_is_guest(worker) || is_custom || is_refused)
    answer.placement = declaration->placement;
  else
    first = declarations_add(&scheduler->declarations, declaration->app, worker->node.worker_rank,
                             declaration->placement);
  if (first) {
    answer.placement = (char *)first->placement;
    answer.worker_rank = first->worker_rank;
  }
  if (scheduler->declarations.count > known)
    job_broadcast(scheduler, PSLITE_WORKER, TO_NODE(DECLARED, declared, &answer));
  job_send(scheduler, worker, TO_NODE(DECLARATION, declaration, &answer));
  return true;
}

/* Tells the servers which workers have finished since the last tick. A finishing worker makes no
 * more links, so a server whose link is down would not hear of it otherwise. If there is no memory
 * for the message, the next tick tries again. */
void notices_tell_finishers(struct scheduler *scheduler) {
  Ctl__Finishers finishers = CTL__FINISHERS__INIT;
  if (scheduler->phase == JOB_RUNNING && scheduler->has_new_finishers)
    finishers.ranks = calloc(scheduler->record_count, sizeof *finishers.ranks);
  if (!finishers.ranks)
    return;
  for (uint32_t index = 1; index < scheduler->record_count; index++) {
    struct node_info *node = &scheduler->records[index]->node;
    if (scheduler->records[index]->state == RECORD_FINISHING && node->worker_rank >= 0 &&
        !node->finished) {
      node->finished = true;
      finishers.ranks[finishers.n_ranks++] = node->worker_rank;
    }
  }
  scheduler->has_new_finishers = false;
  job_forget_rosters(scheduler);
  job_broadcast(scheduler, PSLITE_SERVER, TO_NODE(FINISHED, finished, &finishers));
  free(finishers.ranks);
}
