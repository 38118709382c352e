#include "transport/traffic.h"

#define MAX_ISSUED 256

struct handled handled;

static struct issued issued_requests[MAX_ISSUED];
static size_t issued_count;

static char byte_at(uint64_t key, size_t offset) {
  return (char)(key * 31 + offset % 251);
}

static char *make_values(uint64_t key, size_t size) {
  char *values = malloc(size + 1);
  for (size_t i = 0; i < size; i++)
    values[i] = byte_at(key, i);
  return values;
}

static void check_values(uint64_t key, size_t offset, const char *bytes, size_t size) {
  for (size_t i = 0; i < size; i++)
    if (bytes[i] != byte_at(key, offset + i))
      fail_msg("byte %zu of key %d is wrong", offset + i, (int)key);
}

/* ---- The server ---- */

static void answer(struct served *served) {
  size_t size = served->request.pull_size;
  char *values = make_values(served->request.keys[0], size);
  struct error error;
  served->stage = SERVED_ANSWERED;
  assert_int_equal(
      answer_send(served, &(pslite_answer){.values = values, .values_size = size}, &error),
      PSLITE_OK);
  free(values);
}

void answer_deferred(void) {
  answer(handled.deferred);
  handled.deferred = NULL;
}

static void take_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                       size_t size) {
  (void)context;
  assert_int_equal(offset, (uintptr_t)request->user);
  check_values(request->keys[0], offset, bytes, size);
  request->user = (void *)(offset + size);
}

static void abandon(void *context, pslite_request *request) {
  (void)context, (void)request;
  handled.abandoned++;
}

static void handle(void *context, pslite_request *request) {
  (void)context;
  struct served *served = CONTAINER_OF(request, struct served, request);
  if (request->app % APP_COUNT == CHUNK_APP)
    assert_int_equal((uintptr_t)request->user, request->values_size);
  else
    check_values(request->keys[0], 0, request->values, request->values_size);
  if (handled.count < COUNT_OF(handled.keys))
    handled.keys[handled.count] = request->keys[0];
  handled.count++;
  handled.extension = served->incoming.wire.extension;
  handled.client_rank = request->worker;
  if (request->app % APP_COUNT == DEFERRED_APP)
    handled.deferred = served;
  else
    answer(served);
}

/* ---- The client ---- */

static void count_ending(struct task *task) {
  CONTAINER_OF(task, struct issued, call.task)->endings++;
}

struct issued *issue(struct request_spec spec) {
  assert_true(issued_count < MAX_ISSUED);
  struct issued *issued = &issued_requests[issued_count++];
  *issued = (struct issued){.keys = {spec.key, spec.key + 1},
                            .values = {make_values(spec.key, spec.push_size), spec.push_size},
                            .out = {calloc(1, spec.pull_size + 1), spec.pull_size}};
  issued->source = issued->values;
  if (spec.source)
    issued->source.address = memcpy(spec.source, issued->values.address, spec.push_size);
  unsigned flags = (spec.push_size || !spec.pull_size ? WIRE_PUSH : 0) |
                   (spec.pull_size ? WIRE_PULL : 0) | wire_extension_flag(&spec.extension);
  issued->call =
      (struct call){.route = client_find_route(pair.client, 0, 0),
                    .request = {.wire = {.head = {.type = WIRE_REQUEST, .flags = (uint8_t)flags},
                                         .command = spec.command,
                                         .priority = spec.priority,
                                         .app = spec.app,
                                         .key_count = spec.key_count ? spec.key_count : 1,
                                         .value_size = spec.push_size,
                                         .pull_size = spec.pull_size,
                                         .extension = spec.extension},
                                .keys = issued->keys,
                                .values = {&issued->source, 0}},
                    .out = &issued->out,
                    .out_size = spec.pull_size,
                    .deadline = spec.timeout ? clock_now() + spec.timeout : NEVER,
                    .done = count_ending};
  call_issue(&issued->call);
  return issued;
}

void assert_succeeded(const struct issued *issued) {
  assert_int_equal(issued->endings, 1);
  if (issued->call.failure.status != PSLITE_OK)
    fail_msg("%s", failure_message(&issued->call.failure));
  assert_int_equal(issued->call.fate, PSLITE_FATE_HANDLED);
  check_values(issued->keys[0], 0, issued->out.address, issued->out.size);
}

void assert_failed(const struct issued *issued, pslite_status status, pslite_fate fate,
                   const char *words) {
  const char *message = failure_message(&issued->call.failure);
  assert_int_equal(issued->endings, 1);
  assert_string_equal(pslite_status_name(issued->call.failure.status), pslite_status_name(status));
  assert_int_equal(issued->call.fate, fate);
  if (!strstr(message, words))
    fail_msg("\"%s\" is not in: %s", words, message);
}

/* ---- Set-up ---- */

void start_traffic(bool van_lends, unsigned client_role) {
  handled = (struct handled){0};
  issued_count = 0;
  pair_start(van_lends, client_role);
  for (uint32_t app = 0; app < UNSERVED_APP; app++)
    pair_serve(client_role, (pslite_server_options){.app = app,
                                                    .handle = handle,
                                                    .chunk = app == CHUNK_APP ? take_chunk : NULL,
                                                    .abandon = abandon});
}

static int start(bool van_lends, unsigned client_role) {
  start_traffic(van_lends, client_role);
  pair_settle();
  struct error error;
  return client_check_links(pair.client, &error) == PSLITE_OK ? 0 : -1;
}

int start_on_stream_van(void **state) {
  (void)state;
  return start(false, PSLITE_WORKER);
}

int start_on_lending_van(void **state) {
  (void)state;
  return start(true, PSLITE_WORKER);
}

int start_with_server_as_client(void **state) {
  (void)state;
  return start(false, PSLITE_SERVER);
}

int end_traffic(void **state) {
  (void)state;
  memory_van = (struct memory_van_faults){0};
  transport_close(pair.client);
  pair_settle();
  bool ended_once = true;
  for (struct issued *issued = issued_requests; issued < issued_requests + issued_count; issued++) {
    ended_once &= issued->endings == 1;
    failure_clear(&issued->call.failure);
    memory_put_buffer(pair.memory, &issued->call.answer);
    free(issued->values.address);
    free(issued->out.address);
  }
  pair_end();
  return ended_once ? 0 : -1;
}
