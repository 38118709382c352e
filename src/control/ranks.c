/* Deals the ranks that nobody chose, by host, so that the same hosts get the same ranks on every
 * launch. Nodes of one host and role are told apart only by the order in which they came. */
#include "control/job.h"

#include <stdlib.h>
#include <string.h>

static int compare_places(const void *left, const void *right) {
  const struct place *a = *(struct place *const *)left;
  const struct place *b = *(struct place *const *)right;
  if (a->host_position != b->host_position)
    return a->host_position < b->host_position ? -1 : 1;
  int order = strverscmp(a->member.host, b->member.host);
  return order ? order : (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

static void give_equal_ranks(struct scheduler *scheduler) {
  struct ranks *servers = &scheduler->servers;
  struct ranks *workers = &scheduler->workers;
  int end = servers->count < workers->count ? servers->count : workers->count;
  int rank = 0;
  for (uint32_t index = 1; index < scheduler->place_count; index++) {
    struct place *place = scheduler->places[index];
    struct member *member = &place->member;
    if (member->roles != JOINT_ROLES || member->server_rank >= 0 || member->worker_rank >= 0)
      continue;
    while (rank < end && (servers->holders[rank] || workers->holders[rank]))
      rank++;
    if (rank == end)
      return;
    member->server_rank = member->worker_rank = rank;
    servers->holders[rank] = workers->holders[rank] = place;
  }
}

static void give_free_ranks(struct scheduler *scheduler, unsigned role) {
  struct ranks *ranks = job_ranks(scheduler, role);
  int rank = 0;
  for (uint32_t index = 1; index < scheduler->place_count; index++) {
    struct place *place = scheduler->places[index];
    int *own = role == PSLITE_SERVER ? &place->member.server_rank : &place->member.worker_rank;
    if (!(place->member.roles & role) || *own >= 0)
      continue;
    while (ranks->holders[rank])
      rank++;
    *own = rank;
    ranks->holders[rank] = place;
  }
}

void ranks_assign(struct scheduler *scheduler) {
  qsort(scheduler->places + 1, scheduler->place_count - 1, sizeof(struct place *), compare_places);
  for (uint32_t index = 1; index < scheduler->place_count; index++)
    scheduler->places[index]->index = index;
  give_equal_ranks(scheduler);
  give_free_ranks(scheduler, PSLITE_SERVER);
  give_free_ranks(scheduler, PSLITE_WORKER);
}
