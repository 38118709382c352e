/* Which server holds a key. A key belongs to a shard by its hash, and the map gives each shard to a
 * server. A map never changes once it is in use, so any thread may read it. */
#ifndef PSLITE_CLUSTER_SHARD_MAP_H
#define PSLITE_CLUSTER_SHARD_MAP_H

#include "base/util.h"
#include "pslite/status.h"

#define SHARDS_PER_SERVER 64 /* of the servers that a job starts with */

#define KEY_HASH_MIXER UINT64_C(0xd6e8feb86659fd93)
#define KEY_HASH_SHARD_STEP UINT32_C(0x9e3779b9) /* the fraction of the golden ratio */

/* Ends a request that was routed by a map that is out of date. No program sees this status. */
#define STATUS_MOVED ((pslite_status)100)
/* The same for a request of ROUTING_TO_OWNER that has had its effect. Its sender must not repeat
 * it, and gets the answer from another server. */
#define STATUS_ANSWER_MOVED ((pslite_status)101)

/* What a map says about one server's rank. */
struct map_server {
  uint32_t shard_count; /* how many shards it owns; 0 for a rank that is vacant */
  /* The epoch in which it last gave a shard away. It refuses requests from earlier epochs. */
  uint64_t oldest_epoch;
};

struct shard_map {
  uint64_t epoch;        /* 0 for a job's first map; it rises whenever a shard gets a new owner */
  uint32_t shard_count;  /* never changes during a job */
  uint32_t server_count; /* the length of `ranks`, which never falls */
  uint32_t owner_count;  /* how many ranks own a shard */
  struct map_server *ranks;
  struct shard_map *earlier; /* only for the cluster, which keeps every map */
  uint32_t servers[];        /* the rank that owns each shard */
};

/* Makes a job's first map, which gives each server an equal run of shards. These two return NULL
 * when out of memory. The caller frees a map with free(). */
struct shard_map *shard_map_create(uint32_t server_count);

/* Makes a map whose other fields are zero. Fill it in, and then call shard_map_count. */
struct shard_map *shard_map_allocate(uint32_t shard_count, uint32_t server_count);

/* Sets `owner_count`, and the `shard_count` of each rank. */
void shard_map_count(struct shard_map *map);

/* How many shards a server owns. A server that has joined since the map was made owns none. */
static inline uint32_t shard_map_owned(const struct shard_map *map, int rank) {
  return (uint32_t)rank < map->server_count ? map->ranks[rank].shard_count : 0;
}

/* A set of shards, as shard_of_key numbers them. A zeroed struct has every shard. */
struct shard_set {
  uint32_t shard_count;
  const bool *has; /* for each shard; NULL means all */
};

/* Scatters blocks of 256 keys at random, and steps through each block by an irrational fraction of
 * the 32-bit range. Any large set of keys is then spread evenly, and a few consecutive keys are
 * too.
 */
static inline uint32_t key_hash(uint64_t key, uint64_t salt, uint32_t step) {
  uint64_t block = (key >> 8) ^ salt;
  block = (block ^ (block >> 32)) * KEY_HASH_MIXER;
  block = (block ^ (block >> 32)) * KEY_HASH_MIXER;
  return (uint32_t)(block >> 32) + (uint32_t)(key & 0xff) * step;
}

/* Maps a hash to a number below `count`, and keeps the order of hashes. */
static inline uint32_t key_hash_scale(uint32_t hash, uint32_t count) {
  return (uint32_t)(((uint64_t)hash * count) >> 32);
}

/* Users' stored models depend on these two functions, so they must never change. */
static inline uint32_t shard_hash(uint64_t key) {
  return key_hash(key, 0, KEY_HASH_SHARD_STEP);
}

static inline uint32_t shard_of_key(uint64_t key, uint32_t shard_count) {
  return key_hash_scale(shard_hash(key), shard_count);
}

/* Chooses among a server's lanes, or among a worker's routes to them. The hash is scaled, so a key
 * reaches the same lane however many routes a worker has to each lane. The step is the fractional
 * part of the square root of 2. */
static inline uint32_t lane_of_key(uint64_t key, uint32_t count) {
  return key_hash_scale(key_hash(key, UINT64_C(1) << 63, UINT32_C(0x6a09e667)), count);
}

static inline bool shard_set_has_key(const struct shard_set *shards, uint64_t key) {
  return !shards->has || shards->has[shard_of_key(key, shards->shard_count)];
}

static inline uint32_t shard_map_server(const struct shard_map *map, uint64_t key) {
  return map->servers[shard_of_key(key, map->shard_count)];
}

/* What shard_map_server returns for a job's first map, computed without reading the map. Because
 * each server has an equal run of shards, scaling the hash to the servers gives the same rank. */
static inline uint32_t shard_map_first_server(uint64_t key, uint32_t server_count) {
  return shard_of_key(key, server_count);
}

#endif
