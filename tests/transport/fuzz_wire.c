/* A worker's and a server's transports, joined by a link whose frames the input changes, forges and
 * drops. Whatever arrives, no buffer is overrun, nothing leaks, and every call ends once. Until
 * the first change, the bytes must be right too. */
#include "transport/call.h"
#include "transport/loop.h"
#include "transport/peer.h"
#include "transport/served.h"

#include <stdlib.h>
#include <string.h>

#define MAX_CALLS 16
#define MAX_KEYS 200
#define MAX_HANDLED_SIZE MIB
#define PUSHED 0x5a
#define PULLED 0xa5

enum { WHOLE_APP, CHUNK_APP, PLACE_APP, APP_COUNT };
enum { ANSWER, ANSWER_WITH_LENGTHS, REJECT, COMMAND_COUNT };

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

struct issued {
  struct call call;
  struct piece values, out;
  uint64_t lengths[MAX_KEYS];
  unsigned endings;
};

static struct {
  const uint8_t *input, *input_end;
  bool tampered;
  struct transport *ends[2]; /* the worker, the server */
  struct issued calls[MAX_CALLS];
  size_t call_count;
} world;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's name. */
pslite_status __wrap_lane_start_thread(struct lane *lane);
pslite_status __wrap_lane_start_thread(struct lane *lane) {
  (void)lane;
  return PSLITE_OK;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static unsigned next_byte(void) {
  return world.input < world.input_end ? *world.input++ : 0;
}

static size_t next_size(void) {
  static const size_t sizes[] = {0, 1, 8, 100, 960, 1000, 3000, 20000, 70000};
  return sizes[next_byte() % COUNT_OF(sizes)];
}

/* Touches both ends, which is what the sanitizer needs. */
static void check_bytes(const void *start, size_t size, unsigned char expected) {
  const volatile unsigned char *bytes = start;
  if (size)
    REQUIRE((bytes[0] == expected && bytes[size - 1] == expected) || world.tampered);
  if (size)
    (void)bytes[size - 1];
}

/* ---- The server's application ---- */

static void *place(void *context, pslite_request *request) {
  (void)context;
  request->user = request->values_size <= MAX_HANDLED_SIZE ? malloc(request->values_size) : NULL;
  return request->user;
}

static void chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                  size_t size) {
  (void)context;
  REQUIRE(size && offset + size <= request->values_size);
  check_bytes(bytes, size, PUSHED);
}

static void abandon(void *context, pslite_request *request) {
  (void)context;
  free(request->user);
}

static void answer_pull(struct served *served) {
  const pslite_request *request = &served->request;
  size_t each = request->pull_size ? request->pull_size / request->key_count : 3;
  size_t size = each * request->key_count;
  uint64_t *lengths = malloc(request->key_count * sizeof *lengths);
  for (size_t i = 0; i < request->key_count; i++)
    lengths[i] = each;
  char *values = memset(malloc(size + 1), PULLED, size);
  served_reply(served,
               &(pslite_answer){.values = values,
                                .values_size = size,
                                .lengths = request->command == ANSWER ? NULL : lengths},
               &thread_error);
  free(values);
  free(lengths);
}

static void handle(void *context, pslite_request *request) {
  (void)context;
  struct served *served = CONTAINER_OF(request, struct served, request);
  check_bytes(request->keys, request->key_count * sizeof *request->keys, 0);
  REQUIRE(!request->lengths ||
          lengths_add_up(request->lengths, request->key_count, request->values_size));
  if (request->values)
    check_bytes(request->values, request->values_size, PUSHED);
  free(request->user);
  served->stage = SERVED_ANSWERED;
  if (request->command == REJECT || request->pull_size > MAX_HANDLED_SIZE) {
    error_set(&thread_error, "no");
    served_fail(served, PSLITE_REJECTED);
  } else if (request->operation & PSLITE_PULL) {
    answer_pull(served);
  } else {
    served_reply(served, &(pslite_answer){0}, &thread_error);
  }
}

/* ---- The worker's ---- */

