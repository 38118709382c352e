/* A faster way to split a sparse request, which has many keys with short values of equal length.
 * The hash gives each server nearly the same number of keys. So the keys are not counted first.
 * Each server gets room for a little more than the mean, and one pass places and copies them. */
#include "kv/split.h"

#include <sched.h>
#include <string.h>

#define MIN_KEYS_PER_SERVER 1024
#define MAX_SPARSE_VALUE (LONG_RUN / 4)
#define TWO_THREAD_MAX_SERVERS 1024

static bool is_sparse(const struct split *split) {
  return request_routes_by_hash_alone(split->request) &&
         split->transfer->key_count / split->request->table->route_count >= MIN_KEYS_PER_SERVER &&
         !split->values.array && split->values.each <= MAX_SPARSE_VALUE && !split->out.array &&
         split->out.each <= MAX_SPARSE_VALUE && !request_defers_values(split->request);
}

/* Appends each key from `first` on, and its value of `size` bytes, to its server's arrays. Returns
 * false if a server would get more than `room` keys. */
static inline bool scatter_forwards(struct split *split, size_t first, size_t room, size_t size) {
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  uint32_t *key_routes = split->request->needs_assembly ? split->key_routes : NULL;
  struct owner_finder finder = owner_finder_of(split->request->map);
  struct route_plan *plans = split->plans;
  for (size_t i = first, count = split->transfer->key_count; i < count; i++) {
    uint64_t key = keys[i];
    uint32_t server = find_owner(finder, key);
    struct route_plan *plan = &plans[server];
    size_t place = plan->keys++;
    if (UNLIKELY(place == room))
      return false;
    plan->next_key[place] = key;
    if (size)
      memcpy(plan->next_value + place * size, values + i * size, size);
    if (key_routes)
      key_routes[i] = server;
  }
  return true;
}

/* Scatters the keys from `first` on, with the fastest loop that suits the size of the values. */
static bool scatter_rest(struct split *split, size_t first, size_t room) {
  size_t size = split->values.each;
  struct sparse_range range = {
      .origin = first, .count = split->transfer->key_count - first, .room = room};
  if (!split_sparse_avx512(split, &range))
    return false;
  for (uint32_t server = 0; range.done && server < split->request->table->server_count; server++)
    split->plans[server].keys = range.counts[server];
  first += range.done;
  return size == 0   ? scatter_forwards(split, first, room, 0)
         : size == 4 ? scatter_forwards(split, first, room, 4)
                     : scatter_forwards(split, first, room, size);
}

/* ---- A second thread ---- */

/* The second thread takes the first `key_count` keys, in reverse order. It fills each server's
 * arrays backwards, from the place where the issuing thread starts to fill them forwards. The two
 * halves then join in the right order, although neither was counted beforehand. */
struct second_thread {
  struct split *split;
  size_t key_count, room;
  bool fits;
};

struct backward_cursor {
  uint64_t *keys_end;
  char *values_end;
  size_t count;
};

static inline bool scatter_backwards(const struct second_thread *second, size_t end,
                                     struct backward_cursor *cursors, size_t size) {
  const struct split *split = second->split;
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  uint32_t *key_routes = split->request->needs_assembly ? split->key_routes : NULL;
  struct owner_finder finder = owner_finder_of(split->request->map);
  for (size_t i = end, room = second->room; i-- > 0;) {
    uint64_t key = keys[i];
    uint32_t server = find_owner(finder, key);
    struct backward_cursor *cursor = &cursors[server];
    size_t depth = ++cursor->count;
    if (UNLIKELY(depth > room))
      return false;
    *(cursor->keys_end - depth) = key;
    if (size)
      memcpy(cursor->values_end - depth * size, values + i * size, size);
    if (key_routes)
      key_routes[i] = server;
  }
  return true;
}

