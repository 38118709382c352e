/* The state of a request while the issuing thread divides it into parts, as split.c describes. */
#ifndef PSLITE_KV_SPLIT_H
#define PSLITE_KV_SPLIT_H

#include "base/error.h"
#include "kv/worker.h"

/* What one route gets of the request. The `next_` pointers point into the request's `layout`, at
 * the places for the route's next key, length, value and piece. */
struct route_plan {
  size_t keys, runs;
  size_t second_thread_keys; /* how many keys sparse.c has put before `next_key` */
  uint64_t values_size, out_size;
  size_t first_key; /* this and the two offsets below locate a route's only run */
  uint64_t values_start, out_start;
  uint32_t part; /* the index of the route's part */
  uint64_t *next_key, *next_length, *next_out_length;
  char *next_value;
  struct piece *next_piece, *next_out_piece;
};

struct split {
  struct request *request;
  const pslite_transfer *transfer;
  struct lengths values, out;
  uint32_t *key_routes;     /* for each key, the index of its route */
  struct route_plan *plans; /* indexed by route */
  size_t runs;
  bool gathers_values; /* the values are copied, and not sent as a list of pieces */
};

/* Finds the owners of many keys. A job's first map needs no look-up. */
struct owner_finder {
  uint32_t range;         /* to which the hash is scaled */
  const uint32_t *owners; /* of each number in that range; NULL if that number is the owner */
};

static inline struct owner_finder owner_finder_of(const struct shard_map *map) {
  return map->epoch ? (struct owner_finder){map->shard_count, map->servers}
                    : (struct owner_finder){map->shard_count / SHARDS_PER_SERVER, NULL};
}

static inline uint32_t find_owner(struct owner_finder finder, uint64_t key) {
  uint32_t number = shard_of_key(key, finder.range);
  return UNLIKELY(finder.owners) ? finder.owners[number] : number;
}

/* split.c: allocates `request->layout` for the sizes in the plans, and points each plan into it. */
pslite_status split_get_layout(struct split *split, struct error *error);

/* sparse.c: gathers the keys and values of a sparse request, and counts each route's keys. For any
 * other request it changes nothing and returns false. */
bool split_sparse(struct split *split);

/* Placing this many keys takes dozens of times as long as starting a thread. */
#define SPARSE_LARGE_KEYS ((size_t)1 << 20)
#define AVX512_MAX_SERVERS 8 /* each server needs one pass over the keys */
#define SPARSE_ALIGNMENT 16  /* so many keys or values fill whole cache lines */

/* The `count` keys that one thread scatters: those from index `origin` on, or backwards those
 * before it. They go to the same side of each plan's `next_key` and `next_value`, which must lie at
 * a multiple of SPARSE_ALIGNMENT in their arrays. */
struct sparse_range {
  size_t origin, count;
  size_t room; /* for the keys of one server */
  bool is_backwards;
  /* How many of the keys nearest to the origin have been scattered, and each server's share. */
  size_t done, counts[AVX512_MAX_SERVERS];
};

/* sparse_avx512.c: scatters most of a new range, if the processor and the request allow it. Returns
 * false if a server would get more keys than it has room for. */
bool split_sparse_avx512(const struct split *split, struct sparse_range *range);

#endif
