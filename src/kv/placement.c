/* The built-in placements, which choose the server of a key. */
#include "cluster/shard_map.h"
#include "pslite/worker.h"

int pslite_place_by_hash(void *context, uint64_t key, int server_count) {
  (void)context;
  return server_count > 0 ? (int)shard_map_first_server(key, (uint32_t)server_count) : -1;
}

/* The last server also holds the keys that remain after the division. */
static int place_in_ranges(uint64_t key, uint64_t max_key, int server_count) {
  if (server_count <= 0)
    return -1;
  uint64_t count = (uint64_t)server_count;
  return (int)min_size(key / (max_key / count), count - 1);
}

int pslite_place_by_range(void *context, uint64_t key, int server_count) {
  (void)context;
  return place_in_ranges(key, UINT64_MAX, server_count);
}

int pslite_place_by_range32(void *context, uint64_t key, int server_count) {
  (void)context;
  return place_in_ranges(key, UINT32_MAX, server_count);
}
