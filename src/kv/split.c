/* Cuts a request into a part for each route. Keys that follow each other on one route make a run.
 * A part of one run is a slice of the caller's arrays. Otherwise its keys are gathered, and its
 * values too unless the runs are long enough to be sent from where they lie. */
#include "kv/split.h"

#include "kv/placement.h"

#include <inttypes.h>
#include <string.h>

static pslite_status refuse_placement(const pslite_worker *worker, uint64_t key, int server,
                                      struct error *error) {
  return FAIL(error, PSLITE_INVALID,
              "the placement function put key %" PRIu64
              " on server %d, but the servers are 0 to %u",
              key, server, worker->table.server_count - 1);
}

static inline pslite_status route_of(const pslite_worker *worker, uint64_t key, uint32_t *route,
                                     struct error *error) {
  uint32_t server = 0;
  if (worker->options.placement) {
    int chosen = worker->options.placement(worker->options.placement_context, key,
                                           (int)worker->table.server_count);
    if (UNLIKELY(chosen < 0 || (uint32_t)chosen >= worker->table.server_count))
      return refuse_placement(worker, key, chosen, error);
    server = (uint32_t)chosen;
  } else {
    server = shard_map_server(worker->shard_map, key);
  }
  struct server_routes routes = worker->table.servers[server];
  *route = routes.first + (routes.count > 1 ? placement_route(key, routes.count) : 0);
  return PSLITE_OK;
}

static int server_of(const pslite_worker *worker, uint32_t route) {
  uint32_t low = 0, high = worker->table.server_count - 1;
  while (low < high) {
    uint32_t middle = (low + high + 1) / 2;
    if (worker->table.servers[middle].first <= route)
      low = middle;
    else
      high = middle - 1;
  }
  return (int)low;
}

static const uint64_t *from_key(const uint64_t *array, size_t first) {
  return array ? array + first : NULL;
}

/* Makes `part` the caller's own arrays from the share's first key on. */
static void slice(struct request *request, struct part *part, uint32_t route,
                  const struct share *share) {
  const pslite_transfer *transfer = &request->transfer;
  struct call *call = &part->call;
  part->server = server_of(request->worker, route);
  part->values =
      (struct piece){share->values_size ? (char *)transfer->values + share->values_start : NULL,
                     share->values_size};
  part->out = (struct piece){share->out_size ? (char *)transfer->out + share->out_start : NULL,
                             share->out_size};
  call->route = &request->worker->table.routes[route];
  call->request.wire.key_count = (uint32_t)share->keys;
  call->request.wire.value_size = share->values_size;
  call->request.keys = transfer->keys + share->first_key;
  call->request.lengths = from_key(transfer->lengths, share->first_key);
  call->request.values = (struct cursor){&part->values, 0};
  call->any_lengths = request_takes_any_lengths(request);
  call->out = request->is_assembled || request_sizes_answer(request) ? NULL : &part->out;
  call->out_size = share->out_size;
  if (call->any_lengths)
    call->out_size = request_sizes_answer(request) ? WIRE_MAX_VALUE_SIZE : transfer->out_size;
  call->out_lengths = from_key(transfer->out_lengths, share->first_key);
}

static void make_only_part(struct request *request, uint32_t route) {
  const pslite_transfer *transfer = &request->transfer;
  struct share all;
  all.keys = transfer->key_count;
  all.values_size = transfer->values_size;
  all.out_size = transfer->out_size;
  all.first_key = 0;
  all.values_start = 0;
  all.out_start = 0;
  request->parts = &request->only;
  request->part_count = 1;
  slice(request, &request->only, route, &all);
}

static pslite_status find_owners(struct split *split, struct error *error) {
  const pslite_worker *worker = split->request->worker;
  const uint64_t *keys = split->transfer->keys;
  size_t count = split->transfer->key_count;
  uint32_t *owners = split->owners;
  if (worker_routes_by_hash_alone(worker)) {
    uint32_t server_count = worker->table.server_count;
    for (size_t i = 0; i < count; i++)
      owners[i] = shard_map_first_server(keys[i], server_count);
    return PSLITE_OK;
  }
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < count && status == PSLITE_OK; i++)
    status = route_of(worker, keys[i], &owners[i], error);
  return status;
}