static void *run_second_thread(void *context) {
  struct second_thread *second = context;
  struct route_plan *plans = second->split->plans;
  uint32_t server_count = second->split->request->table->server_count;
  size_t size = second->split->values.each;
  struct sparse_range range = {.origin = second->key_count,
                               .count = second->key_count,
                               .room = second->room,
                               .is_backwards = true};
  if (!split_sparse_avx512(second->split, &range))
    return NULL;
  size_t end = second->key_count - range.done;
  struct backward_cursor cursors[TWO_THREAD_MAX_SERVERS];
  for (uint32_t server = 0; server < TWO_THREAD_MAX_SERVERS; server++) {
    const struct route_plan *plan = &plans[server < server_count ? server : 0];
    cursors[server] = (struct backward_cursor){
        plan->next_key, plan->next_value, server < AVX512_MAX_SERVERS ? range.counts[server] : 0};
  }
  second->fits = size == 0   ? scatter_backwards(second, end, cursors, 0)
                 : size == 4 ? scatter_backwards(second, end, cursors, 4)
                             : scatter_backwards(second, end, cursors, size);
  for (uint32_t server = 0; server < server_count; server++)
    plans[server].second_thread_keys = cursors[server].count;
  return NULL;
}

static size_t keys_for_second_thread(const struct split *split) {
  size_t count = split->transfer->key_count;
  cpu_set_t cpus;
  if (count < SPARSE_LARGE_KEYS || split->request->table->server_count > TWO_THREAD_MAX_SERVERS ||
      sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) < 2)
    return 0;
  /* The second thread gets less than half of the keys, because it starts later, and because
   * the plain loop is slower backwards. */
  return count / 100 * 46;
}

/* ---- Splitting with one thread or two ---- */

/* Every server gets the room that the one with the most shards needs. */
static size_t room_for(size_t key_count, const struct shard_map *map) {
  size_t most_shards = 0;
  for (uint32_t rank = 0; rank < map->server_count; rank++)
    most_shards = max_size(most_shards, map->ranks[rank].shard_count);
  size_t mean = key_count * most_shards / map->shard_count;
  return key_count ? round_up(mean + mean / 32 + MIN_KEYS_PER_SERVER / 4, SPARSE_ALIGNMENT) : 0;
}

static void shift(struct route_plan *plan, ptrdiff_t keys, size_t size) {
  plan->next_key += keys;
  if (size)
    plan->next_value += keys * (ptrdiff_t)size;
}

static bool scatter_all(struct split *split, struct second_thread *second, size_t room) {
  uint32_t route_count = split->request->table->route_count;
  for (struct route_plan *plan = split->plans; plan < split->plans + route_count; plan++) {
    plan->keys = plan->values_size = 0;
    shift(plan, (ptrdiff_t)second->room, split->values.each);
  }
  if (!second->key_count)
    return scatter_rest(split, 0, room);
  pthread_t thread;
  struct error ignored;
  bool has_thread =
      thread_start(&thread, "pslite-place", run_second_thread, second, &ignored) == PSLITE_OK;
  bool fits = scatter_rest(split, second->key_count, room);
  if (has_thread)
    pthread_join(thread, NULL);
  else
    run_second_thread(second);
  if (!fits || !second->fits)
    return false;
  for (struct route_plan *plan = split->plans; plan < split->plans + route_count; plan++) {
    plan->keys += plan->second_thread_keys;
    shift(plan, -(ptrdiff_t)plan->second_thread_keys, split->values.each);
  }
  return true;
}

/* Repeated keys can give one server more keys than it has room for. This function then undoes its
 * work, and split.c splits the request in the general way. */
bool split_sparse(struct split *split) {
  if (!is_sparse(split))
    return false;
  struct request *request = split->request;
  uint32_t route_count = request->table->route_count;
  struct second_thread second = {.split = split, .key_count = keys_for_second_thread(split)};
  second.room = room_for(second.key_count, request->map);
  size_t room = room_for(split->transfer->key_count - second.key_count, request->map);
  split->gathers_values = true;
  request->needs_assembly = request->operation & PSLITE_PULL;
  request->defers_gather = false;
  size_t most = second.room + room;
  for (uint32_t route = 0; route < route_count; route++)
    split->plans[route] =
        (struct route_plan){.keys = most, .values_size = most * split->values.each};
  struct error ignored;
  bool fits = split_get_layout(split, &ignored) == PSLITE_OK && scatter_all(split, &second, room);
  if (!fits) {
    memory_put_buffer(request->worker->node->memory, &request->layout);
    memset(split->plans, 0, route_count * sizeof *split->plans);
    request->needs_assembly = false;
  }
  return fits;
}
