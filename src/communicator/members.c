#include "communicator/members.h"

#include <stdlib.h>

static pslite_status add_member(struct member_table *table, struct cluster *cluster, int worker,
                                struct error *error) {
  if (worker < 0 || worker >= table->worker_count)
    return FAIL(error, PSLITE_INVALID, "`members` has %d, but the job's workers are 0 to %d",
                worker, table->worker_count - 1);
  if (table->rank_of_worker[worker] >= 0)
    return FAIL(error, PSLITE_INVALID, "`members` has worker %d twice", worker);
  struct member holder = cluster_member(cluster, PSLITE_WORKER, worker);
  struct communicator_member member = {.worker = worker,
                                       .server = cluster_server_of_worker(cluster, worker),
                                       .incarnation = holder.incarnation,
                                       .host_id = holder.host_id,
                                       .host = table->host_count};
  if (member.server < 0)
    return FAIL(error, PSLITE_INVALID,
                "worker %d is no server, but every member must be a joint node. Start it with "
                "DMLC_ROLE=joint",
                worker);
  for (int rank = table->count - 1; rank >= 0 && !member.position; rank--)
    if (table->by_rank[rank].host_id == member.host_id) {
      member.host = table->by_rank[rank].host;
      member.position = table->by_rank[rank].position + 1;
    }
  table->host_count += !member.position;
  table->host_starts[member.host + 1]++;
  table->hash = hash_next(hash_next(table->hash, (uint64_t)worker), (uint64_t)member.host);
  table->hash = hash_next(table->hash, member.incarnation);
  table->rank_of_worker[worker] = table->count;
  table->by_rank[table->count++] = member;
  return PSLITE_OK;
}

static void sort_by_host(struct member_table *table) {
  for (int host = 0; host < table->host_count; host++)
    table->host_starts[host + 1] += table->host_starts[host];
  for (int rank = 0; rank < table->count; rank++) {
    const struct communicator_member *member = &table->by_rank[rank];
    table->by_host[table->host_starts[member->host] + member->position] = rank;
  }
}

pslite_status members_init(struct member_table *table, pslite_node *node, const int *workers,
                           size_t count, struct error *error) {
  table->worker_count = pslite_count(node, PSLITE_WORKER);
  table->epoch = cluster_summarize_workers(node->cluster).epoch;
  if (!workers)
    count = (size_t)table->worker_count;
  if (!count || count > (size_t)table->worker_count)
    return FAIL(error, PSLITE_INVALID, "`member_count` is %zu, but must be from 1 to %d", count,
                table->worker_count);
  table->by_rank = calloc(count, sizeof *table->by_rank);
  table->by_host = calloc(count, sizeof(int));
  table->host_starts = calloc(count + 1, sizeof(int));
  table->rank_of_worker = calloc((size_t)table->worker_count, sizeof(int));
  if (!table->by_rank || !table->by_host || !table->host_starts || !table->rank_of_worker)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  for (int worker = 0; worker < table->worker_count; worker++)
    table->rank_of_worker[worker] = -1;
  for (size_t i = 0; i < count; i++) {
    pslite_status status = add_member(table, node->cluster, workers ? workers[i] : (int)i, error);
    if (status != PSLITE_OK)
      return status;
  }
  sort_by_host(table);
  int own_worker = pslite_rank(node, PSLITE_WORKER);
  table->own_rank = table->rank_of_worker[own_worker];
  return table->own_rank >= 0
             ? PSLITE_OK
             : FAIL(error, PSLITE_INVALID, "`members` lacks this node, worker %d", own_worker);
}

void members_free(struct member_table *table) {
  free(table->by_rank);
  free(table->by_host);
  free(table->host_starts);
  free(table->rank_of_worker);
}

bool member_is_gone(const struct member_table *table, struct cluster *cluster, int rank) {
  const struct communicator_member *member = &table->by_rank[rank];
  return !cluster_has_all_workers(cluster, table->epoch) &&
         cluster_is_gone(cluster, PSLITE_WORKER, member->worker, member->incarnation);
}
