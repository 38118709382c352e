/* What the fabric van owes beyond van.h, on the provider that FI_PROVIDER names:
 * test_fabric_links [HOST [TEST_PATTERN]]. */
#include "van/fabric/fabric.h"
#include "van/suite/harness.h"

#include <errno.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SEND(end, shapes, count) end_send((end), (shapes), COUNT_OF(shapes), (count))

static const struct shape small[] = {{64, 0}};
static const struct shape large[] = {{64, VAN_MAX_BODY}};
static const struct shape mixed[] = {{8, 0}, {120, 70001}, {VAN_MAX_HEAD, 0}, {64, VAN_MAX_BODY}};

static struct fabric_endpoint *endpoint_of(const struct side *side) {
  return fabric_endpoint_of(side->endpoint);
}

static void await_all(struct pair pair) {
  AWAIT(pair.near->failed || pair.far->failed ||
        (pair.far->received == pair.near->wanted && pair.near->received == pair.far->wanted));
  assert_string_equal(pair.near->reason, "");
  assert_string_equal(pair.far->reason, "");
}

static bool has_renewed(const struct side *side, const struct fabric_queues *before) {
  return memcmp(endpoint_of(side)->queues.name, before->name, sizeof before->name) != 0;
}

/* Links a second client, which the harness does not poll. It is frozen unless a test polls it. */
static struct pair link_third_side(struct side **third) {
  struct side *client = harness.client;
  harness.client = side_open(harness.server->endpoint->address);
  struct pair pair = harness_link();
  *third = harness.client;
  harness.client = client;
  client->asleep = false;
  return pair;
}

static void thaw_until_failed(struct side *third, const struct end *end) {
  for (int64_t deadline = clock_now() + TEST_PATIENCE; !end->failed;) {
    assert_true(clock_now() < deadline);
    side_poll(third, true);
    side_poll(harness.server, true);
  }
}

/* Stops the server's end while the harness goes on polling both of its sides. */
static void stop_among_traffic(struct end *end) {
  end->stopping = !harness.ops->stop(end->link);
  end->stopped = true;
  end->side->asleep = false;
  AWAIT(!end->stopping);
  end_forget_landings(end);
}

/* ---- The fence ---- */

TEST(a_peer_that_answers_spares_the_queues) {
  struct pair pair = harness_link();
  struct fabric_queues before = endpoint_of(harness.server)->queues;
  SEND(pair.far, large, 1);
  assert_false(harness.ops->stop(pair.far->link));
  pair.far->stopping = pair.far->stopped = true;
  fabric_link_of(pair.far->link)->deadline = NEVER;
  AWAIT(!pair.far->stopping && pair.near->failed);
  assert_false(has_renewed(harness.server, &before));
}

/* The sink fails the test if the frozen peer is given a body that has changed. */
TEST(a_frozen_reader_gets_no_byte_after_the_stop) {
  struct side *third;
  struct pair frozen = link_third_side(&third);
  SEND(frozen.far, large, 4);
  end_stop(frozen.far);
  memset(harness.server->pattern.address, 0, PATTERN_SIZE);
  /* Polls that are not thorough do not read the notice of the stop. */
  for (int64_t until = clock_now() + FABRIC_PEER_WAIT; clock_now() < until;) {
    side_poll(third, false);
    side_poll(harness.server, true);
  }
  thaw_until_failed(third, frozen.near);
  assert_int_equal(frozen.near->received, 0);
  side_close(&third);
}

TEST(a_frozen_sender_writes_no_landing_after_the_stop) {
  struct side *third;
  struct pair frozen = link_third_side(&third);
  SEND(frozen.near, large, 4);
  AWAIT(frozen.far->landing_count);
  end_stop(frozen.far);
  struct span slots = harness.server->slots;
  memset(slots.address, 7, slots.size);
  thaw_until_failed(third, frozen.near);
  for (int i = 0; i < 100; i++) {
    side_poll(third, true);
    side_poll(harness.server, true);
  }
  assert_int_equal(slots.address[0], 7);
  assert_int_equal(memcmp(slots.address, slots.address + 1, slots.size - 1), 0);
  side_close(&third);
}

TEST(a_renewal_loses_nothing_on_the_other_links) {
  struct side *third;
  struct pair busy = harness_link(), frozen = link_third_side(&third);
  struct fabric_queues before = endpoint_of(harness.server)->queues;
  SEND(frozen.far, large, 1);
  SEND(busy.far, mixed, 0);
  busy.near->answer_on = busy.near;
  busy.far->answer_on = busy.far;
  SEND(busy.near, mixed, 8);
  stop_among_traffic(frozen.far);
  assert_true(has_renewed(harness.server, &before));
  unsigned received = busy.far->received;
  AWAIT(busy.far->received > received + 20 || busy.far->failed || busy.near->failed);
  busy.near->answer_on = busy.far->answer_on = NULL;
  await_all(busy);
  side_close(&third);
}