static void end_call(struct task *task) {
  struct issued *issued = CONTAINER_OF(task, struct issued, call.task);
  struct call *call = &issued->call;
  REQUIRE(++issued->endings == 1);
  if (call->failure.status == PSLITE_OK)
    check_bytes(call->out ? issued->out.address : call->answer.address, call->answer_size, PULLED);
  failure_clear(&call->failure);
  memory_put_buffer(world.ends[0]->config.memory, &call->answer);
  memory_put_buffer(world.ends[0]->config.memory, &call->answer_lengths);
  free(issued->values.address);
  free(issued->out.address);
}

static void issue(void) {
  static const uint64_t keys[MAX_KEYS];
  if (world.call_count == MAX_CALLS)
    return;
  struct issued *issued = &world.calls[world.call_count++];
  struct call *call = &issued->call;
  unsigned choices = next_byte(), operation = 1 + next_byte() % 3;
  uint32_t count = choices & 1 ? 1 : choices & 2 ? 3 : MAX_KEYS;
  size_t each = operation & WIRE_PUSH ? next_size() / (count / 20 + 1) : 0;
  size_t out_size = operation & WIRE_PULL ? next_size() / (count / 20 + 1) * count : 0;
  bool has_lengths = (choices & 4) && (operation & WIRE_PUSH);
  for (uint32_t i = 0; i < count; i++)
    issued->lengths[i] = each;
  issued->values =
      (struct piece){memset(malloc(each * count + !each), PUSHED, each * count), each * count};
  issued->out = (struct piece){malloc(out_size + !out_size), out_size};
  call->any_lengths = choices & 8;
  call->out = call->any_lengths && (choices & 16) ? NULL : &issued->out;
  call->out_size = call->out ? out_size : WIRE_MAX_VALUE_SIZE;
  call->request.wire =
      (struct wire_message){.head = {.type = WIRE_REQUEST,
                                     .flags = operation | (has_lengths ? WIRE_LENGTHS : 0) |
                                              (choices & 32 ? WIRE_TAG : 0)},
                            .priority = (int32_t)(choices >> 6),
                            .key_count = count,
                            .value_size = issued->values.size,
                            .pull_size = call->any_lengths ? 0 : out_size};
  call->request.wire.command = (int32_t)(next_byte() % COMMAND_COUNT);
  call->request.wire.app = next_byte() % APP_COUNT;
  call->request.keys = keys;
  call->request.lengths = has_lengths ? issued->lengths : NULL;
  call->request.values = (struct cursor){&issued->values, 0};
  call->deadline = NEVER;
  call->done = end_call;
  transport_list_routes(world.ends[0], 0, &call->route);
  call_issue(call);
}

static void cancel(void) {
  size_t index = next_byte();
  if (!world.call_count)
    return;
  struct lane *lane = world.ends[0]->lanes;
  lane_lock(lane);
  call_cancel(&world.calls[index % world.call_count].call);
  lane_unlock(lane);
}

/* ---- The link between them ---- */

static bool pass(bool at_server) {
  struct lane *lane = world.ends[at_server]->lanes;
  lane_lock(lane);
  lane->next_thorough = 0;
  bool worked = lane_pass(lane);
  lane_unlock(lane);
  return worked;
}

static void settle(void) {
  for (bool worked = true; worked;) {
    worked = pass(false);
    worked |= pass(true);
  }
}

static void change(bool to_server) {
  struct loop_frame *frame = loop_peek(to_server);
  unsigned place = next_byte(), value = next_byte();
  if (frame && frame->body && place >= 192)
    frame->body[(place - 192) * sizeof(uint64_t) % frame->body_size] = (char)value;
  else if (frame)
    frame->head[place % frame->head_size] = (char)value;
}

/* A copy of the next frame with other sizes, or a frame that the input spells out. */
static void forge(bool to_server, bool copies) {
  char head[256] = "";
  size_t size = sizeof(uint64_t) * (1 + next_byte() % (sizeof head / sizeof(uint64_t)));
  const struct loop_frame *frame = loop_peek(to_server);
  if (copies && frame)
    memcpy(head, frame->head, min_size(frame->head_size, size));
  for (size_t i = 0; !copies && i < size; i++)
    head[i] = (char)next_byte();
  loop_inject(to_server, head, size, next_size());
}

static void step(void) {
  unsigned byte = next_byte(), action = byte % 16;
  bool at_server = byte & 16;
  world.tampered |= action >= 10;
  if (action < 3)
    issue();
  else if (action < 8)
    pass(at_server);
  else if (action == 8)
    settle();
  else if (action == 9)
    cancel();
  else if (action < 13)
    change(at_server);
  else if (action == 13)
    loop_drop(at_server);
  else
    forge(at_server, action == 14);
}

