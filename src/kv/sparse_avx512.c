/* The loops of sparse.c in AVX-512, for a few servers and values of 0, 4 or 8 bytes. They take a
 * block of keys, and list the indices of each server's keys with the compress instruction. They
 * then copy the listed keys and values in groups that fill whole cache lines. */
#include "kv/split.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <string.h>

#define AVX512 __attribute__((target("avx512f,avx512dq,popcnt")))
#define SPECIALISED AVX512 __attribute__((always_inline)) static inline
#define UNROLLED _Pragma("GCC unroll 8")
#define BLOCK ((size_t)512)
#define GROUP ((size_t)SPARSE_ALIGNMENT)
#define AHEAD (2 * BLOCK) /* how many keys ahead to prefetch */

/* The indices of one server's keys that have yet to be copied, the nearest to the origin first. */
struct index_list {
  uint32_t indices[BLOCK + 2 * GROUP];
  size_t count;
};

/* Returns the offset of `count` elements that lie `distance` elements from an origin. */
static inline ptrdiff_t offset_of(size_t distance, size_t count, bool backwards) {
  return backwards ? -(ptrdiff_t)(distance + count) : (ptrdiff_t)distance;
}

/* Computes shard_of_key for eight keys. Each result is the upper half of its lane. */
SPECIALISED __m512i scale_hashes(const uint64_t *from, uint32_t range) {
  __m512i keys = _mm512_loadu_si512(from), block = _mm512_srli_epi64(keys, 8);
  for (int round = 0; round < 2; round++)
    block = _mm512_mullo_epi64(_mm512_xor_si512(block, _mm512_srli_epi64(block, 32)),
                               _mm512_set1_epi64((long long)KEY_HASH_MIXER));
  __m512i steps = _mm512_mul_epu32(_mm512_and_si512(keys, _mm512_set1_epi64(0xff)),
                                   _mm512_set1_epi64(KEY_HASH_SHARD_STEP));
  __m512i hash = _mm512_add_epi64(_mm512_srli_epi64(block, 32), steps);
  return _mm512_mul_epu32(hash, _mm512_set1_epi64(range));
}

/* Replaces each of 16 shards by its owner. */
SPECIALISED __m512i look_up(const uint32_t *owners, __m512i shards) {
  uint32_t numbers[GROUP];
  _mm512_storeu_si512(numbers, shards);
  UNROLLED for (size_t i = 0; i < GROUP; i++) {
    numbers[i] = owners[numbers[i]];
  }
  return _mm512_loadu_si512(numbers);
}

/* Returns the numbers from 0 to 15, rising or falling. */
SPECIALISED __m512i lane_numbers(bool backwards) {
  __m512i rising = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  return backwards ? _mm512_sub_epi32(_mm512_set1_epi32(15), rising) : rising;
}

/* Finds the servers of the block that begins at key `first`. `servers` gets them in the order of
 * the direction. */
SPECIALISED void place_block(const struct split *split, size_t first, __m512i *servers,
                             bool backwards) {
  const uint64_t *keys = split->transfer->keys;
  uint32_t *key_routes = split->request->needs_assembly ? split->key_routes : NULL;
  struct owner_finder finder = owner_finder_of(split->request->map);
  __m512i upper_halves =
      _mm512_add_epi32(_mm512_slli_epi32(lane_numbers(false), 1), _mm512_set1_epi32(1));
  for (size_t group = 0; group < BLOCK / GROUP; group++, first += GROUP) {
    __m512i found =
        _mm512_permutex2var_epi32(scale_hashes(keys + first, finder.range), upper_halves,
                                  scale_hashes(keys + first + GROUP / 2, finder.range));
    if (finder.owners)
      found = look_up(finder.owners, found);
    if (key_routes)
      _mm512_storeu_si512(key_routes + first, found);
    if (backwards)
      servers[BLOCK / GROUP - 1 - group] = _mm512_permutexvar_epi32(lane_numbers(true), found);
    else
      servers[group] = found;
  }
}

SPECIALISED void list_keys(struct index_list *list, uint32_t server, const __m512i *servers,
                           size_t first, bool backwards) {
  size_t count = list->count, nearest = backwards ? first + BLOCK - GROUP : first;
  __m512i indices = _mm512_add_epi32(lane_numbers(backwards), _mm512_set1_epi32((int)nearest));
  UNROLLED for (size_t group = 0; group < BLOCK / GROUP; group++) {
    __mmask16 chosen = _mm512_cmpeq_epi32_mask(servers[group], _mm512_set1_epi32((int)server));
    /* The form that zeroes the other lanes is slower on AMD's processors. */
    _mm512_storeu_si512(list->indices + count,
                        _mm512_mask_compress_epi32(indices, chosen, indices));
    count += (size_t)__builtin_popcount(chosen);
    indices = _mm512_add_epi32(indices, _mm512_set1_epi32(backwards ? -(int)GROUP : (int)GROUP));
  }
  list->count = count;
}

static inline int32_t load_int(const char *from) {
  int32_t number;
  memcpy(&number, from, sizeof number);
  return number;
}

