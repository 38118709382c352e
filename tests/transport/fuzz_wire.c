/* A worker's and a server's transports, joined by a link whose frames the input changes, forges and
 * drops. Whatever arrives, no buffer is overrun, nothing leaks, and every call ends once. Until
 * the first change, the bytes must be right too. */
#include "transport/memory_van.h"
#include "transport/pair.h"
#include "transport/server/answer.h"

#include <stdlib.h>
#include <string.h>

#define MAX_CALLS 16
#define MAX_KEYS 200
#define MAX_HANDLED_SIZE MIB
#define PUSHED 0x5a
#define PULLED 0xa5

enum { WHOLE_APP, CHUNK_APP, PLACE_APP, APP_COUNT };
enum { ANSWER, ANSWER_WITH_LENGTHS, REJECT, COMMAND_COUNT };

struct issued {
  struct call call;
  struct piece values, out;
  uint64_t lengths[MAX_KEYS];
  unsigned endings;
};

static struct {
  const uint8_t *input, *input_end;
  bool tampered;
  struct issued calls[MAX_CALLS];
  size_t call_count;
} world;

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
  answer_send(served,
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
    answer_reject(served, PSLITE_REJECTED, "no");
  } else if (request->operation & PSLITE_PULL) {
    answer_pull(served);
  } else {
    answer_send(served, &(pslite_answer){0}, &thread_error);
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
  memory_put_buffer(pair.memory, &call->answer);
  memory_put_buffer(pair.memory, &call->answer_lengths);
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
                                              (choices & 32 ? WIRE_EXTENDED : 0)},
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
  call->route = client_find_route(pair.client, 0, 0);
  call_issue(call);
}

static void cancel(void) {
  size_t index = next_byte();
  if (world.call_count)
    pair_cancel(&world.calls[index % world.call_count].call);
}

/* ---- The link between them ---- */

static void change(bool to_server) {
  struct queued_frame *frame = memory_van_peek(to_server);
  unsigned position = next_byte(), value = next_byte();
  if (frame && frame->body && position >= 192)
    frame->body[(position - 192) * sizeof(uint64_t) % frame->body_size] = (char)value;
  else if (frame)
    frame->head[position % frame->head_size] = (char)value;
}

/* A copy of the next frame with other sizes, or a frame that the input spells out. */
static void forge(bool to_server, bool copies) {
  char head[256] = "";
  size_t size = sizeof(uint64_t) * (1 + next_byte() % (sizeof head / sizeof(uint64_t)));
  const struct queued_frame *frame = memory_van_peek(to_server);
  if (copies && frame)
    memcpy(head, frame->head, min_size(frame->head_size, size));
  for (size_t i = 0; !copies && i < size; i++)
    head[i] = (char)next_byte();
  memory_van_inject(to_server, head, size, next_size());
}

static void step(void) {
  unsigned byte = next_byte(), action = byte % 16;
  bool at_server = byte & 16;
  world.tampered |= action >= 10;
  if (action < 3)
    issue();
  else if (action == 3 && byte >= 128)
    memory_van.stops_late[at_server] ^= true;
  else if (action == 4 && byte >= 128)
    pair_advance(250 * MILLISECOND);
  else if (action < 8)
    pair_pass(at_server);
  else if (action == 8)
    pair_settle();
  else if (action == 9)
    cancel();
  else if (action < 13)
    change(at_server);
  else if (action == 13)
    memory_van_drop(at_server);
  else
    forge(at_server, action == 14);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  memset(&world, 0, sizeof world);
  world.input = data;
  world.input_end = data + size;
  unsigned choices = next_byte();
  pair_start(choices & 1, PSLITE_WORKER);
  for (uint32_t app = 0; app < APP_COUNT; app++)
    pair_serve(PSLITE_WORKER, (pslite_server_options){.app = app,
                                                      .handle = handle,
                                                      .chunk = app == CHUNK_APP ? chunk : NULL,
                                                      .place = app == PLACE_APP ? place : NULL,
                                                      .abandon = abandon});
  if (choices < 240) /* otherwise the input may change the greetings too */
    pair_settle();
  while (world.input < world.input_end)
    step();
  pair_settle();
  pair_end();
  for (size_t i = 0; i < world.call_count; i++)
    REQUIRE(world.calls[i].endings == 1);
  return 0;
}
