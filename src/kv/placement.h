/* Chooses among a worker's routes to one server. cluster/shard_map.h chooses the server. */
#ifndef PSLITE_KV_PLACEMENT_H
#define PSLITE_KV_PLACEMENT_H

#include "cluster/shard_map.h"

/* Because the hash is scaled, a key stays on one lane of the server, however many routes a worker
 * has to each lane. The step is the fraction of the square root of 2. */
static inline uint32_t placement_route(uint64_t key, uint32_t route_count) {
  return key_hash_scale(key_hash(key, UINT64_C(1) << 63, UINT32_C(0x6a09e667)), route_count);
}

#endif