static void number_parts(struct split *split) {
  for (uint32_t route = 0; route < split->request->worker->table.route_count; route++) {
    struct share *share = &split->shares[route];
    share->values_size += share->keys * split->values.each;
    share->out_size += share->keys * split->out.each;
    share->part = (uint32_t)split->request->part_count;
    split->request->part_count += share->keys != 0;
    split->runs += share->runs;
  }
}

static void count_shares(struct split *split) {
  const uint32_t *owners = split->owners;
  struct share *shares = split->shares;
  size_t count = split->transfer->key_count;
  uint32_t previous = UINT32_MAX;
  for (size_t i = 0; i < count; previous = owners[i++]) {
    shares[owners[i]].keys++;
    shares[owners[i]].runs += owners[i] != previous;
  }
  for (size_t i = 0; split->values.array && i < count; i++)
    shares[owners[i]].values_size += split->values.array[i];
  for (size_t i = 0; split->out.array && i < count; i++)
    shares[owners[i]].out_size += split->out.array[i];
  number_parts(split);
}

/* Where each route has one run. */
static void find_starts(struct split *split) {
  uint64_t values_start = 0, out_start = 0;
  for (size_t first = 0; first < split->transfer->key_count;) {
    struct share *share = &split->shares[split->owners[first]];
    share->first_key = first;
    share->values_start = values_start;
    share->out_start = out_start;
    first += share->keys;
    values_start += share->values_size;
    out_start += share->out_size;
  }
}

/* One server's answer must not land on values that another has yet to read. */
static bool answers_could_trample(const pslite_transfer *transfer) {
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

/* With `base` NULL this only measures. */
static void *carve(char *base, size_t *used, size_t size) {
  void *room = base && size ? base + *used : NULL;
  *used += round_up(size, CACHE_LINE);
  return room;
}

static size_t lay_out(struct split *split, char *base) {
  bool has_out_pieces = split->transfer->out_size && !split->request->is_assembled;
  size_t used = 0;
  for (uint32_t route = 0; route < split->request->worker->table.route_count; route++) {
    struct share *share = &split->shares[route];
    size_t array_size = share->keys * sizeof(uint64_t);
    size_t pieces_size = share->runs * sizeof(struct piece);
    share->next_key = carve(base, &used, array_size);
    share->next_length = carve(base, &used, split->values.array ? array_size : 0);
    share->next_out_length = carve(base, &used, split->out.array ? array_size : 0);
    share->next_value = carve(base, &used, split->gathers_values ? share->values_size : 0);
    share->next_piece = carve(base, &used, split->gathers_values ? 0 : pieces_size);
    share->next_out_piece = carve(base, &used, has_out_pieces ? pieces_size : 0);
  }
  return used;
}

static void point_at_layout(struct part *part, const struct share *share) {
  struct call *call = &part->call;
  call->request.keys = share->next_key;
  call->request.lengths = share->next_length;
  call->out_lengths = share->next_out_length;
  part->values.address = share->next_value;
  if (share->next_piece)
    call->request.values.piece = share->next_piece;
  if (share->next_out_piece)
    call->out = share->next_out_piece;
}

/* The common sparse request: one pass, with a size that the compiler knows. */
static inline void gather_equal(struct split *split, size_t size) {
  const uint64_t *keys = split->transfer->keys;
  const char *values = split->transfer->values;
  const uint32_t *owners = split->owners;
  struct share *shares = split->shares;
  for (size_t i = 0, count = split->transfer->key_count; i < count; i++) {
    struct share *share = &shares[owners[i]];
    *share->next_key++ = keys[i];
    if (size) {
      char *to = share->next_value;
      share->next_value = to + size;
      memcpy(to, values + i * size, size);
    }
  }
}

static void gather_keys_and_values(struct split *split) {
  bool copies = split->gathers_values && !split->request->gathers_late;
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
    struct share *share = &split->shares[split->owners[i]];
    uint64_t length = split->values.array[i];
    *share->next_length++ = length;
    if (copies && length) {
      memcpy(share->next_value, value, length);
      share->next_value += length;
      value += length;
    }
  }
  for (size_t i = 0; split->out.array && i < split->transfer->key_count; i++)
    *split->shares[split->owners[i]].next_out_length++ = split->out.array[i];
}

static void add_piece(struct piece **next, const void *base, uint64_t start, uint64_t end) {
  if (*next && end > start)
    *(*next)++ = (struct piece){(char *)base + start, end - start};
}

