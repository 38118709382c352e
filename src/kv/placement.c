#include "kv/placement.h"

#include "pslite/worker.h"

int pslite_place_by_hash(void *context, uint64_t key, int server_count) {
  (void)context;
  return server_count > 0 ? (int)placement_server(key, (uint32_t)server_count) : -1;
}

/* The last server also holds the keys that the division leaves over. */
int pslite_place_by_range(void *context, uint64_t key, int server_count) {
  (void)context;
  if (server_count <= 0)
    return -1;
  uint64_t count = (uint64_t)server_count;
  return (int)min_size(key / (UINT64_MAX / count), count - 1);
}
