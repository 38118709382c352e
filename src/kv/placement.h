/* Which server holds a key, and which of the routes to that server it takes. */
#ifndef PSLITE_KV_PLACEMENT_H
#define PSLITE_KV_PLACEMENT_H

#include "base/util.h"

#define PLACEMENT_MIXER UINT64_C(0xd6e8feb86659fd93)
#define PLACEMENT_SERVER_STEP UINT32_C(0x9e3779b9) /* the golden ratio's */

/* Scatters blocks of 256 keys at random, and steps through each block by an irrational fraction of
 * the circle. Any set of keys is then spread evenly, and a few consecutive ones are too. */
static inline uint32_t placement_hash(uint64_t key, uint64_t salt, uint32_t step) {
  uint64_t block = (key >> 8) ^ salt;
  block = (block ^ (block >> 32)) * PLACEMENT_MIXER;
  block = (block ^ (block >> 32)) * PLACEMENT_MIXER;
  return (uint32_t)(block >> 32) + (uint32_t)(key & 0xff) * step;
}

static inline uint32_t placement_scale(uint32_t hash, uint32_t count) {
  return (uint32_t)(((uint64_t)hash * count) >> 32);
}

/* Stored models depend on this: it never changes. sparse_avx512.c has its twin. */
static inline uint32_t placement_server(uint64_t key, uint32_t server_count) {
  return placement_scale(placement_hash(key, 0, PLACEMENT_SERVER_STEP), server_count);
}

/* Scaling keeps a key on one lane of the server, however many routes a worker has to each lane. The
 * step is that of the root of 2. */
static inline uint32_t placement_route(uint64_t key, uint32_t route_count) {
  return placement_scale(placement_hash(key, UINT64_C(1) << 63, UINT32_C(0x6a09e667)), route_count);
}

#endif
