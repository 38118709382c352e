#include "base/fixture.h"
#include "cluster/shard_map.h"
#include "pslite/worker.h"

#include <stdlib.h>

#define KEY_COUNT 20000

/* Checksums of what pslite_place_by_hash returns for the keys below. Stored models depend on that
 * placement, so they must never change. */
static const struct {
  uint32_t server_count;
  uint64_t checksum;
} first_release[] = {{1, UINT64_C(0xa87c03c357f4fe80)},    {2, UINT64_C(0x946786debf600e8f)},
                     {3, UINT64_C(0x0e8dde72fe71ea6c)},    {4, UINT64_C(0x8edbbe5dac6e7d50)},
                     {7, UINT64_C(0xcec33e8acd339739)},    {16, UINT64_C(0x80bd776def9ef893)},
                     {100, UINT64_C(0x82538020c6a1e177)},  {256, UINT64_C(0xc88cc77b8b903cd3)},
                     {4095, UINT64_C(0xa4e2484258e42847)}, {65536, UINT64_C(0x1aa3d6d213bdf836)}};

static void a_first_map_places_every_key_as_the_first_release_does(void **state) {
  (void)state;
  for (size_t row = 0; row < COUNT_OF(first_release); row++) {
    uint32_t server_count = first_release[row].server_count;
    struct shard_map *map = shard_map_create(server_count);
    uint64_t checksum = 0;
    for (uint64_t i = 0; i < (uint64_t)2 * KEY_COUNT; i++) {
      uint64_t key = i % 2 ? i / 2 * UINT64_C(0x9e3779b97f4a7c15) : i / 2;
      uint32_t server = shard_map_server(map, key);
      assert_int_equal(shard_map_first_server(key, server_count), server);
      assert_int_equal(pslite_place_by_hash(NULL, key, (int)server_count), server);
      checksum = checksum * 1000003 + server + 1;
    }
    assert_int_equal(checksum, first_release[row].checksum);
    free(map);
  }
}

/* Two servers could disagree only about the hashes at the edge of a shard. */
static void both_ways_agree_at_the_edges_of_every_shard(void **state) {
  (void)state;
  for (uint32_t server_count = 1; server_count <= 300; server_count++) {
    struct shard_map *map = shard_map_create(server_count);
    for (uint64_t shard = 0; shard < map->shard_count; shard++) {
      uint32_t first = (uint32_t)(((shard << 32) + map->shard_count - 1) / map->shard_count);
      const uint32_t hashes[] = {first - 1, first};
      for (size_t i = 0; i < COUNT_OF(hashes); i++)
        assert_int_equal(map->servers[key_hash_scale(hashes[i], map->shard_count)],
                         key_hash_scale(hashes[i], server_count));
    }
    free(map);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_first_map_places_every_key_as_the_first_release_does),
      cmocka_unit_test(both_ways_agree_at_the_edges_of_every_shard)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
