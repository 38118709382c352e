/* Divides a request into one part for each route. A run is a series of consecutive keys that take
 * the same route. If each route has a single run, the parts are slices of the caller's arrays.
 * Otherwise each part's keys are gathered, which means copied into one array. Its values are
 * gathered too, unless the runs are long enough to be sent from the caller's buffer. */
#include "kv/split.h"

#include <inttypes.h>
#include <string.h>

/* A program's placement chooses among the initial servers, and the library's among all. */
static pslite_status place(const struct request *request, uint64_t key, uint32_t *server,
                           struct error *error) {
  const pslite_worker *worker = request->worker;
  int initial_count = worker->node->settings.server_count;
  int count = worker->is_placed_by_program ? initial_count : (int)request->table->server_count;
  int chosen = worker->options.placement(worker->options.placement_context, key, initial_count);
  if (UNLIKELY(chosen < 0 || chosen >= count))
    return FAIL(error, PSLITE_INVALID,
                "the placement function put key %" PRIu64
                " on server %d, but the servers are 0 to %d",
                key, chosen, count - 1);
  *server = (uint32_t)chosen;
  return PSLITE_OK;
}

static inline pslite_status route_of(const struct request *request, uint64_t key, uint32_t *route,
                                     struct error *error) {
  const pslite_worker *worker = request->worker;
  uint32_t server = 0;
  pslite_status status =
      worker->options.placement ? place(request, key, &server, error) : PSLITE_OK;
  if (request->table->server_count > 1 &&
      (routing_follows_map(&worker->routing) || worker->routing.divides_by_key))
    server = routing_find_server(&worker->routing, request->map, key);
  struct server_routes routes = request->table->servers[server];
  *route = routes.first + (routes.count > 1 ? lane_of_key(key, routes.count) : 0);
  return status;
}

static const uint64_t *from_key(const uint64_t *array, size_t first) {
  return array ? array + first : NULL;
}

/* Makes `part` a slice of the caller's arrays, starting at the plan's first key. */
static void slice(struct request *request, struct part *part, uint32_t route,
                  const struct route_plan *plan) {
  const pslite_transfer *transfer = &request->transfer;
  struct call *call = &part->call;
  call->route = request->table->routes[route];
  part->server = call->route->dialer.route.peer->rank;
  part->values = (struct piece){
      plan->values_size ? (char *)transfer->values + plan->values_start : NULL, plan->values_size};
  part->out = (struct piece){plan->out_size ? (char *)transfer->out + plan->out_start : NULL,
                             plan->out_size};
  call->request.wire.key_count = (uint32_t)plan->keys;
  call->request.wire.value_size = plan->values_size;
  call->request.keys = transfer->keys + plan->first_key;
  call->request.lengths = from_key(transfer->lengths, plan->first_key);
  call->request.values = (struct cursor){&part->values, 0};
  call->any_lengths = request_takes_any_lengths(request);
  call->out = request->needs_assembly || request_allocates_answer(request) ? NULL : &part->out;
  call->out_size = plan->out_size;
  if (call->any_lengths)
    call->out_size = request_allocates_answer(request) ? WIRE_MAX_VALUE_SIZE : transfer->out_size;
  call->out_lengths = from_key(transfer->out_lengths, plan->first_key);
}

static void make_only_part(struct request *request, uint32_t route) {
  const pslite_transfer *transfer = &request->transfer;
  struct route_plan all;
  all.keys = transfer->key_count;
  all.values_size = transfer->values_size;
  all.out_size = transfer->out_size;
  all.first_key = 0;
  all.values_start = 0;
  all.out_start = 0;
  request->parts = &request->only_part;
  request->part_count = 1;
  slice(request, &request->only_part, route, &all);
}

static pslite_status find_key_routes(struct split *split, struct error *error) {
  const struct request *request = split->request;
  const uint64_t *keys = split->transfer->keys;
  size_t count = split->transfer->key_count;
  uint32_t *key_routes = split->key_routes;
  if (request_routes_by_hash_alone(request)) {
    struct owner_finder finder = owner_finder_of(request->map);
    for (size_t i = 0; i < count; i++)
      key_routes[i] = find_owner(finder, keys[i]);
    return PSLITE_OK;
  }
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < count && status == PSLITE_OK; i++)
    status = route_of(request, keys[i], &key_routes[i], error);
  return status;
}

