/* Connections to the rig's scheduler that are not a node's. */
#include "control/rig.h"

#include "control/channel.h"
#include "control/hub.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

#define TOKEN "correct horse battery staple"

/* A ZMTP 3 greeting with no security, and the READY command of a DEALER socket. */
static const char greeting[64] = "\xff\0\0\0\0\0\0\0\x01\x7f\x03\x00NULL";
static const char ready[] = "\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06"
                            "DEALER";

static int dial(const struct rig *rig) {
  struct sockaddr_storage address;
  socklen_t size;
  assert_int_equal(net_parse(net_join("127.0.0.1", rig->port).text, &address, &size), PSLITE_OK);
  int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  assert_true(descriptor >= 0);
  assert_int_equal(connect(descriptor, (struct sockaddr *)&address, size), 0);
  return descriptor;
}

/* The scheduler may have hung up already. */
static void say(int descriptor, const void *bytes, size_t size) {
  (void)send(descriptor, bytes, size, MSG_NOSIGNAL);
}

static void expect_hang_up(int descriptor) {
  struct pollfd item = {.fd = descriptor, .events = POLLRDHUP};
  assert_int_equal(poll(&item, 1, RIG_PATIENCE / MILLISECOND), 1);
  close(descriptor);
}

static int dial_zmtp(const struct rig *rig) {
  int descriptor = dial(rig);
  char answer[sizeof greeting + 2];
  say(descriptor, greeting, sizeof greeting);
  say(descriptor, ready, sizeof ready - 1);
  (void)recv(descriptor, answer, sizeof answer, MSG_WAITALL);
  return descriptor;
}

static void expect_undisturbed(struct rig *rig) {
  rig_finish_all(rig, PSLITE_OK, NULL);
  for (size_t index = 0; index < rig->node_count; index++)
    assert_false(rig_has_noted(rig->nodes[index], "lost"));
}

static void send_nonsense(struct rig *rig) {
  static const char http[] = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n";
  static const struct {
    const char *bytes;
    size_t size;
  } frames[] = {
      {"\x00\x00", 2},                             /* empty */
      {"\x00\x05\xff\xff\xff\xff\xff", 7},         /* no protobuf */
      {"\x00\x02\x0a\x00", 4},                     /* a Join with no magic */
      {"\x00\x02\x42\x00", 4},                     /* a Finish */
      {"\x01\x01\x00\x00\x01\x00", 6},             /* two frames */
      {"\x02\x00\x00\x00\x01\x00\x00\x00\x00", 9}, /* the head of a frame of 4 GiB */
  };
  rig_start_job(rig, 1, 1);
  for (int round = 0; round < 20; round++) {
    close(dial(rig));
    close(dial_zmtp(rig));
    int descriptor = dial(rig);
    say(descriptor, greeting, sizeof greeting);
    close(descriptor);
    descriptor = dial(rig);
    say(descriptor, http, sizeof http - 1);
    expect_hang_up(descriptor);
    for (size_t index = 0; index < COUNT_OF(frames); index++) {
      descriptor = dial_zmtp(rig);
      say(descriptor, frames[index].bytes, frames[index].size);
      expect_hang_up(descriptor);
    }
  }
  expect_undisturbed(rig);
}

static void nonsense_is_hung_up_on(void **state) {
  send_nonsense(*state);
}

static void nonsense_is_hung_up_on_under_a_token(void **state) {
  rig_set(*state, "PSLITE_TOKEN=" TOKEN);
  send_nonsense(*state);
}

static void silent_connections_make_way_for_nodes_and_expire(void **state) {
  struct rig *rig = *state;
  int silent[HUB_SPARE_CONNECTIONS + 16];
  assert_int_equal(net_reserve_descriptors(3 * COUNT_OF(silent), "the test"), PSLITE_OK);
  rig_size(rig, 1, 1);
  rig_launch(rig, "scheduler", NULL);
  for (size_t index = 0; index < COUNT_OF(silent); index++)
    silent[index] = index % 2 ? dial(rig) : dial_zmtp(rig);
  rig_launch(rig, "server", NULL);
  rig_launch(rig, "worker", NULL);
  rig_expect_all(rig, PSLITE_OK, NULL);
  for (size_t index = 0; index < COUNT_OF(silent); index++)
    expect_hang_up(silent[index]);
  expect_undisturbed(rig);
}

/* Asks to join with `security`'s keys as a node of another version. Returns whether it was heard.
 */
static bool is_heard(struct rig *rig, const struct security *security) {
  void *context = zmq_ctx_new();
  struct channel channel = {0};
  assert_int_equal(
      control_channel_open(&channel, context, ZMQ_DEALER, ZMQ_EVENT_DISCONNECTED, "127.0.0.1", MIB),
      PSLITE_OK);
  assert_true(security_guard_node(security, channel.socket));
  assert_int_equal(
      zmq_connect(channel.socket, control_channel_endpoint("127.0.0.1", rig->port).text), 0);
  Ctl__Join join = CTL__JOIN__INIT;
  join.magic = CONTROL_MAGIC;
  join.version = CONTROL_VERSION + 1;
  struct packet *packet = codec_encode(TO_SCHEDULER(JOIN, join, &join));
  (void)zmq_msg_send(&packet->frame, channel.socket, ZMQ_DONTWAIT);
  codec_free(packet);

  zmq_pollitem_t items[] = {{.socket = channel.socket, .events = ZMQ_POLLIN},
                            {.socket = channel.monitor, .events = ZMQ_POLLIN}};
  assert_true(zmq_poll(items, COUNT_OF(items), RIG_PATIENCE / MILLISECOND) > 0);
  char bytes[KIB];
  int size = zmq_recv(channel.socket, bytes, sizeof bytes, ZMQ_DONTWAIT);
  if (size >= 0) {
    struct decoding decoding;
    const Ctl__ToNode *answer = codec_read_to_node(&decoding, bytes, (size_t)size);
    assert_int_equal(answer->kind_case, CTL__TO_NODE__KIND_DISMISSAL);
    assert_int_equal(answer->dismissal->status, PSLITE_REFUSED);
    assert_non_null(strstr(answer->dismissal->text, "it speaks protocol version 2"));
    codec_release(&decoding);
  }
  control_channel_close(&channel, 0);
  zmq_ctx_term(context);
  return size >= 0;
}

static void another_version_is_refused_and_other_keys_are_not_heard(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_TOKEN=" TOKEN);
  rig_start_job(rig, 1, 1);
  struct security holder;
  struct security other;
  assert_int_equal(security_init(&holder, TOKEN), PSLITE_OK);
  assert_int_equal(security_init(&other, "another token"), PSLITE_OK);
  assert_true(is_heard(rig, &holder));
  other.scheduler = holder.scheduler;
  assert_false(is_heard(rig, &other));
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
      RIG_TEST(another_version_is_refused_and_other_keys_are_not_heard),
      RIG_TEST(a_listener_that_hangs_up_is_not_taken_for_a_refusal),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
