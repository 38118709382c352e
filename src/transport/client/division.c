#include "transport/client/division.h"

#include "transport/client/state.h"
#include "transport/gpu/stream_wait.h"
#include "transport/gpu/values.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The servers of a job whose shards move have the same number of lanes, so the index stays. */
static struct client_route *route_to(const struct call *call, uint32_t server) {
  const struct route_table *table = client_of(call_lane(call)->transport)->view.table;
  struct server_routes routes = table->servers[server];
  unsigned index = call_route(call)->index;
  return table->routes[routes.first + (index < routes.count ? index : call_lane(call)->index)];
}

bool division_take_only_route(struct call *call, const struct shard_map *map) {
  const uint64_t *keys = call->request.keys;
  uint32_t server = routing_find_server(call->routing, map, keys[0]);
  for (size_t i = 1; i < call->request.wire.key_count; i++)
    if (routing_find_server(call->routing, map, keys[i]) != server)
      return false;
  call->taken_route = route_to(call, server);
  return true;
}

static void free_division(struct task *task) {
  struct division *division = CONTAINER_OF(task, struct division, freeing);
  for (struct share *share = division->shares; share < division->shares + division->count;
       share++) {
    failure_clear(&share->call.failure);
    memory_put_buffer(division->memory, &share->call.answer);
    memory_put_buffer(division->memory, &share->call.answer_lengths);
    free(share->arrays);
  }
  free(division->key_shares);
  free(division);
}

/* Copies `size` bytes between a GPU's pieces and one buffer on the host. */
static pslite_status copy_gpu_pieces(const struct gpu_values *gpu, enum device_direction direction,
                                     const struct piece *piece, char *host, uint64_t size,
                                     struct error *error) {
  pslite_status status = PSLITE_OK;
  for (uint64_t done = 0; done < size && status == PSLITE_OK; done += piece++->size) {
    bool to_host = direction == DEVICE_TO_HOST;
    status = device_copy(gpu->buffer.device, direction, to_host ? host + done : piece->address,
                         to_host ? piece->address : host + done, min_size(piece->size, size - done),
                         error);
  }
  return status;
}

/* ---- Dividing ---- */

static struct lengths value_lengths(const struct call *call) {
  return lengths_of(call->request.lengths, call->request.wire.value_size,
                    call->request.wire.key_count);
}

static struct lengths expected_lengths(const struct call *call) {
  return lengths_of(call->out_lengths, call->any_lengths ? 0 : call->out_size,
                    call->request.wire.key_count);
}

/* Makes a division that knows each key's share, and each share's route. */
static struct division *find_shares(const struct call *call, const struct shard_map *map) {
  size_t key_count = call->request.wire.key_count;
  uint32_t *key_shares = malloc(key_count * sizeof *key_shares);
  uint32_t *numbers =
      calloc(map->server_count, sizeof *numbers); /* of each server's share, from 1 */
  uint32_t count = 0;
  for (size_t i = 0; key_shares && numbers && i < key_count; i++) {
    uint32_t *number = &numbers[routing_find_server(call->routing, map, call->request.keys[i])];
    if (!*number)
      *number = ++count;
    key_shares[i] = *number - 1;
  }
  struct division *division =
      count ? calloc(1, sizeof *division + count * sizeof(struct share)) : NULL;
  if (division) {
    *division = (struct division){.count = count,
                                  .open_count = count,
                                  .key_shares = key_shares,
                                  .memory = lane_memory(call_lane(call)),
                                  .freeing.run = free_division};
    for (uint32_t server = 0; server < map->server_count; server++)
      if (numbers[server])
        division->shares[numbers[server] - 1].call.route = route_to(call, server);
  } else {
    free(key_shares);
  }
  free(numbers);
  return division;
}

/* Adds up each share's sizes, and chooses what is copied. The answer to a push-pull is merged
 * later, because it could overwrite values that have yet to be sent to another server. */
static void measure_shares(const struct call *call, struct division *division) {
  const struct outgoing *request = &call->request;
  struct lengths values = value_lengths(call), out = expected_lengths(call);
  size_t runs = 1;
  for (size_t i = 0; i < request->wire.key_count; i++) {
    struct call *sub_call = &division->shares[division->key_shares[i]].call;
    sub_call->request.wire.key_count++;
    sub_call->request.wire.value_size += length_at(values, i);
    sub_call->out_size += length_at(out, i);
    runs += i && division->key_shares[i] != division->key_shares[i - 1];
  }
  division->gathers_values =
      request->wire.value_size / runs < LONG_RUN &&
      (!request->stream_wait || stream_wait_test(request->stream_wait) == PSLITE_OK);
  division->merges_answers = (request->wire.head.flags & WIRE_PULL) &&
                             (!call->out || call->any_lengths || request->wire.value_size ||
                              call->out_size / runs < LONG_RUN);
}

