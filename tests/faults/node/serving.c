#include "node.h"

struct counter {
  uint64_t owner; /* the incarnation of the worker that counts here */
  uint64_t sequence, count;
};

static struct counter counters[MOST_WORKERS][KEYS_PER_LINK];
static uint32_t incarnation;
static int server_count;
static _Atomic int64_t handled;

uint32_t own_incarnation(pslite_node *node) {
  if (pslite_roles(node) == PSLITE_GUEST)
    return 0;
  unsigned role = pslite_roles(node) & PSLITE_WORKER ? PSLITE_WORKER : pslite_roles(node);
  pslite_peer_info info = {.struct_size = sizeof info};
  require_ok(pslite_get_peer(node, role, pslite_rank(node, role), &info));
  return info.incarnation;
}

static void handle_plain(void *context, pslite_request *request) {
  (void)context;
  handled++;
  if (request->command == NEVER_ANSWER)
    return;
  usleep(1000 * (useconds_t)request->command);
  require_ok(pslite_reply(request, NULL));
}

static void report_guest(void *node, int rank, pslite_peer_state state) {
  if (rank < pslite_count(node, PSLITE_WORKER))
    return;
  report_begin("guest gone");
  report_number("rank", rank);
  report_number("lost", state == PSLITE_PEER_STATE_LOST);
  report_end();
}

/* Returns the new count. */
static uint64_t add_one(const pslite_request *request, const struct stamp *stamp) {
  size_t slot = request->keys[0] / (uint64_t)server_count % KEYS_PER_LINK;
  struct counter *counter = &counters[request->worker][slot];
  if (stamp->incarnation > counter->owner)
    *counter = (struct counter){.owner = stamp->incarnation};
  if (stamp->incarnation < counter->owner)
    report_violation("a request of worker %d came after one of its replacement", request->worker);
  if (stamp->sequence <= counter->sequence)
    report_violation("request %" PRIu64 " of worker %d was handled after request %" PRIu64,
                     stamp->sequence, request->worker, counter->sequence);
  counter->sequence = stamp->sequence;
  return ++counter->count;
}

static void handle_traffic(void *context, pslite_request *request) {
  (void)context;
  struct stamp stamp;
  size_t size = request->values_size;
  void *buffer = NULL;
  memcpy(&stamp, request->values, sizeof stamp);
  bool is_right = pattern_matches((const char *)request->values + sizeof stamp, size - sizeof stamp,
                                  stamp.sequence);
  if (!is_right)
    report_violation("a push of %zu bytes from worker %d has wrong bytes", size, request->worker);
  stamp.count = add_one(request, &stamp);
  stamp.incarnation = incarnation;
  require_ok(pslite_reply_buffer(request, size, &buffer));
  memcpy(buffer, &stamp, sizeof stamp);
  pattern_fill((char *)buffer + sizeof stamp, size - sizeof stamp, ~stamp.sequence);
  require_ok(pslite_reply(request, &(pslite_answer){.struct_size = sizeof(pslite_answer),
                                                    .values = buffer,
                                                    .values_size = size}));
}

static void handle_command(void *context, pslite_message *command) {
  (void)context;
  require_ok(pslite_reply_command(command, command->body, command->body_size));
}

void serving_start(pslite_node *node) {
  incarnation = own_incarnation(node);
  server_count = pslite_count(node, PSLITE_SERVER);
  require_ok(pslite_serve_commands(node, PLAIN_APP, handle_command, NULL));
  if (!(pslite_roles(node) & PSLITE_SERVER))
    return;
  pslite_server_options options = {.struct_size = sizeof options,
                                   .app = PLAIN_APP,
                                   .flags = PSLITE_SERVE_GUESTS,
                                   .handle = handle_plain,
                                   .worker_changed = report_guest,
                                   .context = node};
  require_ok(pslite_serve(node, &options));
  options = (pslite_server_options){
      .struct_size = sizeof options, .app = TRAFFIC_APP, .handle = handle_traffic};
  require_ok(pslite_serve(node, &options));
  pslite_aggregate_options summing = {
      .struct_size = sizeof summing, .app = SUMMING_APP, .rule = PSLITE_ASSIGN};
  require_ok(pslite_aggregate(node, &summing));
}

int64_t serving_handled(void) {
  return handled;
}
