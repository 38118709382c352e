/* The servers that take part in a save or a load: those that own a shard. A snapshot numbers them
 * from 0, in the order of their ranks, so it never shows a vacant rank. */
#ifndef PSLITE_SNAPSHOT_SERVER_OWNERS_H
#define PSLITE_SNAPSHOT_SERVER_OWNERS_H

#include "cluster/cluster.h"

static inline bool is_owner(const struct shard_map *map, int rank) {
  return (uint32_t)rank < map->server_count && map->ranks[rank].shard_count > 0;
}

/* The first owner holds the folder, and puts saves and loads in order. */
static inline int first_owner(const struct shard_map *map) {
  int rank = 0;
  while (!is_owner(map, rank))
    rank++;
  return rank;
}

static inline uint32_t owner_number(const struct shard_map *map, int rank) {
  uint32_t number = 0;
  for (int earlier = 0; earlier < rank; earlier++)
    number += is_owner(map, earlier);
  return number;
}

/* Whether every key lies on the owner of its shard, whatever the placement of its application. */
static inline bool places_by_shard(const struct cluster *cluster, const struct shard_map *map) {
  return map->epoch > 0 || cluster_replicas(cluster) > 1;
}

#endif