/* The client is not polled during the renewal, so its READs meet queues that are closed. */
TEST(a_peer_that_sleeps_through_a_renewal_goes_on) {
  struct side *third;
  struct pair slow = harness_link(), frozen = link_third_side(&third);
  SEND(slow.far, large, 4);
  for (int64_t deadline = clock_now() + TEST_PATIENCE; !slow.near->landing_count;) {
    assert_true(clock_now() < deadline);
    side_poll(harness.server, true);
    side_poll(harness.client, true);
  }
  SEND(frozen.far, large, 1);
  end_stop(frozen.far);
  SEND(slow.near, mixed, 8);
  await_all(slow);
  side_close(&third);
}

/* The client is not polled during the renewal, so its provider has READs to serve that are lost. */
TEST(a_peer_whose_bodies_were_being_read_renews_too) {
  struct side *third;
  struct pair slow = harness_link(), frozen = link_third_side(&third);
  struct fabric_queues before = endpoint_of(harness.client)->queues;
  SEND(frozen.far, large, 1);
  SEND(slow.near, large, 4);
  const struct fabric_link *link = fabric_link_of(slow.far->link);
  for (int64_t deadline = clock_now() + TEST_PATIENCE; !link->inbox.reads;) {
    assert_true(clock_now() < deadline);
    side_poll(harness.server, true);
  }
  end_stop(frozen.far);
  bool has_lost_read = link->has_lost_read; /* a device reads without the client's help */
  await_all(slow);
  assert_true(!has_lost_read || has_renewed(harness.client, &before));
  side_close(&third);
}

/* ---- Closing the queues in the middle of the provider's work ---- */

static bool is_on_tcp(void) {
  return fabric_provider_is(endpoint_of(harness.server)->domain->provider.info, "tcp");
}

/* Polls the sender until the server has the start of a body. The sockets get send buffers that are
 * far smaller than the body, so the rest stays with the sender until it is polled again. */
static void send_part_of_a_body(struct pair pair) {
  for (int socket = 0; socket < 1024; socket++)
    (void)setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &(int){32 * KIB}, sizeof(int));
  const char *body = frame_body(pair.near->sent);
  SEND(pair.near, large, 1);
  for (int64_t deadline = clock_now() + TEST_PATIENCE;
       !pair.far->landing_count || memcmp(harness.server->slots.address, body, 64) != 0;) {
    assert_true(clock_now() < deadline);
    side_poll(pair.near->side, true);
    side_poll(harness.server, true);
  }
  assert_int_equal(fabric_link_of(pair.far->link)->inbox.reads, 1);
}

TEST(closing_survives_a_sender_that_froze_within_a_body) {
  if (!is_on_tcp())
    skip();
  struct side *third;
  struct pair other = harness_link(), frozen = link_third_side(&third);
  send_part_of_a_body(frozen);
  stop_among_traffic(frozen.far);
  struct span slots = harness.server->slots;
  memset(slots.address, 7, slots.size);
  thaw_until_failed(third, frozen.near);
  assert_int_equal(slots.address[0], 7);
  assert_int_equal(memcmp(slots.address, slots.address + 1, slots.size - 1), 0);
  SEND(other.near, mixed, 8);
  await_all(other);
  side_close(&third);
}

TEST(closing_loses_no_body_that_a_slow_sender_had_begun) {
  if (!is_on_tcp())
    skip();
  struct side *third;
  struct pair slow = harness_link(), frozen = link_third_side(&third);
  send_part_of_a_body(slow);
  SEND(frozen.far, large, 1);
  end_stop(frozen.far);
  await_all(slow);
  side_close(&third);
}

TEST(closing_a_node_survives_a_sender_that_froze_within_a_body) {
  if (!is_on_tcp())
    skip();
  send_part_of_a_body(harness_link());
  side_close(&harness.server);
}

/* The socket plays a peer's provider that froze between its connect and its request. With ofi_rxm,
 * libfabric only leaks the descriptor of such a connection. */
