/* The workers and servers of a group that share this worker's host. They sum a piece among
 * themselves before it leaves the host, as protocol.h describes. Every worker of a host computes
 * the same layout from its view of the cluster, so they agree on each piece without a message. Any
 * thread may read a layout. */
#ifndef PSLITE_COLLECTIVE_WORKER_HOST_H
#define PSLITE_COLLECTIVE_WORKER_HOST_H

#include "cluster/cluster.h"
#include "collective/protocol.h"

#include <stdatomic.h>

struct host_server {
  int rank;
  atomic_bool declines; /* it has answered with DECLINED_ALWAYS */
};

struct host_layout {
  int own_rank;
  int local_count; /* of the workers on this host; 0 if they are more than MAX_HOST_WORKERS */
  int workers[MAX_HOST_WORKERS];
  int most_local_count;           /* of the workers on the job's fullest host */
  int server_count, remote_count; /* on this host, and on others; 0 if nothing is summed here */
  struct host_server *servers;
  int *remote_indexes; /* for each server's rank: its position among the remote servers, or -1 */
};

/* `layout` is zeroed, and `all_servers` is how many the job started with. Returns false when out of
 * memory. Call host_layout_free after a failure too. */
bool host_layout_init(struct host_layout *layout, struct cluster *cluster, int own_rank,
                      int all_servers);
void host_layout_free(struct host_layout *layout);

/* Whether the host sums pieces before they leave. If not, each goes straight to its own server. */
static inline bool host_sums_first(const struct host_layout *layout) {
  return layout->server_count != 0;
}

/* Returns the stage in which this worker first sends a piece. */
enum piece_stage host_first_stage(const struct host_layout *layout, uint64_t key);

/* Returns the server of this host that sums a piece whose first stage is not STAGE_FINAL. */
struct host_server *host_server_of(const struct host_layout *layout, uint64_t key);

/* Returns the rank of the worker that leads such a piece. */
int host_leader_of(const struct host_layout *layout, uint64_t key);

bool host_has_worker(const struct host_layout *layout, int rank);

/* Forgets what a server has declined, because its replacement may have other options. */
void host_forget_server(struct host_layout *layout, int rank);

#endif
