#include "collective/worker_host.h"

#include <stdlib.h>

static uint64_t host_of(struct cluster *cluster, unsigned role, int rank) {
  return cluster_member(cluster, role, rank).host_id;
}

/* Returns how many workers the host has, or 0 if they are too many. */
static int find_workers(struct host_layout *layout, struct cluster *cluster, uint64_t host) {
  int count = 0;
  for (int rank = 0; rank < cluster_count(cluster, PSLITE_WORKER); rank++) {
    if (host_of(cluster, PSLITE_WORKER, rank) != host)
      continue;
    if (count == MAX_HOST_WORKERS)
      return 0;
    layout->workers[count++] = rank;
  }
  return count;
}

static int compare_hosts(const void *a, const void *b) {
  uint64_t first = *(const uint64_t *)a, second = *(const uint64_t *)b;
  return (first > second) - (first < second);
}

/* Returns how many workers the fullest host has, or 0 when out of memory. */
static int count_fullest_host(struct cluster *cluster) {
  int count = cluster_count(cluster, PSLITE_WORKER), most = 0;
  uint64_t *hosts = calloc((unsigned)count, sizeof *hosts);
  if (!hosts)
    return 0;
  for (int rank = 0; rank < count; rank++)
    hosts[rank] = host_of(cluster, PSLITE_WORKER, rank);
  qsort(hosts, (size_t)count, sizeof *hosts, compare_hosts);
  for (int i = 0; i < count; i++)
    if (hosts[i] == hosts[i - most])
      most++;
  free(hosts);
  return most;
}

bool host_layout_init(struct host_layout *layout, struct cluster *cluster, int own_rank,
                      int all_servers) {
  uint64_t host = host_of(cluster, PSLITE_WORKER, own_rank);
  layout->local_count = find_workers(layout, cluster, host);
  layout->most_local_count = count_fullest_host(cluster);
  if (!layout->most_local_count)
    return false;
  if (layout->local_count < 2 || all_servers < 2)
    return true;
  layout->servers = calloc((size_t)all_servers, sizeof *layout->servers);
  layout->remote_indexes = calloc((size_t)all_servers, sizeof *layout->remote_indexes);
  if (!layout->servers || !layout->remote_indexes)
    return false;
  for (int rank = 0; rank < all_servers; rank++) {
    bool is_local = host_of(cluster, PSLITE_SERVER, rank) == host;
    layout->remote_indexes[rank] = is_local ? -1 : layout->remote_count++;
    if (is_local)
      layout->servers[layout->server_count++].rank = rank;
  }
  layout->own_rank = own_rank;
  return true;
}

void host_layout_free(struct host_layout *layout) {
  free(layout->servers);
  free(layout->remote_indexes);
}

static int remote_index_of(const struct host_layout *layout, uint64_t key) {
  return layout->remote_indexes[piece_server(key, layout->server_count + layout->remote_count)];
}

/* Numbers the pieces that leave the host, so that its servers and workers take them in turn. If all
 * its nodes are joint, a piece's leader is then in the same process as the server that sums it. */
static uint64_t remote_turn(const struct host_layout *layout, uint64_t key) {
  uint64_t lap = piece_turn(key) / (uint64_t)(layout->server_count + layout->remote_count);
  return lap * (uint64_t)layout->remote_count + (uint64_t)remote_index_of(layout, key);
}

struct host_server *host_server_of(const struct host_layout *layout, uint64_t key) {
  return &layout->servers[remote_turn(layout, key) % (uint64_t)layout->server_count];
}

int host_leader_of(const struct host_layout *layout, uint64_t key) {
  return layout->workers[remote_turn(layout, key) % (uint64_t)layout->local_count];
}

enum piece_stage host_first_stage(const struct host_layout *layout, uint64_t key) {
  if (!host_sums_first(layout) || remote_index_of(layout, key) < 0 ||
      atomic_load(&host_server_of(layout, key)->declines))
    return STAGE_FINAL;
  return host_leader_of(layout, key) == layout->own_rank ? STAGE_LEADER : STAGE_MEMBER;
}

bool host_has_worker(const struct host_layout *layout, int rank) {
  for (int i = 0; i < layout->local_count; i++)
    if (layout->workers[i] == rank)
      return true;
  return false;
}

void host_forget_server(struct host_layout *layout, int rank) {
  for (int i = 0; i < layout->server_count; i++)
    if (layout->servers[i].rank == rank)
      atomic_store(&layout->servers[i].declines, false);
}