TEST(closing_survives_a_peer_that_froze_while_connecting) {
  static const uint8_t request[32] = {3}; /* struct ofi_ctrl_hdr, version 3 */
  const struct fabric_endpoint *endpoint = endpoint_of(harness.server);
  if (!is_on_tcp() || fabric_provider_has_rxm(endpoint->domain->provider.info))
    skip();
  struct side *third;
  struct pair other = harness_link(), frozen = link_third_side(&third);
  union ip_address name = {0};
  memcpy(&name, endpoint->queues.name, endpoint->queues.name_size);
  int client = socket(name.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  assert_int_equal(connect(client, &name.any, ip_address_size(&name.any)), 0);
  SEND(frozen.far, large, 1);
  stop_among_traffic(frozen.far);
  (void)send(client, request, sizeof request, MSG_NOSIGNAL);
  SEND(other.near, mixed, 8);
  await_all(other);
  assert_true(recv(client, &(char){0}, 1, MSG_DONTWAIT) == 0 || errno == ECONNRESET);
  close(client);
  side_close(&third);
}

/* ---- Ends and silence ---- */

TEST(frames_that_were_flushed_arrive_before_the_failure) {
  struct pair pair = harness_link();
  harness_settle();
  SEND(pair.near, small, 100);
  end_stop(pair.near);
  AWAIT(pair.far->failed);
  assert_int_equal(pair.far->received, 101);
}

TEST(a_node_that_cannot_poll_still_shows_life) {
  struct pair pair = harness_link();
  harness_settle();
  side_poll(harness.client, true);
  usleep(100000);
  struct fabric_link *link = fabric_link_of(pair.near->link);
  link->peer.state = PEER_PAUSED; /* so that the frame cannot go */
  SEND(pair.near, small, 1);
  pair.far->link->heard = false;
  AWAIT(pair.far->link->heard);
  assert_int_equal(pair.far->received, 1);
}

/* ---- Strangers, and peers that break the protocol ---- */

static int dial_server(void) {
  struct van_address address = harness_address(harness.server->endpoint->address);
  int client = socket(address.ips[0].any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  assert_int_equal(connect(client, &address.ips[0].any, ip_address_size(&address.ips[0].any)), 0);
  return client;
}

TEST(a_hello_without_the_secret_learns_nothing) {
  struct fabric_notice hello = {.magic = htole32(FABRIC_MAGIC),
                                .kind = htole32(NOTICE_HELLO),
                                .slot_size = htole32(FABRIC_MIN_SLOT)};
  int client = dial_server();
  assert_int_equal(write(client, &hello, sizeof hello), sizeof hello);
  AWAIT(harness.server->newest && harness.server->newest->failed);
  end_close(harness.server->newest);
  assert_int_equal(read(client, &hello, sizeof hello), 0);
  close(client);
}

TEST(a_node_of_another_job_gets_no_link) {
  harness.client->secret[0] = 1;
  struct end *end = side_connect(harness.client, harness.server->endpoint->address);
  AWAIT(harness.server->newest && harness.server->newest->failed);
  end_close(harness.server->newest);
  AWAIT(end->failed);
  assert_false(end->connected);
  assert_non_null(strstr(end->reason, "another job"));
}

/* Sends one message from the near end, past the van. */
static void send_raw(struct pair pair, const void *bytes, size_t size) {
  static struct fi_context2 contexts[16];
  static unsigned next;
  struct fabric_endpoint *endpoint = endpoint_of(pair.near->side);
  struct region *slab = endpoint->base.transit;
  char *place = memcpy(slab->address + next % 16 * 16 * KIB, bytes, size);
  for (ssize_t result = -FI_EAGAIN; result; side_poll(pair.near->side, true)) {
    assert_int_equal(result, -FI_EAGAIN);
    result = fi_send(endpoint->queues.handle, place, size,
                     fi_mr_desc(fabric_registration(endpoint->domain, slab)),
                     fabric_link_of(pair.near->link)->peer.address, &contexts[next % 16]);
  }
  next++;
  harness.client->asleep = false;
}

TEST(messages_without_a_token_are_dropped) {
  static const size_t sizes[] = {1, sizeof(struct fabric_header), 100, 8 * KIB, 12 * KIB};
  struct side *third;
  struct pair pair = harness_link(), stranger = link_third_side(&third);
  for (size_t i = 0; i < COUNT_OF(sizes); i++)
    send_raw(stranger, frame_body(0), sizes[i]);
  SEND(pair.near, mixed, 8);
  await_all(pair);
  assert_int_equal(stranger.far->received, 1);
  side_close(&third);
}

TEST(a_message_that_breaks_the_protocol_fails_only_its_link) {
  static const struct {
    uint64_t skipped, consumed;
    struct fabric_record record;
    const char *words;
  } cases[] = {{FABRIC_WINDOW, 0, {8, 0}, "do not fit"},
               {UINT64_MAX - 79, 0, {8, 0}, "do not fit"},
               {4, 0, {8, 0}, "do not fit"},
               {0, 8, {8, 0}, "never sent"},
               {0, 0, {12, 0}, "malformed"},
               {0, 0, {VAN_MAX_HEAD + 8, 0}, "malformed"},
               {0, 0, {8, VAN_MAX_BODY + 1}, "malformed"}};
  struct pair other = harness_link();
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    struct pair pair = harness_link();
    const struct fabric_link *link = fabric_link_of(pair.near->link);
    struct {
      struct fabric_header header;
      struct fabric_record record;
    } message = {{link->peer.token, link->outbox.end + cases[i].skipped, cases[i].consumed},
                 cases[i].record};
    send_raw(pair, &message, sizeof message);
    AWAIT(pair.far->failed);
    assert_non_null(strstr(pair.far->reason, cases[i].words));
  }
  SEND(other.near, mixed, 8);
  await_all(other);
}

TEST(a_key_that_the_van_chooses_cannot_be_guessed) {
  const struct fabric_endpoint *endpoint = endpoint_of(harness.server);
  if (endpoint->domain->provider.info->domain_attr->mr_mode & FI_MR_PROV_KEY)
    skip();
  uint64_t key = fi_mr_key(fabric_registration(endpoint->domain, endpoint->base.transit));
  assert_true(key > UINT32_MAX);
}

TEST(a_lost_message_is_sent_again) {
  struct pair pair = harness_link();
  struct fabric_link *link = fabric_link_of(pair.near->link);
  link->peer.token++;
  SEND(pair.near, small, 1);
  AWAIT(link->outbox.posted == link->outbox.end);
  link->peer.token--;
  for (int64_t deadline = clock_now() + TEST_PATIENCE; pair.far->received == 1; harness_settle()) {
    assert_true(clock_now() < deadline);
    SEND(pair.near, small, 1);
  }
  await_all(pair);
}

/* ---- Loading ---- */

static void on_signal(int number) {
  (void)number;
}

/* This runs before cmocka, which installs handlers of its own. */
static bool opening_keeps_handlers(void) {
  static struct sigaction at_start[NSIG];
  signal(SIGTERM, on_signal);
  for (int number = 1; number < NSIG; number++)
    sigaction(number, NULL, &at_start[number]);
  harness.server = side_open(NULL);
  side_close(&harness.server);
  bool are_kept = true;
  for (int number = 1; number < NSIG; number++) {
    struct sigaction now = {0};
    sigaction(number, NULL, &now);
    are_kept &= now.sa_handler == at_start[number].sa_handler;
  }
  signal(SIGTERM, SIG_DFL);
  return are_kept;
}

int main(int count, char **arguments) {
  harness.ops = van_named("fabric");
  harness.host = count > 1 ? arguments[1] : "127.0.0.1";
  setenv("PSLITE_VAN", "fabric", 1);
  if (!opening_keeps_handlers()) {
    fputs("FAILED: loading libfabric has changed a signal handler\n", stderr);
    return 1;
  }
  if (count > 2)
    cmocka_set_test_filter(arguments[2]);
  const struct CMUnitTest tests[] = {
      HARNESS_TEST(a_peer_that_answers_spares_the_queues),
      HARNESS_TEST(a_frozen_reader_gets_no_byte_after_the_stop),
      HARNESS_TEST(a_frozen_sender_writes_no_landing_after_the_stop),
      HARNESS_TEST(a_renewal_loses_nothing_on_the_other_links),
      HARNESS_TEST(a_peer_that_sleeps_through_a_renewal_goes_on),
      HARNESS_TEST(a_peer_whose_bodies_were_being_read_renews_too),
      HARNESS_TEST(closing_survives_a_sender_that_froze_within_a_body),
      HARNESS_TEST(closing_loses_no_body_that_a_slow_sender_had_begun),
      HARNESS_TEST(closing_a_node_survives_a_sender_that_froze_within_a_body),
      HARNESS_TEST(closing_survives_a_peer_that_froze_while_connecting),
      HARNESS_TEST(frames_that_were_flushed_arrive_before_the_failure),
      HARNESS_TEST(a_node_that_cannot_poll_still_shows_life),
      HARNESS_TEST(a_hello_without_the_secret_learns_nothing),
      HARNESS_TEST(a_node_of_another_job_gets_no_link),
      HARNESS_TEST(messages_without_a_token_are_dropped),
      HARNESS_TEST(a_message_that_breaks_the_protocol_fails_only_its_link),
      HARNESS_TEST(a_key_that_the_van_chooses_cannot_be_guessed),
      HARNESS_TEST(a_lost_message_is_sent_again),
  };
  return cmocka_run_group_tests_name("fabric links", tests, NULL, NULL);
}