/* Copies the elements that a group of indices names. Each has `size` bytes. */
SPECIALISED void copy_group(char *to, const char *from, const uint32_t *indices, size_t size,
                            bool is_uncached, bool backwards) {
  UNROLLED for (size_t i = 0; i < GROUP * size / sizeof(__m128i); i++) {
#define AT(place) (from + size * indices[backwards ? GROUP - 1 - (place) : (place)])
    __m128i part =
        size == 8 ? _mm_unpacklo_epi64(_mm_loadu_si64(AT(2 * i)), _mm_loadu_si64(AT(2 * i + 1)))
                  : _mm_set_epi32(load_int(AT(4 * i + 3)), load_int(AT(4 * i + 2)),
                                  load_int(AT(4 * i + 1)), load_int(AT(4 * i)));
#undef AT
    if (is_uncached)
      _mm_stream_si128((void *)(to + i * sizeof part), part);
    else
      _mm_store_si128((void *)(to + i * sizeof part), part);
  }
}

/* Prefetching between the copies keeps the memory busy. Past the end of an array it is harmless. */
SPECIALISED void prefetch_group(const void *array, size_t first, size_t size) {
  for (size_t offset = 0; offset < GROUP * size; offset += CACHE_LINE)
    __builtin_prefetch((const void *)((uintptr_t)array + first * size + offset));
}

/* Copies the list's whole groups. `copied` counts the keys of all servers. */
SPECIALISED void copy_groups(const struct split *split, struct sparse_range *range, uint32_t server,
                             struct index_list *list, size_t *copied, bool is_uncached,
                             bool backwards) {
  const char *keys = (const char *)split->transfer->keys, *values = split->transfer->values;
  char *to_keys = (char *)split->plans[server].next_key,
       *to_values = split->plans[server].next_value;
  size_t size = split->values.each, whole = round_down(list->count, GROUP);
  size_t count = range->counts[server];
  size_t ahead = range->origin + (size_t)offset_of(*copied + AHEAD, 0, backwards);
  for (size_t i = 0; i < whole; i += GROUP) {
    size_t wanted = ahead + (size_t)offset_of(i, GROUP, backwards);
    ptrdiff_t place = offset_of(count + i, GROUP, backwards);
    prefetch_group(keys, wanted, 8);
    copy_group(to_keys + place * 8, keys, list->indices + i, 8, is_uncached, backwards);
    if (size == 4) {
      prefetch_group(values, wanted, 4);
      copy_group(to_values + place * 4, values, list->indices + i, 4, is_uncached, backwards);
    } else if (size == 8) {
      prefetch_group(values, wanted, 8);
      copy_group(to_values + place * 8, values, list->indices + i, 8, is_uncached, backwards);
    }
  }
  _mm512_storeu_si512(list->indices, _mm512_loadu_si512(list->indices + whole));
  list->count -= whole;
  range->counts[server] += whole;
  *copied += whole;
}

static void copy_rest(const struct split *split, struct sparse_range *range, uint32_t server,
                      const struct index_list *list) {
  const struct route_plan *plan = &split->plans[server];
  size_t size = split->values.each;
  for (size_t i = 0; i < list->count; i++) {
    ptrdiff_t place = offset_of(range->counts[server]++, 1, range->is_backwards);
    plan->next_key[place] = split->transfer->keys[list->indices[i]];
    if (size)
      memcpy(plan->next_value + place * (ptrdiff_t)size,
             (const char *)split->transfer->values + list->indices[i] * size, size);
  }
}

SPECIALISED bool scatter_blocks(const struct split *split, struct sparse_range *range,
                                bool is_uncached, bool backwards) {
  uint32_t server_count = split->request->table->server_count;
  struct index_list lists[AVX512_MAX_SERVERS];
  for (uint32_t server = 0; server < server_count; server++)
    lists[server].count = 0;
  for (size_t copied = 0; range->done + BLOCK <= range->count; range->done += BLOCK) {
    size_t first = range->origin + (size_t)offset_of(range->done, BLOCK, backwards);
    __m512i servers[BLOCK / GROUP];
    place_block(split, first, servers, backwards);
    for (uint32_t server = 0; server < server_count; server++) {
      list_keys(&lists[server], server, servers, first, backwards);
      if (UNLIKELY(range->counts[server] + lists[server].count > range->room))
        return false;
    }
    for (uint32_t server = 0; server < server_count; server++)
      copy_groups(split, range, server, &lists[server], &copied, is_uncached, backwards);
  }
  for (uint32_t server = 0; server < server_count; server++)
    copy_rest(split, range, server, &lists[server]);
  return true;
}

/* The copies of a large request would leave the cache before they are sent. They are written past
 * the cache, which saves reading each line from memory first. Only such a request goes backwards.
 */
AVX512 static bool scatter(const struct split *split, struct sparse_range *range) {
  bool fits = range->is_backwards ? scatter_blocks(split, range, true, true)
              : split->transfer->key_count >= SPARSE_LARGE_KEYS
                  ? scatter_blocks(split, range, true, false)
                  : scatter_blocks(split, range, false, false);
  _mm_sfence(); /* a release does not order the stores that go past the cache */
  return fits;
}

bool split_sparse_avx512(const struct split *split, struct sparse_range *range) {
  size_t size = split->values.each;
  bool can_run = split->request->table->server_count <= AVX512_MAX_SERVERS &&
                 (size == 0 || size == 4 || size == 8) && __builtin_cpu_supports("avx512f") &&
                 __builtin_cpu_supports("avx512dq");
  return !can_run || scatter(split, range);
}
#else
bool split_sparse_avx512(const struct split *split, struct sparse_range *range) {
  (void)split;
  (void)range;
  return true;
}
#endif
