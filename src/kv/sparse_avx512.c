/* Scalar values for a few servers, with AVX-512: each server's keys are compressed out of a block
 * that is in cache, which leaves the speed to the memory. */
#include "kv/placement.h"
#include "kv/split.h"

#ifdef __x86_64__
#include <immintrin.h>

#define WIDE __attribute__((target("avx512f,avx512dq,popcnt")))
#define MAX_SERVERS 8 /* each takes a pass over the block */
#define BLOCK 128
#define LANES 8
#define AHEAD 512 /* keys */

/* shard_map_first_server of eight keys. */
WIDE static inline __m256i find_servers(__m512i keys, uint32_t server_count) {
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

/* These two write a whole vector, of which only the chosen count. */
WIDE static inline void put_floats(char *to, const char *from, __mmask16 chosen) {
  _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(chosen, _mm512_loadu_si512(from)));
}

WIDE static inline void put_words(uint64_t *to, const uint64_t *from, __mmask16 chosen) {
  __m512i low = _mm512_maskz_compress_epi64((__mmask8)chosen, _mm512_loadu_si512(from));
  __m512i high =
      _mm512_maskz_compress_epi64((__mmask8)(chosen >> LANES), _mm512_loadu_si512(from + LANES));
  _mm512_storeu_si512(to, low);
  _mm512_storeu_si512(to + __builtin_popcount(chosen & 0xff), high);
}

WIDE static inline void take_share(struct share *share, uint32_t server, const uint32_t *owners,
                                   const uint64_t *keys, const char *values, size_t size) {
  uint64_t *to_keys = share->next_key;
  char *to_values = share->next_value;
  size_t place = share->keys;
  for (size_t i = 0; i < BLOCK; i += (size_t)2 * LANES) {
    __mmask16 chosen =
        _mm512_cmpeq_epi32_mask(_mm512_loadu_si512(owners + i), _mm512_set1_epi32((int)server));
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
  share->keys = place;
}

WIDE static size_t scatter_blocks(struct split *split, size_t first, size_t room) {
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  uint32_t server_count = split->request->worker->table.server_count, own_owners[BLOCK];
  size_t size = split->values.each;
  for (size_t fullest = 0;
       first + AHEAD + BLOCK <= split->transfer->key_count && fullest + (size_t)2 * BLOCK <= room;
       first += BLOCK) {
    uint32_t *owners = split->request->is_assembled ? split->owners + first : own_owners;
    for (size_t i = first; i < first + BLOCK; i += LANES) {
      __builtin_prefetch(keys + i + AHEAD);
      if (size)
        __builtin_prefetch(values + (i + AHEAD) * size);
      _mm256_storeu_si256((void *)(owners + i - first),
                          find_servers(_mm512_loadu_si512(keys + i), server_count));
    }
    for (uint32_t server = 0; server < server_count; server++) {
      struct share *share = &split->shares[server];
      take_share(share, server, owners, keys + first, size ? values + first * size : NULL, size);
      fullest = max_size(fullest, share->keys);
    }
  }
  return first;
}

bool split_sparse_is_wide(const struct split *split) {
  size_t size = split->values.each;
  return split->request->worker->table.server_count <= MAX_SERVERS &&
         (size == 0 || size == 4 || size == 8) && __builtin_cpu_supports("avx512f") &&
         __builtin_cpu_supports("avx512dq");
}

size_t split_sparse_wide(struct split *split, size_t first, size_t room) {
  return split_sparse_is_wide(split) ? scatter_blocks(split, first, room) : first;
}
#else
bool split_sparse_is_wide(const struct split *split) {
  (void)split;
  return false;
}

size_t split_sparse_wide(struct split *split, size_t first, size_t room) {
  (void)split;
  (void)room;
  return first;
}
#endif
