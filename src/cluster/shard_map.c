#include "cluster/shard_map.h"

#include <stdlib.h>

struct shard_map *shard_map_create(uint32_t server_count) {
  uint32_t shard_count = server_count * SHARDS_PER_SERVER;
  struct shard_map *map = malloc(sizeof *map + shard_count * sizeof map->servers[0]);
  if (!map)
    return NULL;
  map->epoch = 0;
  map->shard_count = shard_count;
  for (uint32_t shard = 0; shard < shard_count; shard++)
    map->servers[shard] = shard / SHARDS_PER_SERVER;
  return map;
}