/* ---- Setting up ---- */

static void ignore_log(void *context, pslite_log_level level, const char *message) {
  (void)context, (void)level, (void)message;
}

static void ignore_loss(pslite_node *node, unsigned role, int rank, uint32_t incarnation,
                        const char *message, const char *reason) {
  (void)node, (void)role, (void)rank, (void)incarnation, (void)message;
  (void)reason;
}

static void ignore_doubt(pslite_node *node, int server, uint32_t incarnation,
                         const struct doubt *doubt) {
  (void)node;
  (void)server;
  (void)incarnation;
  (void)doubt;
}

static void ignore_finish(pslite_node *node, int rank) {
  (void)node, (void)rank;
}

/* Read once: it takes longer than the rest of a run. */
static const struct settings *settings_for(bool lends, struct log *log) {
  static struct settings both[2];
  const char *given[] = {"DMLC_ROLE=joint",
                         "DMLC_NUM_SERVER=1",
                         "DMLC_NUM_WORKER=1",
                         "DMLC_PS_ROOT_URI=127.0.0.1",
                         "DMLC_PS_ROOT_PORT=1",
                         "PSLITE_WINDOW=64K",
                         "PSLITE_HOLD_LIMIT=32M",
                         "PSLITE_POOL_SIZE=1M",
                         lends ? "PSLITE_VAN=lending" : "PSLITE_VAN=stream",
                         NULL};
  if (!both[lends].roles)
    REQUIRE(settings_read(&both[lends], given, NULL, log, &thread_error) == PSLITE_OK);
  return &both[lends];
}

static void start_ends(struct transport_config *config) {
  static const uint8_t secret[WIRE_SECRET_SIZE];
  for (int is_server = 1; is_server >= 0; is_server--) {
    config->role = is_server ? PSLITE_SERVER : PSLITE_WORKER;
    REQUIRE(transport_create(config, &world.ends[is_server], &thread_error) == PSLITE_OK);
    transport_meet(world.ends[is_server],
                   &(struct peer_news){.host = "here",
                                       .machine = "",
                                       .addresses = transport_addresses(world.ends[1])});
    REQUIRE(transport_start(world.ends[is_server], 0, 0, secret, &thread_error) == PSLITE_OK);
  }
  for (uint32_t app = 0; app < APP_COUNT; app++)
    transport_serve(world.ends[1],
                    &(pslite_server_options){.app = app,
                                             .handle = handle,
                                             .chunk = app == CHUNK_APP ? chunk : NULL,
                                             .place = app == PLACE_APP ? place : NULL,
                                             .abandon = abandon},
                    &(struct wire_type_name){"bytes"}, &thread_error);
}

static void end_ends(void) {
  for (int i = 0; i < 2; i++)
    transport_close(world.ends[i]);
  settle();
  for (int i = 0; i < 2; i++)
    transport_stop(world.ends[i]);
  for (size_t i = 0; i < world.call_count; i++)
    REQUIRE(world.calls[i].endings == 1);
  for (int i = 0; i < 2; i++)
    transport_destroy(world.ends[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  static struct hosts hosts;
  static struct wakeup wakeup;
  memset(&world, 0, sizeof world);
  world.input = data;
  world.input_end = data + size;
  unsigned choices = next_byte();
  struct transport_config config = {.log = log_create(ignore_log, NULL),
                                    .wakeup = &wakeup,
                                    .hosts = &hosts,
                                    .lost = ignore_loss,
                                    .doubted = ignore_doubt,
                                    .finished = ignore_finish};
  config.settings = settings_for(choices & 1, config.log);
  REQUIRE(memory_create(config.settings, config.log, &config.memory, &thread_error) == PSLITE_OK);
  REQUIRE(vans_create(config.settings, &hosts, config.log, config.memory, &config.vans,
                      &thread_error) == PSLITE_OK);
  start_ends(&config);
  if (choices < 240) /* else the greetings are fair game too */
    settle();
  while (world.input < world.input_end)
    step();
  settle();
  end_ends();
  vans_destroy(config.vans);
  memory_destroy(config.memory);
  log_destroy(config.log);
  return 0;
}
