/* Sparse requests. The hash gives each server nearly the same share of many keys. So where their
 * values are short and equal, one pass can place and gather them, into room for a little more than
 * the mean. */
#include "kv/placement.h"
#include "kv/split.h"

#include <string.h>

#define MIN_SPARSE_SHARE 1024
#define MAX_SPARSE_VALUE (LONG_RUN / 4)

static bool is_sparse(const struct split *split) {
  const pslite_worker *worker = split->request->worker;
  return !worker->options.placement && worker->route_count == worker->server_count &&
         split->transfer->key_count / worker->route_count >= MIN_SPARSE_SHARE &&
         !split->values.array && split->values.each <= MAX_SPARSE_VALUE && !split->out.array &&
         split->out.each <= MAX_SPARSE_VALUE && !request_values_come_late(split->request);
}

static inline bool scatter(struct split *split, size_t first, size_t room, size_t size) {
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  uint32_t *owners = split->request->is_assembled ? split->owners : NULL;
  uint32_t server_count = split->request->worker->server_count;
  struct share *shares = split->shares;
  for (size_t i = first, count = split->transfer->key_count; i < count; i++) {
    uint64_t key = keys[i];
    uint32_t server = placement_server(key, server_count);
    struct share *share = &shares[server];
    size_t place = share->keys++;
    if (UNLIKELY(place == room))
      return false;
    share->next_key[place] = key;
    if (size)
      memcpy(share->next_value + place * size, values + i * size, size);
    if (owners)
      owners[i] = server;
  }
  return true;
}

/* Repeated keys can overflow the room; the general way then takes over. */
bool split_sparse(struct split *split) {
  if (!is_sparse(split))
    return false;
  struct request *request = split->request;
  uint32_t route_count = request->worker->route_count;
  size_t mean = split->transfer->key_count / route_count, size = split->values.each;
  size_t room = mean + mean / 32 + MIN_SPARSE_SHARE / 4;
  split->gathers_values = true;
  request->is_assembled = request->operation & PSLITE_PULL;
  request->gathers_late = false;
  for (uint32_t route = 0; route < route_count; route++)
    split->shares[route] = (struct share){.keys = room, .values_size = room * size};
  bool fits = split_get_layout(split) == PSLITE_OK;
  for (uint32_t route = 0; route < route_count; route++)
    split->shares[route].keys = split->shares[route].values_size = 0;
  size_t first = fits ? split_sparse_wide(split, room) : 0;
  if (fits && size == 0)
    fits = scatter(split, first, room, 0);
  else if (fits && size == 4)
    fits = scatter(split, first, room, 4);
  else if (fits)
    fits = scatter(split, first, room, size);
  if (!fits) {
    memory_put_buffer(request->worker->node->memory, &request->layout);
    memset(split->shares, 0, route_count * sizeof *split->shares);
    request->is_assembled = false;
  }
  return fits;
}
