/* Sparse requests. The hash gives each server nearly the same share of many keys. So where their
 * values are short and equal, one pass can place and gather them, into room for a little more than
 * the mean. */
#include "kv/placement.h"
#include "kv/split.h"

#include <sched.h>
#include <string.h>

#define MIN_SPARSE_SHARE 1024
#define MAX_SPARSE_VALUE (LONG_RUN / 4)

/* From this many keys on, placing takes dozens of times as long as starting a thread. */
#define MIN_HELPED_KEYS ((size_t)1 << 20)
#define MAX_HELPED_SERVERS 1024

static bool is_sparse(const struct split *split) {
  const pslite_worker *worker = split->request->worker;
  return worker_routes_by_hash_alone(worker) &&
         split->transfer->key_count / worker->table.route_count >= MIN_SPARSE_SHARE &&
         !split->values.array && split->values.each <= MAX_SPARSE_VALUE && !split->out.array &&
         split->out.each <= MAX_SPARSE_VALUE && !request_values_come_late(split->request);
}

static inline bool scatter(struct split *split, size_t first, size_t room, size_t size) {
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  uint32_t *owners = split->request->is_assembled ? split->owners : NULL;
  uint32_t server_count = split->request->worker->table.server_count;
  struct share *shares = split->shares;
  for (size_t i = first, count = split->transfer->key_count; i < count; i++) {
    uint64_t key = keys[i];
    uint32_t server = shard_map_first_server(key, server_count);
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

/* From key `first` on, each share growing upwards. */
static bool scatter_rest(struct split *split, size_t first, size_t room) {
  size_t size = split->values.each;
  first = split_sparse_wide(split, first, room);
  return size == 0   ? scatter(split, first, room, 0)
         : size == 4 ? scatter(split, first, room, 4)
                     : scatter(split, first, room, size);
}

/* ---- A second thread ---- */

/* It takes the first keys, last to first, and each share grows downwards from where the rest of it
 * begins. So the two ends meet, in order, though neither was counted beforehand. */
struct helper {
  struct split *split;
  size_t key_count, room;
  bool fits;
};

struct descent {
  uint64_t *keys_end;
  char *values_end;
  size_t count;
};

static inline bool descend(const struct helper *helper, struct descent *descents, size_t size) {
  const struct split *split = helper->split;
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  uint32_t *owners = split->request->is_assembled ? split->owners : NULL;
  uint32_t server_count = split->request->worker->table.server_count;
  for (size_t i = helper->key_count, room = helper->room; i-- > 0;) {
    uint64_t key = keys[i];
    uint32_t server = shard_map_first_server(key, server_count);
    struct descent *descent = &descents[server];
    size_t depth = ++descent->count;
    if (UNLIKELY(depth > room))
      return false;
    *(descent->keys_end - depth) = key;
    if (size)
      memcpy(descent->values_end - depth * size, values + i * size, size);
    if (owners)
      owners[i] = server;
  }
  return true;
}

static void *scatter_first(void *context) {
  struct helper *helper = context;
  struct share *shares = helper->split->shares;
  uint32_t server_count = helper->split->request->worker->table.server_count;
  size_t size = helper->split->values.each;
  struct descent descents[MAX_HELPED_SERVERS];
  for (uint32_t server = 0; server < MAX_HELPED_SERVERS; server++) {
    const struct share *share = &shares[server < server_count ? server : 0];
    descents[server] = (struct descent){share->next_key, share->next_value, 0};
  }
  helper->fits = size == 0   ? descend(helper, descents, 0)
                 : size == 4 ? descend(helper, descents, 4)
                             : descend(helper, descents, size);
  for (uint32_t server = 0; server < server_count; server++)
    shares[server].keys_below = descents[server].count;
  return NULL;
}

static size_t keys_for_helper(const struct split *split) {
  size_t count = split->transfer->key_count;
  cpu_set_t cpus;
  if (count < MIN_HELPED_KEYS || split->request->worker->table.server_count > MAX_HELPED_SERVERS ||
      sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) < 2)
    return 0;
  /* Going downwards is the slower way. */
  return count / 100 * (split_sparse_is_wide(split) ? 30 : 44);
}

/* ---- The whole ---- */

static size_t room_for(size_t key_count, uint32_t route_count) {
  size_t mean = key_count / route_count;
  return key_count ? mean + mean / 32 + MIN_SPARSE_SHARE / 4 : 0;
}

static void shift(struct share *share, ptrdiff_t keys, size_t size) {
  share->next_key += keys;
  if (size)
    share->next_value += keys * (ptrdiff_t)size;
}

static bool scatter_all(struct split *split, struct helper *helper, size_t room) {
  uint32_t route_count = split->request->worker->table.route_count;
  for (struct share *share = split->shares; share < split->shares + route_count; share++) {
    share->keys = share->values_size = 0;
    shift(share, (ptrdiff_t)helper->room, split->values.each);
  }
  if (!helper->key_count)
    return scatter_rest(split, 0, room);
  pthread_t thread;
  struct error ignored;
  bool has_thread =
      thread_start(&thread, "pslite-place", scatter_first, helper, &ignored) == PSLITE_OK;
  bool fits = scatter_rest(split, helper->key_count, room);
  if (has_thread)
    pthread_join(thread, NULL);
  else
    scatter_first(helper);
  if (!fits || !helper->fits)
    return false;
  for (struct share *share = split->shares; share < split->shares + route_count; share++) {
    share->keys += share->keys_below;
    shift(share, -(ptrdiff_t)share->keys_below, split->values.each);
  }
  return true;
}

/* Repeated keys can overflow the room; the general way then takes over. */
bool split_sparse(struct split *split) {
  if (!is_sparse(split))
    return false;
  struct request *request = split->request;
  uint32_t route_count = request->worker->table.route_count;
  struct helper helper = {.split = split, .key_count = keys_for_helper(split)};
  helper.room = room_for(helper.key_count, route_count);
  size_t room = room_for(split->transfer->key_count - helper.key_count, route_count);
  split->gathers_values = true;
  request->is_assembled = request->operation & PSLITE_PULL;
  request->gathers_late = false;
  size_t most = helper.room + room;
  for (uint32_t route = 0; route < route_count; route++)
    split->shares[route] = (struct share){.keys = most, .values_size = most * split->values.each};
  struct error ignored;
  bool fits = split_get_layout(split, &ignored) == PSLITE_OK && scatter_all(split, &helper, room);
  if (!fits) {
    memory_put_buffer(request->worker->node->memory, &request->layout);
    memset(split->shares, 0, route_count * sizeof *split->shares);
    request->is_assembled = false;
  }
  return fits;
}