static void list_pieces(struct split *split) {
  const pslite_transfer *transfer = split->transfer;
  uint64_t values_end = 0, out_end = 0;
  for (size_t i = 0; i < transfer->key_count;) {
    uint32_t route = split->owners[i];
    uint64_t values_start = values_end, out_start = out_end;
    for (; i < transfer->key_count && split->owners[i] == route; i++) {
      values_end += length_at(split->values, i);
      out_end += length_at(split->out, i);
    }
    add_piece(&split->shares[route].next_piece, transfer->values, values_start, values_end);
    add_piece(&split->shares[route].next_out_piece, transfer->out, out_start, out_end);
  }
}

/* ---- The whole ---- */

/* Gathered keys and values are built where the van can send them from, if the pool has room. */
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
  for (uint32_t route = 0; route < request->worker->table.route_count; route++) {
    const struct share *share = &split->shares[route];
    if (share->keys)
      slice(request, &request->parts[share->part], route, share);
    if (share->keys && !is_sliced)
      point_at_layout(&request->parts[share->part], share);
  }
  return PSLITE_OK;
}

/* Those who read the owners later want parts, not routes. */
static void renumber_owners(struct split *split) {
  const struct request *request = split->request;
  if ((request->is_assembled || request->gathers_late) &&
      request->part_count < request->worker->table.route_count)
    for (size_t i = 0; i < split->transfer->key_count; i++)
      split->owners[i] = split->shares[split->owners[i]].part;
}

static pslite_status make_parts(struct split *split, struct error *error) {
  struct request *request = split->request;
  const pslite_transfer *transfer = split->transfer;
  bool is_sliced = split->runs == request->part_count;
  split->gathers_values = transfer->values_size / split->runs < LONG_RUN;
  request->is_assembled = (request->operation & PSLITE_PULL) &&
                          (request_takes_any_lengths(request) || answers_could_trample(transfer) ||
                           (!is_sliced && transfer->out_size / split->runs < LONG_RUN));
  request->gathers_late = !is_sliced && split->gathers_values && transfer->values_size &&
                          request_values_come_late(request);
  if (is_sliced)
    find_starts(split);
  pslite_status status = is_sliced ? PSLITE_OK : split_get_layout(split, error);
  if (status == PSLITE_OK)
    status = open_parts(split, is_sliced, error);
  if (status != PSLITE_OK)
    return status;
  if (!is_sliced)
    gather_keys_and_values(split);
  if (!is_sliced && (!split->gathers_values || (transfer->out_size && !request->is_assembled)))
    list_pieces(split);
  renumber_owners(split);
  return PSLITE_OK;
}

static pslite_status split_by_route(struct request *request, struct error *error) {
  const pslite_transfer *transfer = &request->transfer;
  size_t count = transfer->key_count;
  size_t owners_size = round_up(count * sizeof(uint32_t), CACHE_LINE);
  size_t shares_size = request->worker->table.route_count * sizeof(struct share);
  pslite_status status = memory_get_buffer(request->worker->node->memory, owners_size + shares_size,
                                           &request->owners, error);
  if (status != PSLITE_OK)
    return status;
  struct split split = {.request = request,
                        .transfer = transfer,
                        .values = lengths_of(transfer->lengths, transfer->values_size, count),
                        .owners = (uint32_t *)(void *)request->owners.address,
                        .shares = memset(request->owners.address + owners_size, 0, shares_size)};
  if (!request_takes_any_lengths(request))
    split.out = lengths_of(transfer->out_lengths, transfer->out_size, count);
  if (split_sparse(&split)) {
    number_parts(&split);
    renumber_owners(&split);
    return open_parts(&split, false, error);
  }
  status = find_owners(&split, error);
  if (status != PSLITE_OK)
    return status;
  count_shares(&split);
  if (request->part_count > 1)
    return make_parts(&split, error);
  make_only_part(request, split.owners[0]);
  return PSLITE_OK;
}

pslite_status request_split(struct request *request, struct error *error) {
  const pslite_worker *worker = request->worker;
  size_t count = request->transfer.key_count;
  request->part_count = 0;
  request->is_assembled = false;
  if (UNLIKELY(count == 0))
    return PSLITE_OK;
  if (count > 1 && (worker->table.route_count > 1 || worker->options.placement))
    return split_by_route(request, error);
  uint32_t route = 0;
  pslite_status status = route_of(worker, request->transfer.keys[0], &route, error);
  if (LIKELY(status == PSLITE_OK))
    make_only_part(request, route);
  return status;
}
