/* The server: adds pushes into its store, and answers pulls from it. A key always comes to the same
 * thread, so the store needs no lock. */
#include "throughput/throughput.h"

#include <string.h>

/* NULL for a request that our own options would not have made. */
static char *find_value(const struct server *server, const pslite_request *request) {
  size_t size = request->operation & PSLITE_PUSH ? request->values_size : request->pull_size;
  if (request->key_count != 1 || request->keys[0] >= server->key_count ||
      size != server->work->size)
    return NULL;
  size_t offset = request->keys[0] / server->server_count * server->work->stride;
  return block_twin(&server->store, server->store.bytes + offset);
}

static char *value_of(const struct server *server, pslite_request *request) {
  if (!request->user)
    request->user = find_value(server, request);
  return request->user;
}

static void *place_value(void *context, pslite_request *request) {
  return value_of(context, request);
}

static void add_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                      size_t size) {
  char *value = value_of(context, request);
  if (value)
    floats_add((float *)(value + offset), bytes, size);
}

static void discard_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                          size_t size) {
  char *value = value_of(context, request);
  if (value && request->command == COMMAND_CHECKED)
    memcpy(value + offset, bytes, size);
}

/* A key's next push is issued only once its worker has this answer, so nothing need wait for it. */
static void answer_released(void *context) {
  (void)context;
}

static void handle(void *context, pslite_request *request) {
  const struct server *server = context;
  pslite_answer answer = {.struct_size = sizeof answer,
                          .values = value_of(server, request),
                          .values_size = server->work->size,
                          .released = answer_released};
  if (!answer.values)
    pslite_reject(request, "this server was started with another --size or --inflight");
  else if (pslite_reply(request, request->operation & PSLITE_PULL ? &answer : NULL) ==
           PSLITE_INVALID)
    pslite_reject(request, pslite_last_error());
}

static void add_whole(void *context, pslite_request *request) {
  const struct server *server = context;
  void *taken = NULL;
  if (server->work->handler == HANDLER_TAKE && pslite_take_values(request, &taken) != PSLITE_OK) {
    pslite_reject(request, pslite_last_error());
    return;
  }
  add_chunk(context, request, 0, taken ? taken : request->values, request->values_size);
  handle(context, request);
  if (taken)
    pslite_free(server->node, taken);
}

static void tell_stats(void *context, pslite_message *command) {
  const struct server *server = context;
  pslite_stats stats = {.struct_size = sizeof stats};
  if (pslite_get_stats(server->node, &stats) == PSLITE_OK)
    pslite_reply_command(command, &stats, sizeof stats);
  else
    pslite_reject_command(command, pslite_last_error());
}

bool server_start(struct server *server, pslite_node *node, const struct work *work) {
  *server = (struct server){
      .work = work,
      .node = node,
      .server_count = (uint64_t)pslite_count(node, PSLITE_SERVER),
      .key_count = (uint64_t)pslite_count(node, PSLITE_WORKER) * work->inflight,
  };
  pslite_server_options options = {
      .struct_size = sizeof options, .handle = handle, .context = server};
  if (work->handler == HANDLER_SUM)
    options.chunk = add_chunk;
  else if (work->handler != HANDLER_DISCARD)
    options.handle = add_whole;
  else if (work->server_memory == MEMORY_HOST &&
           (work->buffers == BUFFERS_HEAP || work->memory == MEMORY_CUDA))
    options.chunk = discard_chunk;
  else
    options.place = place_value;
  size_t places = (server->key_count + server->server_count - 1) / server->server_count;
  return block_open(&server->store, node, work, places, work->server_memory) &&
         succeeded(pslite_serve(node, &options)) &&
         succeeded(pslite_serve_commands(node, 0, tell_stats, server));
}

static void add_stats(void *context, const pslite_message *reply) {
  pslite_stats *total = context, stats = {0};
  memcpy(&stats, reply->body, reply->body_size < sizeof stats ? reply->body_size : sizeof stats);
  total->pinned_bytes += stats.pinned_bytes;
  total->pinned_regions += stats.pinned_regions;
  total->registrations += stats.registrations;
  total->requests += stats.requests;
  total->copied_bytes += stats.copied_bytes;
  total->work_requests += stats.work_requests;
  total->doorbells += stats.doorbells;
  total->completions += stats.completions;
}

bool server_fetch_stats(pslite_node *node, pslite_stats *total) {
  *total = (pslite_stats){.struct_size = sizeof *total};
  pslite_command command = {.struct_size = sizeof command,
                            .roles = PSLITE_SERVER,
                            .rank = PSLITE_EVERY_RANK,
                            .replied = add_stats,
                            .context = total};
  pslite_ticket *ticket = NULL;
  bool fetched = succeeded(pslite_send_command(node, &command, &ticket)) &&
                 succeeded(pslite_wait(ticket, PSLITE_FOREVER));
  pslite_release(ticket);
  return fetched;
}