/* Completes the sizes in the plans, and gives a part to each route that has keys. */
static void number_parts(struct split *split) {
  for (uint32_t route = 0; route < split->request->table->route_count; route++) {
    struct route_plan *plan = &split->plans[route];
    plan->values_size += plan->keys * split->values.each;
    plan->out_size += plan->keys * split->out.each;
    plan->part = (uint32_t)split->request->part_count;
    split->request->part_count += plan->keys != 0;
    split->runs += plan->runs;
  }
}

static void count_by_route(struct split *split) {
  const uint32_t *key_routes = split->key_routes;
  struct route_plan *plans = split->plans;
  size_t count = split->transfer->key_count;
  uint32_t previous = UINT32_MAX;
  for (size_t i = 0; i < count; previous = key_routes[i++]) {
    plans[key_routes[i]].keys++;
    plans[key_routes[i]].runs += key_routes[i] != previous;
  }
  for (size_t i = 0; split->values.array && i < count; i++)
    plans[key_routes[i]].values_size += split->values.array[i];
  for (size_t i = 0; split->out.array && i < count; i++)
    plans[key_routes[i]].out_size += split->out.array[i];
  number_parts(split);
}

/* Finds where each route's slice starts. Each route must have a single run. */
static void find_starts(struct split *split) {
  uint64_t values_start = 0, out_start = 0;
  for (size_t first = 0; first < split->transfer->key_count;) {
    struct route_plan *plan = &split->plans[split->key_routes[first]];
    plan->first_key = first;
    plan->values_start = values_start;
    plan->out_start = out_start;
    first += plan->keys;
    values_start += plan->values_size;
    out_start += plan->out_size;
  }
}

/* Whether one server's answer could overwrite values that have yet to be sent to another server.
 * That cannot happen if each key's answer replaces exactly that key's value. */
static bool answers_could_overwrite_values(const pslite_transfer *transfer) {
  uintptr_t values = (uintptr_t)transfer->values, out = (uintptr_t)transfer->out;
  if (values >= out + transfer->out_size || out >= values + transfer->values_size)
    return false;
  if (values != out || transfer->values_size != transfer->out_size ||
      !transfer->lengths != !transfer->out_lengths)
    return true;
  return transfer->lengths && memcmp(transfer->lengths, transfer->out_lengths,
                                     transfer->key_count * sizeof(uint64_t)) != 0;
}

/* ---- Parts of several runs ---- */

/* Takes the next `size` bytes from `base`. If `base` is NULL, it only adds to `used`. */
static void *take_space(char *base, size_t *used, size_t size) {
  void *room = base && size ? base + *used : NULL;
  *used += round_up(size, CACHE_LINE);
  return room;
}

/* Gives each plan its arrays in the memory at `base`, which may be NULL. Returns the total size. */
static size_t lay_out(struct split *split, char *base) {
  bool has_out_pieces = split->transfer->out_size && !split->request->needs_assembly;
  size_t used = 0;
  for (uint32_t route = 0; route < split->request->table->route_count; route++) {
    struct route_plan *plan = &split->plans[route];
    size_t array_size = plan->keys * sizeof(uint64_t);
    size_t pieces_size = plan->runs * sizeof(struct piece);
    plan->next_key = take_space(base, &used, array_size);
    plan->next_length = take_space(base, &used, split->values.array ? array_size : 0);
    plan->next_out_length = take_space(base, &used, split->out.array ? array_size : 0);
    plan->next_value = take_space(base, &used, split->gathers_values ? plan->values_size : 0);
    plan->next_piece = take_space(base, &used, split->gathers_values ? 0 : pieces_size);
    plan->next_out_piece = take_space(base, &used, has_out_pieces ? pieces_size : 0);
  }
  return used;
}

