/* The loop of sparse.c in AVX-512, for a few servers and values of 0, 4 or 8 bytes. It takes a
 * block of keys that fits in the cache, and extracts each server's keys with the compress
 * instructions. The speed of the memory is then the limit. */
#include "kv/split.h"

#ifdef __x86_64__
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f,avx512dq,popcnt")))
#define MAX_SERVERS 8 /* each server needs one pass over the block */
#define BLOCK 128
#define LANES 8
#define AHEAD 512 /* how many keys ahead to prefetch */

/* Computes shard_map_first_server for eight keys. */
AVX512 static inline __m256i find_servers(__m512i keys, uint32_t server_count) {
  __m512i block = _mm512_srli_epi64(keys, 8);
  for (int round = 0; round < 2; round++)
    block = _mm512_mullo_epi64(_mm512_xor_si512(block, _mm512_srli_epi64(block, 32)),
                               _mm512_set1_epi64((long long)KEY_HASH_MIXER));
  __m512i steps = _mm512_mul_epu32(_mm512_and_si512(keys, _mm512_set1_epi64(0xff)),
                                   _mm512_set1_epi64(KEY_HASH_SHARD_STEP));
  __m512i hash = _mm512_add_epi64(_mm512_srli_epi64(block, 32), steps);
  __m512i scaled = _mm512_mul_epu32(hash, _mm512_set1_epi64(server_count));
  return _mm512_cvtepi64_epi32(_mm512_srli_epi64(scaled, 32));
}

/* These two functions write the chosen elements next to each other. They store whole vectors, so
 * they also overwrite the memory that follows those elements. */
AVX512 static inline void put_floats(char *to, const char *from, __mmask16 chosen) {
  _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(chosen, _mm512_loadu_si512(from)));
}

AVX512 static inline void put_words(uint64_t *to, const uint64_t *from, __mmask16 chosen) {
  __m512i low = _mm512_maskz_compress_epi64((__mmask8)chosen, _mm512_loadu_si512(from));
  __m512i high =
      _mm512_maskz_compress_epi64((__mmask8)(chosen >> LANES), _mm512_loadu_si512(from + LANES));
  _mm512_storeu_si512(to, low);
  _mm512_storeu_si512(to + __builtin_popcount(chosen & 0xff), high);
}

AVX512 static inline void gather_for_server(struct route_plan *plan, uint32_t server,
                                            const uint32_t *key_routes, const uint64_t *keys,
                                            const char *values, size_t size) {
  uint64_t *to_keys = plan->next_key;
  char *to_values = plan->next_value;
  size_t place = plan->keys;
  for (size_t i = 0; i < BLOCK; i += (size_t)2 * LANES) {
    __mmask16 chosen =
        _mm512_cmpeq_epi32_mask(_mm512_loadu_si512(key_routes + i), _mm512_set1_epi32((int)server));
    __builtin_prefetch(to_keys + place + BLOCK, 1);
    put_words(to_keys + place, keys + i, chosen);
    if (size)
      __builtin_prefetch(to_values + (place + BLOCK) * size, 1);
    if (size == 4)
      put_floats(to_values + place * size, values + i * size, chosen);
    else if (size == 8)
      put_words((void *)(to_values + place * size), (const void *)(values + i * size), chosen);
    place += (size_t)__builtin_popcount(chosen);
  }
  plan->keys = place;
}

AVX512 static size_t scatter_blocks(struct split *split, size_t first, size_t room) {
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  uint32_t server_count = split->request->worker->table.server_count, block_routes[BLOCK];
  size_t size = split->values.each;
  for (size_t fullest = 0;
       first + AHEAD + BLOCK <= split->transfer->key_count && fullest + (size_t)2 * BLOCK <= room;
       first += BLOCK) {
    uint32_t *key_routes =
        split->request->needs_assembly ? split->key_routes + first : block_routes;
    for (size_t i = first; i < first + BLOCK; i += LANES) {
      __builtin_prefetch(keys + i + AHEAD);
      if (size)
        __builtin_prefetch(values + (i + AHEAD) * size);
      _mm256_storeu_si256((void *)(key_routes + i - first),
                          find_servers(_mm512_loadu_si512(keys + i), server_count));
    }
    for (uint32_t server = 0; server < server_count; server++) {
      struct route_plan *plan = &split->plans[server];
      gather_for_server(plan, server, key_routes, keys + first, size ? values + first * size : NULL,
                        size);
      fullest = max_size(fullest, plan->keys);
    }
  }
  return first;
}

bool split_can_use_avx512(const struct split *split) {
  size_t size = split->values.each;
  return split->request->worker->table.server_count <= MAX_SERVERS &&
         (size == 0 || size == 4 || size == 8) && __builtin_cpu_supports("avx512f") &&
         __builtin_cpu_supports("avx512dq");
}

size_t split_sparse_avx512(struct split *split, size_t first, size_t room) {
  return split_can_use_avx512(split) ? scatter_blocks(split, first, room) : first;
}
#else
bool split_can_use_avx512(const struct split *split) {
  (void)split;
  return false;
}

size_t split_sparse_avx512(struct split *split, size_t first, size_t room) {
  (void)split;
  (void)room;
  return first;
}
#endif
