/* The built-in placements, which choose the server of a key. */
#include "cluster/placement.h"

#include "cluster/shard_map.h"

#include <string.h>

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

static const struct {
  const char *name;
  pslite_placement placement;
} built_in[] = {{"hash", pslite_place_by_hash},
                {"range", pslite_place_by_range},
                {"range32", pslite_place_by_range32}};

const char *placement_name(pslite_placement placement) {
  for (size_t i = 0; i < COUNT_OF(built_in); i++)
    if (!placement || placement == built_in[i].placement)
      return built_in[i].name;
  return NULL;
}

pslite_placement placement_named(const char *name) {
  for (size_t i = 0; i < COUNT_OF(built_in); i++)
    if (strcmp(name, built_in[i].name) == 0)
      return built_in[i].placement;
  return NULL;
}
