/* Connections to the rig's scheduler that are not a node's. */
#include "control/rig.h"

#include "control/socket/scheduler_socket.h"
#include "control/socket/session.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

#define TOKEN "correct horse battery staple"

static int dial(const struct rig *rig) {
  struct sockaddr_storage address;
  socklen_t size;
  assert_true(net_parse(net_join("127.0.0.1", rig->port).text, &address, &size));
  int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  assert_true(descriptor >= 0);
  assert_int_equal(connect(descriptor, (struct sockaddr *)&address, size), 0);
  return descriptor;
}

/* The scheduler may have hung up already. */
static void say(int descriptor, const void *bytes, size_t size) {
  (void)send(descriptor, bytes, size, MSG_NOSIGNAL);
}

static void expect_disconnect(int descriptor) {
  struct pollfd item = {.fd = descriptor, .events = POLLRDHUP};
  assert_int_equal(poll(&item, 1, RIG_PATIENCE / MILLISECOND), 1);
  close(descriptor);
}

/* Reads until an event other than a greeting comes. */
static enum channel_event await_event(struct channel *channel, struct channel_frame *frame) {
  for (int64_t deadline = clock_now() + RIG_PATIENCE; clock_now() < deadline;) {
    enum channel_event event = channel_read(channel, frame);
    if (event > CHANNEL_GREETED)
      return event;
    (void)channel_flush(channel);
    if (event == CHANNEL_IDLE)
      channel_await(channel, deadline);
  }
  return CHANNEL_IDLE;
}

/* Goes through the handshake with `token`, and returns how that ended. */
static enum channel_event open_channel(const struct rig *rig, const char *token,
                                       struct channel *channel) {
  static struct security security;
  assert_int_equal(security_init(&security, token, &thread_error), PSLITE_OK);
  assert_int_equal(channel_connect(channel, &security, "127.0.0.1", rig->port), 0);
  struct channel_frame none;
  return await_event(channel, &none);
}

/* Returns the descriptor of a connection that has sent these frames. */
static int dial_with_token(const struct rig *rig, const char *token, enum frame_kind kind,
                           const void *bytes, size_t size) {
  struct channel channel = {0};
  assert_int_equal(open_channel(rig, token, &channel), CHANNEL_OPENED);
  channel_write(&channel, FRAME_BEGIN, &(struct receipt){0}, sizeof(struct receipt));
  channel_write(&channel, kind, bytes, size);
  assert_true(channel_flush(&channel));
  int descriptor = dup(channel.descriptor);
  channel_close(&channel);
  return descriptor;
}

static int dial_and_wait(const struct rig *rig, const char *token) {
  return dial_with_token(rig, token, FRAME_RECEIPT, &(struct receipt){0}, sizeof(struct receipt));
}

static void expect_undisturbed(struct rig *rig) {
  rig_finish_all(rig, PSLITE_OK, NULL);
  for (size_t index = 0; index < rig->node_count; index++)
    assert_false(rig_has_noted(rig->nodes[index], "lost"));
}

static void send_nonsense(struct rig *rig, const char *token) {
  static const char http[] = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n";
  static const struct receipt too_many = {.received = 1};
  static const struct {
    enum frame_kind kind;
    const void *bytes;
    size_t size;
  } frames[] = {
      {FRAME_MESSAGE, "", 0},
      {FRAME_MESSAGE, "\xff\xff\xff\xff\xff", 5}, /* no protobuf */
      {FRAME_MESSAGE, "\x0a\x00", 2},             /* a Join with no magic */
      {FRAME_MESSAGE, "\x42\x00", 2},             /* a Finish */
      {FRAME_RECEIPT, "short", 5},
      {FRAME_RECEIPT, &too_many, sizeof too_many},
      {FRAME_RESUME, &too_many, sizeof too_many},
      {FRAME_PROOF, "", 0},
  };
  static const struct frame_header huge = {UINT32_MAX, FRAME_MESSAGE};
  static const char unsealed[sizeof huge + SECURITY_TAG_SIZE] = {[4] = FRAME_MESSAGE};
  rig_start_job(rig, 1, 1);
  for (int round = 0; round < 20; round++) {
    close(dial(rig));
    close(dial_and_wait(rig, token));
    int descriptor = dial(rig);
    say(descriptor, http, sizeof http - 1);
    expect_disconnect(descriptor);
    descriptor = dial_and_wait(rig, token);
    say(descriptor, &huge, sizeof huge);
    expect_disconnect(descriptor);
    descriptor = dial_and_wait(rig, token);
    say(descriptor, unsealed, sizeof unsealed);
    expect_disconnect(descriptor);
    for (size_t i = 0; i < COUNT_OF(frames); i++)
      expect_disconnect(
          dial_with_token(rig, token, frames[i].kind, frames[i].bytes, frames[i].size));
  }
  expect_undisturbed(rig);
}

