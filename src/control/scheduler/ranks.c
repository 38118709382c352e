/* Gives out the ranks that no node asked for. They go in the order of the hosts, so that the same
 * hosts get the same ranks on every launch. Nodes with the same host and role are ranked in the
 * order in which they joined. */
#include "control/scheduler/job.h"

#include <stdlib.h>
#include <string.h>

static int compare_records(const void *left, const void *right) {
  const struct member_record *a = *(struct member_record *const *)left;
  const struct member_record *b = *(struct member_record *const *)right;
  if (a->host_position != b->host_position)
    return a->host_position < b->host_position ? -1 : 1;
  int order = strverscmp(a->node.host, b->node.host);
  return order ? order : (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

/* A joint node gets the same rank in both roles, as long as such a pair is free. */
static void give_equal_ranks(struct scheduler *scheduler) {
  struct ranks *servers = &scheduler->servers;
  struct ranks *workers = &scheduler->workers;
  int end = servers->count < workers->count ? servers->count : workers->count;
  int rank = 0;
  for (uint32_t index = 1; index < scheduler->record_count; index++) {
    struct member_record *record = scheduler->records[index];
    struct node_info *node = &record->node;
    if (node->roles != JOINT_ROLES || node->server_rank >= 0 || node->worker_rank >= 0)
      continue;
    while (rank < end && (servers->holders[rank] || workers->holders[rank]))
      rank++;
    if (rank == end)
      return;
    node->server_rank = node->worker_rank = rank;
    servers->holders[rank] = workers->holders[rank] = record;
  }
}

/* Gives free ranks to the records from `first` up to `end`. */
static void give_free_ranks(struct scheduler *scheduler, unsigned role, uint32_t first,
                            uint32_t end) {
  struct ranks *ranks = job_ranks(scheduler, role);
  int rank = 0;
  for (uint32_t index = first; index < end; index++) {
    struct member_record *record = scheduler->records[index];
    int *own = role == PSLITE_SERVER ? &record->node.server_rank : &record->node.worker_rank;
    if (!(record->node.roles & role) || *own >= 0)
      continue;
    while (ranks->holders[rank])
      rank++;
    *own = rank;
    ranks->holders[rank] = record;
  }
}

/* BytePS's mixed mode sends more keys to the lowest servers, whose hosts it expects to have no
 * worker. The records are sorted, so those of one host are adjacent. */
static void rank_servers_without_workers(struct scheduler *scheduler) {
  struct member_record **records = scheduler->records;
  for (uint32_t first = 1, end = 1; first < scheduler->record_count; first = end) {
    const char *host = records[first]->node.host;
    unsigned roles = 0;
    for (; end < scheduler->record_count && strcmp(records[end]->node.host, host) == 0; end++)
      roles |= records[end]->node.roles;
    if (!(roles & PSLITE_WORKER))
      give_free_ranks(scheduler, PSLITE_SERVER, first, end);
  }
}

void ranks_assign(struct scheduler *scheduler) {
  qsort(scheduler->records + 1, scheduler->record_count - 1, sizeof(struct member_record *),
        compare_records);
  for (uint32_t index = 1; index < scheduler->record_count; index++)
    scheduler->records[index]->index = index;
  if (scheduler->settings->mixed_mode)
    rank_servers_without_workers(scheduler);
  give_equal_ranks(scheduler);
  give_free_ranks(scheduler, PSLITE_SERVER, 1, scheduler->record_count);
  give_free_ranks(scheduler, PSLITE_WORKER, 1, scheduler->record_count);
}