/* Takes the next `size` bytes from `*next`. */
static void *take_space(char **next, size_t size) {
  *next += size;
  return size ? *next - size : NULL;
}

static bool allocate_arrays(const struct call *call, const struct division *division,
                            struct share *share) {
  const struct wire_message *wire = &share->call.request.wire;
  size_t keys = wire->key_count * sizeof(uint64_t), pieces = wire->key_count * sizeof(struct piece);
  size_t lengths = call->request.lengths ? keys : 0, out_lengths = call->out_lengths ? keys : 0;
  size_t value_pieces = division->gathers_values ? sizeof(struct piece) : pieces;
  size_t out_pieces = division->merges_answers || !call->out_size ? 0 : pieces;
  size_t values = division->gathers_values ? wire->value_size : 0;
  char *next = malloc(keys + lengths + out_lengths + value_pieces + out_pieces + values);
  if (!(share->arrays = next))
    return false;
  share->keys = take_space(&next, keys);
  share->lengths = take_space(&next, lengths);
  share->out_lengths = take_space(&next, out_lengths);
  share->pieces = take_space(&next, value_pieces);
  share->out_pieces = take_space(&next, out_pieces);
  share->gathered_values = take_space(&next, values);
  if (division->gathers_values)
    share->pieces[0] = (struct piece){share->gathered_values, values};
  return true;
}

static void describe_sub_call(const struct call *call, const struct division *division,
                              struct share *share) {
  struct call *sub_call = &share->call;
  struct wire_message wire = call->request.wire;
  uint32_t key_count = sub_call->request.wire.key_count;
  wire.pull_size =
      call->any_lengths ? wire.pull_size / wire.key_count * key_count : sub_call->out_size;
  wire.key_count = key_count;
  wire.value_size = sub_call->request.wire.value_size;
  if (division->merges_answers)
    wire.head.flags &= (uint8_t)~WIRE_FOR_DEVICE;
  bool uses_pieces = !division->gathers_values && wire.value_size;
  sub_call->request = (struct outgoing){.wire = wire,
                                        .keys = share->keys,
                                        .lengths = share->lengths,
                                        .values = {share->pieces, 0},
                                        .region = uses_pieces ? call->request.region : NULL,
                                        .stream_wait = call->request.stream_wait,
                                        .gpu = uses_pieces ? call->request.gpu : NULL};
  sub_call->routing = call->routing;
  sub_call->type = call->type;
  sub_call->out = share->out_pieces;
  sub_call->out_lengths = share->out_lengths;
  sub_call->out_gpu = share->out_pieces ? call->out_gpu : NULL;
  sub_call->any_lengths = call->any_lengths;
  if (call->any_lengths)
    sub_call->out_size = call->out_size;
  sub_call->deadline = NEVER;
}

static void add_piece(struct piece *pieces, size_t *count, struct piece value) {
  struct piece *last = *count ? &pieces[*count - 1] : NULL;
  if (last && last->address + last->size == value.address)
    last->size += value.size;
  else
    pieces[(*count)++] = value;
}

/* A value never spans two pieces. */
static void fill_shares(const struct call *call, struct division *division,
                        const struct piece *first_piece) {
  struct lengths values = value_lengths(call), out = expected_lengths(call);
  struct cursor value_cursor = {first_piece, 0}, out_cursor = {call->out, 0};
  uint64_t value_offset = 0, out_offset = 0;
  for (size_t i = 0; i < call->request.wire.key_count; i++) {
    struct share *share = &division->shares[division->key_shares[i]];
    uint64_t length = length_at(values, i), out_length = length_at(out, i);
    size_t place = share->done_keys++;
    share->keys[place] = call->request.keys[i];
    if (share->lengths)
      share->lengths[place] = length;
    if (share->out_lengths)
      share->out_lengths[place] = out_length;
    struct piece value = {length ? cursor_at(&value_cursor, value_offset).address : NULL, length};
    if (length && share->gathered_values)
      memcpy(share->gathered_values + share->done_size, value.address, length);
    else if (length)
      add_piece(share->pieces, &share->piece_count, value);
    if (out_length && share->out_pieces)
      add_piece(share->out_pieces, &share->out_piece_count,
                (struct piece){cursor_at(&out_cursor, out_offset).address, out_length});
    share->done_size += length;
    value_offset += length;
    out_offset += out_length;
  }
}