static void nonsense_is_hung_up_on(void **state) {
  rig_set(*state, "PSLITE_ALLOW_ANYONE=1");
  send_nonsense(*state, "");
}

static void nonsense_is_hung_up_on_under_a_token(void **state) {
  rig_set(*state, "PSLITE_TOKEN=" TOKEN);
  send_nonsense(*state, TOKEN);
}

static void silent_connections_make_way_for_nodes_and_expire(void **state) {
  struct rig *rig = *state;
  int silent[SPARE_CONNECTIONS + 16];
  assert_int_equal(net_reserve_descriptors(3 * COUNT_OF(silent), "the test", &thread_error),
                   PSLITE_OK);
  rig_set(rig, "PSLITE_TOKEN=" TOKEN);
  rig_size(rig, 1, 1);
  rig_launch(rig, "scheduler", NULL);
  for (size_t index = 0; index < COUNT_OF(silent); index++)
    silent[index] = index % 2 ? dial(rig) : dial_and_wait(rig, TOKEN);
  rig_launch(rig, "server", NULL);
  rig_launch(rig, "worker", NULL);
  rig_expect_all(rig, PSLITE_OK, NULL);
  for (size_t index = 0; index < COUNT_OF(silent); index++)
    expect_disconnect(silent[index]);
  expect_undisturbed(rig);
}

static void another_version_is_refused(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_TOKEN=" TOKEN);
  rig_start_job(rig, 1, 1);
  struct channel channel = {0};
  assert_int_equal(open_channel(rig, TOKEN, &channel), CHANNEL_OPENED);
  Ctl__Join join = CTL__JOIN__INIT;
  join.magic = CONTROL_MAGIC;
  join.version = 99;
  struct packet *packet = codec_encode(TO_SCHEDULER(JOIN, join, &join));
  channel_write(&channel, FRAME_BEGIN, &(struct receipt){0}, sizeof(struct receipt));
  channel_write(&channel, FRAME_MESSAGE, packet->bytes, packet->size);
  codec_free(packet);

  struct channel_frame frame;
  assert_int_equal(await_event(&channel, &frame), CHANNEL_FRAME);
  struct decoding decoding;
  const Ctl__ToNode *answer = codec_read_to_node(&decoding, frame.bytes, frame.size);
  assert_int_equal(answer->kind_case, CTL__TO_NODE__KIND_DISMISSAL);
  assert_int_equal(answer->dismissal->status, PSLITE_REFUSED);
  assert_non_null(strstr(answer->dismissal->text, "it speaks protocol version 99"));
  codec_release(&decoding);
  channel_close(&channel);
  expect_undisturbed(rig);
}

/* The rig's job has the user's own token, which nobody has asked for. */
static void by_default_no_other_token_is_heard(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 1);
  const char *const tokens[] = {"", TOKEN};
  for (size_t i = 0; i < COUNT_OF(tokens); i++) {
    struct channel channel = {0};
    assert_int_equal(open_channel(rig, tokens[i], &channel), CHANNEL_REFUSED);
    channel_close(&channel);
  }
  expect_undisturbed(rig);
}

/* As a container's port forwarder does before the scheduler is up. */
static void a_listener_that_hangs_up_is_not_taken_for_a_refusal(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_TOKEN=" TOKEN);
  rig_size(rig, 0, 1);
  assert_int_equal(listen(rig->port_holder, 16), 0);
  struct rig_node *worker = rig_launch(rig, "worker", NULL);
  for (int count = 0; count < 12; count++) {
    struct pollfd item = {.fd = rig->port_holder, .events = POLLIN};
    assert_int_equal(poll(&item, 1, RIG_PATIENCE / MILLISECOND), 1);
    close(accept4(rig->port_holder, NULL, NULL, SOCK_CLOEXEC));
  }
  assert_false(worker->call.has_returned);
  assert_int_equal(shutdown(rig->port_holder, SHUT_RDWR), 0);
  rig_launch(rig, "scheduler", NULL);
  rig_expect_all(rig, PSLITE_OK, NULL);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(nonsense_is_hung_up_on),
      RIG_TEST(nonsense_is_hung_up_on_under_a_token),
      RIG_TEST(silent_connections_make_way_for_nodes_and_expire),
      RIG_TEST(another_version_is_refused),
      RIG_TEST(by_default_no_other_token_is_heard),
      RIG_TEST(a_listener_that_hangs_up_is_not_taken_for_a_refusal),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
