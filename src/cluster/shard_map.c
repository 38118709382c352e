#include "cluster/shard_map.h"

#include <stdlib.h>

struct shard_map *shard_map_allocate(uint32_t shard_count, uint32_t server_count) {
  size_t ranks_offset = round_up(sizeof(struct shard_map) + shard_count * sizeof(uint32_t),
                                 _Alignof(struct map_server));
  struct shard_map *map = calloc(1, ranks_offset + server_count * sizeof(struct map_server));
  if (!map)
    return NULL;
  map->shard_count = shard_count;
  map->server_count = server_count;
  map->ranks = (struct map_server *)(void *)((char *)map + ranks_offset);
  return map;
}

void shard_map_count(struct shard_map *map) {
  map->owner_count = 0;
  for (uint32_t rank = 0; rank < map->server_count; rank++)
    map->ranks[rank].shard_count = 0;
  for (uint32_t shard = 0; shard < map->shard_count; shard++)
    map->owner_count += map->ranks[map->servers[shard]].shard_count++ == 0;
}

struct shard_map *shard_map_create(uint32_t server_count) {
  struct shard_map *map = shard_map_allocate(server_count * SHARDS_PER_SERVER, server_count);
  if (!map)
    return NULL;
  for (uint32_t shard = 0; shard < map->shard_count; shard++)
    map->servers[shard] = shard / SHARDS_PER_SERVER;
  shard_map_count(map);
  return map;
}