static void point_at_layout(struct part *part, const struct route_plan *plan) {
  struct call *call = &part->call;
  call->request.keys = plan->next_key;
  call->request.lengths = plan->next_length;
  call->out_lengths = plan->next_out_length;
  part->values.address = plan->next_value;
  if (plan->next_piece)
    call->request.values.piece = plan->next_piece;
  if (plan->next_out_piece)
    call->out = plan->next_out_piece;
}

/* Gathers the keys, and values of `size` bytes each, in one pass. Callers pass the common sizes as
 * constants, so that the compiler can replace the memcpy. */
static inline void gather_equal(struct split *split, size_t size) {
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  const uint32_t *key_routes = split->key_routes;
  struct route_plan *plans = split->plans;
  for (size_t i = 0, count = split->transfer->key_count; i < count; i++) {
    struct route_plan *plan = &plans[key_routes[i]];
    *plan->next_key++ = keys[i];
    if (size) {
      char *to = plan->next_value;
      plan->next_value = to + size;
      memcpy(to, values + i * size, size);
    }
  }
}

static void gather_keys_and_values(struct split *split) {
  bool copies = split->gathers_values && !split->request->defers_gather;
  size_t size = copies ? split->values.each : 0;
  if (size == 0)
    gather_equal(split, 0);
  else if (size == 4)
    gather_equal(split, 4);
  else if (size == 8)
    gather_equal(split, 8);
  else
    gather_equal(split, size);
  const char *value = split->transfer->values;
  for (size_t i = 0; split->values.array && i < split->transfer->key_count; i++) {
    struct route_plan *plan = &split->plans[split->key_routes[i]];
    uint64_t length = split->values.array[i];
    *plan->next_length++ = length;
    if (copies && length) {
      memcpy(plan->next_value, value, length);
      plan->next_value += length;
      value += length;
    }
  }
  for (size_t i = 0; split->out.array && i < split->transfer->key_count; i++)
    *split->plans[split->key_routes[i]].next_out_length++ = split->out.array[i];
}

static void add_piece(struct piece **next, const void *base, uint64_t start, uint64_t end) {
  if (*next && end > start)
    *(*next)++ = (struct piece){(char *)base + start, end - start};
}

/* Lists each run as a piece of the caller's buffers, for the buffers that are not copied. */
static void list_pieces(struct split *split) {
  const pslite_transfer *transfer = split->transfer;
  uint64_t values_end = 0, out_end = 0;
  for (size_t i = 0; i < transfer->key_count;) {
    uint32_t route = split->key_routes[i];
    uint64_t values_start = values_end, out_start = out_end;
    for (; i < transfer->key_count && split->key_routes[i] == route; i++) {
      values_end += length_at(split->values, i);
      out_end += length_at(split->out, i);
    }
    add_piece(&split->plans[route].next_piece, transfer->values, values_start, values_end);
    add_piece(&split->plans[route].next_out_piece, transfer->out, out_start, out_end);
  }
}

/* ---- Choosing how to split ---- */

/* A large layout is taken from the pool if that has room, because a van can send from the pool
 * without another copy. */
pslite_status split_get_layout(struct split *split, struct error *error) {
  struct request *request = split->request;
  pslite_node *node = request->worker->node;
  size_t size = lay_out(split, NULL);
  unsigned reach = size > 64 * KIB ? atomic_load(&node->worker->reach) : 0;
  pslite_status status = PSLITE_OK;
  if (!reach || !memory_try_pool_buffer(node->memory, size, reach, &request->layout))
    status = memory_get_buffer(node->memory, size, &request->layout, error);
  if (status == PSLITE_OK)
    lay_out(split, request->layout.address);
  return status;
}

