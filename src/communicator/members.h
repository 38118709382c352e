/* The members of a communicator, and the hosts that they are on. Every member computes the same
 * table from its view of the cluster. The table never changes, so any thread may read it. */
#ifndef PSLITE_COMMUNICATOR_MEMBERS_H
#define PSLITE_COMMUNICATOR_MEMBERS_H

#include "communicator/protocol.h"
#include "node/node.h"

struct communicator_member {
  int worker, server; /* its ranks in the job */
  uint32_t incarnation;
  uint64_t host_id;
  int host;     /* hosts are numbered from 0, in the order of their first members */
  int position; /* among the members of its host */
};

struct member_table {
  int count, own_rank, host_count;
  uint64_t hash;
  uint64_t epoch;                      /* of the job's workers when the table was made */
  struct communicator_member *by_rank; /* has `count` entries, as `by_host` has */
  int *by_host;                        /* the ranks, one host after another */
  int *host_starts;                    /* where each host starts in `by_host`, and then `count` */
  int worker_count;
  int *rank_of_worker; /* -1 for a worker that is no member */
};

/* `workers` is NULL for all workers. `table` is zeroed. Call members_free after a failure too. */
pslite_status members_init(struct member_table *table, pslite_node *node, const int *workers,
                           size_t count, struct error *error);
void members_free(struct member_table *table);

/* Whether the node that had this rank when the table was made has left the job. */
bool member_is_gone(const struct member_table *table, struct cluster *cluster, int rank);

static inline int members_on_host(const struct member_table *table, int host) {
  return table->host_starts[host + 1] - table->host_starts[host];
}

/* The position wraps around. */
static inline int member_at(const struct member_table *table, int host, int position) {
  return table->by_host[table->host_starts[host] + position % members_on_host(table, host)];
}

/* A block that belongs to `owner` enters or leaves a host through one member, which is the owner's
 * deputy on that host. On its own host, the owner is its own deputy. */
static inline int deputy_of(const struct member_table *table, int owner, int host) {
  return member_at(table, host, table->by_rank[owner].position);
}

#endif