/* Values that must be gathered from a GPU are first copied to the host all at once. If that fails,
 * they are sent from the GPU piece by piece. */
static struct piece fetch_gpu_values(const struct call *call, struct division *division) {
  if (!call->request.gpu || !division->gathers_values)
    return (struct piece){0};
  struct piece copy = {malloc(call->request.wire.value_size), call->request.wire.value_size};
  struct error ignored;
  division->gathers_values =
      copy.address && copy_gpu_pieces(call->request.gpu, DEVICE_TO_HOST, call->first_piece,
                                      copy.address, copy.size, &ignored) == PSLITE_OK;
  return copy;
}

bool division_create(struct call *call, const struct shard_map *map) {
  struct division *division = find_shares(call, map);
  if (!division)
    return false;
  measure_shares(call, division);
  struct piece copy = fetch_gpu_values(call, division);
  bool has_memory = true;
  for (uint32_t i = 0; has_memory && i < division->count; i++) {
    has_memory = allocate_arrays(call, division, &division->shares[i]);
    describe_sub_call(call, division, &division->shares[i]);
  }
  if (has_memory) {
    fill_shares(call, division, copy.size && division->gathers_values ? &copy : call->first_piece);
    call->division = division;
  } else {
    free_division(&division->freeing);
  }
  free(copy.address);
  return has_memory;
}

/* ---- Joining ---- */

/* Copies each key's value from the answer of its share to `out`. `lengths` may be NULL. */
static void interleave(const struct call *call, const struct piece *out, uint64_t *lengths) {
  struct division *division = call->division;
  struct cursor cursor = {out, 0};
  uint64_t offset = 0;
  for (uint32_t i = 0; i < division->count; i++)
    division->shares[i].done_keys = division->shares[i].done_size = 0;
  for (size_t i = 0; i < call->request.wire.key_count; i++) {
    struct share *share = &division->shares[division->key_shares[i]];
    uint64_t length = length_at(call_answer_lengths(&share->call), share->done_keys++);
    if (lengths)
      lengths[i] = length;
    if (length)
      memcpy(cursor_at(&cursor, offset).address, share->call.answer.address + share->done_size,
             length);
    share->done_size += length;
    offset += length;
  }
}

static pslite_status merge_answers(struct call *call, struct error *error) {
  struct memory *memory = call->division->memory;
  if (call->answer_size > call->out_size)
    return FAIL(error, PSLITE_WRONG_SIZE,
                "its answer has %" PRIu64 " bytes, but `out` holds only %" PRIu64,
                call->answer_size, call->out_size);
  pslite_status status = PSLITE_OK;
  if (call->any_lengths || call->out_lengths)
    status = memory_get_buffer(memory, call->request.wire.key_count * sizeof(uint64_t),
                               &call->answer_lengths, error);
  bool uses_buffer = call->answer_size && (!call->out || call->out_gpu);
  if (status == PSLITE_OK && uses_buffer)
    status = memory_get_buffer(memory, call->answer_size, &call->answer, error);
  if (status != PSLITE_OK)
    return status;
  struct piece buffer = {call->answer.address, call->answer_size};
  interleave(call, uses_buffer ? &buffer : call->out,
             (uint64_t *)(void *)call->answer_lengths.address);
  if (call->out_gpu) {
    status = copy_gpu_pieces(call->out_gpu, DEVICE_FROM_HOST, call->out, buffer.address,
                             buffer.size, error);
    memory_put_buffer(memory, &call->answer);
  }
  return status;
}

pslite_status division_join(struct call *call, struct error *error) {
  struct division *division = call->division;
  loop_queue_callback(&call_lane(call)->loop, &division->freeing);
  const struct failure *worst = NULL;
  bool has_success = false;
  call->fate = division->shares[0].call.fate;
  for (uint32_t i = 0; i < division->count; i++) {
    const struct call *sub_call = &division->shares[i].call;
    if (sub_call->fate != call->fate)
      call->fate = PSLITE_FATE_UNKNOWN;
    if (sub_call->failure.status == PSLITE_OK)
      has_success = true;
    else if (!worst || worst->status == PSLITE_CANCELLED)
      worst = &sub_call->failure;
    call->answer_size += sub_call->answer_size;
  }
  if (!worst)
    return division->merges_answers ? merge_answers(call, error) : PSLITE_OK;
  failure_format(&call->failure, worst->status, "%s%s", failure_message(worst),
                 has_success && (call->request.wire.head.flags & WIRE_PUSH)
                     ? "\n  Shards have moved, and the keys that other servers own now have been "
                       "pushed, so don't repeat them."
                     : "");
  return PSLITE_OK;
}