static pslite_status open_parts(struct split *split, bool is_sliced, struct error *error) {
  struct request *request = split->request;
  size_t parts_size = request->part_count * sizeof(struct part);
  pslite_status status =
      memory_get_buffer(request->worker->node->memory, parts_size, &request->parts_buffer, error);
  if (status != PSLITE_OK)
    return status;
  request->parts = memset(request->parts_buffer.address, 0, parts_size);
  for (uint32_t route = 0; route < request->table->route_count; route++) {
    const struct route_plan *plan = &split->plans[route];
    if (plan->keys)
      slice(request, &request->parts[plan->part], route, plan);
    if (plan->keys && !is_sliced)
      point_at_layout(&request->parts[plan->part], plan);
  }
  return PSLITE_OK;
}

/* Turns each key's route into the index of its part, which assemble.c and gpu.c need. The two are
 * already equal if every route has a part. */
static void replace_routes_by_parts(struct split *split) {
  const struct request *request = split->request;
  if ((request->needs_assembly || request->defers_gather) &&
      request->part_count < request->table->route_count)
    for (size_t i = 0; i < split->transfer->key_count; i++)
      split->key_routes[i] = split->plans[split->key_routes[i]].part;
}

static pslite_status make_parts(struct split *split, struct error *error) {
  struct request *request = split->request;
  const pslite_transfer *transfer = split->transfer;
  bool is_sliced = split->runs == request->part_count;
  split->gathers_values = transfer->values_size / split->runs < LONG_RUN;
  request->needs_assembly =
      (request->operation & PSLITE_PULL) &&
      (request_takes_any_lengths(request) || answers_could_overwrite_values(transfer) ||
       (!is_sliced && transfer->out_size / split->runs < LONG_RUN));
  request->defers_gather = !is_sliced && split->gathers_values && transfer->values_size &&
                           request_defers_values(request);
  if (is_sliced)
    find_starts(split);
  pslite_status status = is_sliced ? PSLITE_OK : split_get_layout(split, error);
  if (status == PSLITE_OK)
    status = open_parts(split, is_sliced, error);
  if (status != PSLITE_OK)
    return status;
  if (!is_sliced)
    gather_keys_and_values(split);
  if (!is_sliced && (!split->gathers_values || (transfer->out_size && !request->needs_assembly)))
    list_pieces(split);
  replace_routes_by_parts(split);
  return PSLITE_OK;
}

static pslite_status split_by_route(struct request *request, struct error *error) {
  const pslite_transfer *transfer = &request->transfer;
  size_t count = transfer->key_count;
  size_t key_routes_size = round_up(count * sizeof(uint32_t), CACHE_LINE);
  size_t plans_size = request->table->route_count * sizeof(struct route_plan);
  pslite_status status = memory_get_buffer(
      request->worker->node->memory, key_routes_size + plans_size, &request->key_parts, error);
  if (status != PSLITE_OK)
    return status;
  struct split split = {.request = request,
                        .transfer = transfer,
                        .values = lengths_of(transfer->lengths, transfer->values_size, count),
                        .key_routes = (uint32_t *)(void *)request->key_parts.address,
                        .plans =
                            memset(request->key_parts.address + key_routes_size, 0, plans_size)};
  if (!request_takes_any_lengths(request))
    split.out = lengths_of(transfer->out_lengths, transfer->out_size, count);
  if (split_sparse(&split)) {
    number_parts(&split);
    replace_routes_by_parts(&split);
    return open_parts(&split, false, error);
  }
  status = find_key_routes(&split, error);
  if (status != PSLITE_OK)
    return status;
  count_by_route(&split);
  if (request->part_count > 1)
    return make_parts(&split, error);
  make_only_part(request, split.key_routes[0]);
  return PSLITE_OK;
}

pslite_status request_split(struct request *request, struct error *error) {
  const pslite_worker *worker = request->worker;
  size_t count = request->transfer.key_count;
  request->part_count = 0;
  request->needs_assembly = false;
  if (UNLIKELY(count == 0))
    return PSLITE_OK;
  if (count > 1 && (request->table->route_count > 1 || worker->options.placement))
    return split_by_route(request, error);
  uint32_t route = 0;
  pslite_status status = route_of(request, request->transfer.keys[0], &route, error);
  if (LIKELY(status == PSLITE_OK))
    make_only_part(request, route);
  return status;
}
