/* Lists the keys of a round in a pslite_round, and calls the application's `update` with it. */
#include "collective/server.h"
#include "table/store_round.h"

/* The arrays of a pslite_round, while they are being filled. */
struct round_arrays {
  size_t count;
  uint64_t *keys;
  size_t *counts;
  const void **sums;
  void **values;
};

static void list_keys(const struct store *store, struct round_arrays *arrays) {
  const uint64_t *keys = store->table.keys.address;
  for (size_t i = 0; i < store->round_keys.count; i++)
    for (uint32_t j = 0; j < store->round_keys.runs[i].count; j++, arrays->count++) {
      uint32_t position = store->round_keys.runs[i].position + j;
      arrays->keys[arrays->count] = keys[position];
      arrays->counts[arrays->count] = table_length(&store->table, position);
      arrays->sums[arrays->count] = store_address(store, &store->sums, position);
      arrays->values[arrays->count] = store_address_for_update(store, position);
    }
}

pslite_status update_run(struct summing_server *server, size_t store_count, uint64_t round_number,
                         struct mapped_array *memory, struct error *error) {
  size_t count = 0;
  for (size_t i = 0; i < store_count; i++)
    for (size_t j = 0; j < server->stores[i].round_keys.count; j++)
      count += server->stores[i].round_keys.runs[j].count;
  if (!mapped_array_reserve(memory, count * (sizeof(uint64_t) + 3 * sizeof(void *))))
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory to list the round's %zu keys", count);
  struct round_arrays arrays = {.keys = memory->address};
  arrays.counts = (void *)(arrays.keys + count);
  arrays.sums = (void *)(arrays.counts + count);
  arrays.values = (void *)(arrays.sums + count);
  for (size_t i = 0; i < store_count; i++)
    list_keys(&server->stores[i], &arrays);
  pslite_round round = {round_number,  arrays.keys, count,
                        arrays.counts, arrays.sums, arrays.values};
  pslite_status status = server->options.update(server->options.context, &round);
  if (status == PSLITE_OK)
    return status;
  bool has_peers = cluster_shard_map(server->node->cluster)->owner_count > 1;
  return FAIL(error, status, "the server's `update` returned %s%s", pslite_status_name(status),
              has_peers ? ". The other servers apply this round, unless theirs fails too" : "");
}
