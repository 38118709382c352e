/* What is particular to the zmq van: peers that speak ZeroMQ but not our frames, and CURVE. */
#include "van/sockets/bbr.h"
#include "van/sockets/raw_client.h"
#include "van/zmq/curve.h"
#include "van/zmq/monitor.h"
#include "van/zmq/source.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TOKEN "the-right-token"
#define HEAD 16
#define FRAME (FRAMING_PREFIX + HEAD)

static const struct shape small[] = {{HEAD, 0}};

static bool refuses_next_calloc;

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size) {
  if (!refuses_next_calloc)
    return __real_calloc(count, size);
  refuses_next_calloc = false;
  return NULL;
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming)

/* A bare DEALER. */
struct dealer {
  void *context;
  void *socket;
};

static struct dealer dealer_open(void) {
  struct dealer dealer = {.context = zmq_ctx_new()};
  dealer.socket = zmq_socket(dealer.context, ZMQ_DEALER);
  assert_true(zeromq_set(dealer.socket, ZMQ_LINGER, 0));
  assert_true(zeromq_set(dealer.socket, ZMQ_RECONNECT_IVL, 1000000));
  return dealer;
}

static void dealer_dial(struct dealer dealer) {
  char url[VAN_ADDRESS_CAPACITY + 8];
  snprintf(url, sizeof url, "tcp://%s", harness.server->endpoint->address);
  assert_int_equal(zmq_connect(dealer.socket, url), 0);
}

static struct end *dealer_connect(struct dealer dealer) {
  unsigned accepted = harness.server->accepted;
  dealer_dial(dealer);
  AWAIT(harness.server->accepted > accepted);
  return harness.server->newest;
}

static void dealer_write(struct dealer dealer, const void *bytes, size_t size, bool more) {
  assert_int_equal(zmq_send(dealer.socket, bytes, size, more ? ZMQ_SNDMORE : 0), size);
}

static void dealer_send_frame(struct dealer dealer, unsigned number) {
  char batch[FRAME];
  framing_write(batch, HEAD, 0);
  frame_fill_head(batch + FRAMING_PREFIX, number, small[0]);
  dealer_write(dealer, batch, sizeof batch, false);
}

static void dealer_close(struct dealer dealer) {
  zmq_close(dealer.socket);
  zmq_ctx_term(dealer.context);
}

/* ---- Messages ---- */

TEST(small_frames_travel_as_one_message) {
  struct dealer dealer = dealer_open();
  struct end *end = dealer_connect(dealer);
  dealer_send_frame(dealer, 0);
  AWAIT(end->received == 1);
  end_send(end, small, 1, 40);
  char first;
  int size;
  AWAIT_QUIETLY((size = zmq_recv(dealer.socket, &first, 1, ZMQ_DONTWAIT)) >= 0);
  assert_int_equal(size, 40 * FRAME);
  dealer_close(dealer);
}

TEST(a_malformed_message_fails_the_link_and_ends_its_frames) {
  static const struct {
    struct shape claimed;
    size_t batch_size, body_size;
    int body_count;
  } cases[] = {{{HEAD, 0}, FRAMING_PREFIX - 1, 0, 0},        /* half a prefix */
               {{HEAD + 8, 0}, FRAME, 0, 0},                 /* a head cut short */
               {{HEAD - 4, 0}, FRAME - 4, 0, 0},             /* an unaligned head */
               {{HEAD, 10}, FRAME, 0, 0},                    /* no body */
               {{HEAD, 10}, FRAME, 9, 1},                    /* a short body */
               {{HEAD, 0}, FRAME, 9, 1},                     /* a body unannounced */
               {{HEAD, 0}, 0, 9, 1},                         /* a body with no head */
               {{HEAD, 10}, 2 * FRAME, 10, 1},               /* a body before the last frame */
               {{HEAD, 10}, FRAME, 10, 4},                   /* too many parts */
               {{HEAD, 10}, FRAME, VAN_MAX_BODY + 1000, 1}}; /* over ZeroMQ's own limit */
  struct pair pair = harness_link();
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    struct dealer dealer = dealer_open();
    struct end *end = dealer_connect(dealer);
    char batch[2 * FRAME] = {0};
    framing_write(batch, cases[i].claimed.head_size, cases[i].claimed.body_size);
    dealer_send_frame(dealer, 0);
    AWAIT(end->received == 1);
    dealer_write(dealer, batch, cases[i].batch_size, cases[i].body_count > 0);
    for (int left = cases[i].body_count; left > 0; left--)
      dealer_write(dealer, frame_body(0), cases[i].body_size, left > 1);
    dealer_send_frame(dealer, 1);
    AWAIT(end->failed);
    assert_int_equal(end->received, 1);
    dealer_close(dealer);
    expect_traffic(pair);
  }
}

TEST(a_peer_that_names_its_own_route_is_refused) {
  struct dealer dealer = dealer_open();
  assert_int_equal(zmq_setsockopt(dealer.socket, ZMQ_ROUTING_ID, "other", 5), 0);
  struct end *end = dealer_connect(dealer);
  dealer_send_frame(dealer, 0);
  AWAIT(end->failed);
  assert_int_equal(end->received, 0);
  dealer_close(dealer);
}

/* ---- Connections ---- */

/* Leaves 200 frames unread on a connection that has ended, and has a raw client take its descriptor
 * number. The sink checks the frames' numbers, so one that strays to that client is caught. */
static struct end *reuse_a_descriptor(bool closes_first) {
  int raw_client = raw_client_socket();
  struct pair old = harness_link();
  struct zeromq_listener *listener = &zeromq_endpoint_of(harness.server->endpoint)->listener;
  int number = zeromq_link_of(old.far->link)->connection.number;
  size_t remaining = count_descriptors() - ZEROMQ_LINK_DESCRIPTORS - 2;
  for (int i = 0; i < 200; i++)
    end_send(old.near, small, 1, 1);
  end_close(old.near);
  for (int64_t deadline = clock_now() + TEST_PATIENCE; count_descriptors() > remaining;) {
    assert_true(clock_now() < deadline);
    zeromq_read_monitor(&listener->router);
    usleep(1000);
  }
  if (closes_first)
    end_close(old.far);

  int lower[64];
  size_t count = 0;
  while ((lower[count] = dup(raw_client)) != number)
    assert_true(++count < COUNT_OF(lower));
  close(number);
  raw_client_dial(raw_client);
  for (int64_t deadline = clock_now() + TEST_PATIENCE; listener->arrivals < 2; usleep(1000)) {
    assert_true(clock_now() < deadline);
    zeromq_read_monitor(&listener->router);
  }
  while (count > 0)
    close(lower[--count]);

  harness.server->asleep = false;
  AWAIT(harness.server->newest != old.far);
  assert_int_equal(zeromq_link_of(harness.server->newest->link)->connection.number, number);
  harness_settle();
  assert_false(harness.server->newest->failed);
  close(raw_client);
  return old.far;
}

TEST(unread_frames_stay_with_their_link_when_its_descriptor_is_reused) {
  struct end *end = reuse_a_descriptor(false);
  assert_int_equal(end->received, 201);
  assert_true(end->failed);
}

TEST(unread_frames_of_a_closed_link_do_not_pass_to_its_successor) {
  reuse_a_descriptor(true);
  assert_int_equal(harness.server->newest->received, 0);
}

TEST(a_hang_up_is_noticed_beside_a_link_that_never_rests) {
  struct pair busy = harness_link();
  struct pair other = harness_link();
  end_close(other.near);
  for (int64_t deadline = clock_now() + TEST_PATIENCE; !other.far->failed;) {
    assert_true(clock_now() < deadline);
    while (busy.near->sent < busy.far->received + 2000)
      end_send(busy.near, small, 1, 1);
    side_poll(harness.server, true);
  }
}

/* The listener's table allocates its slots when the first connection arrives. */
TEST(a_connection_is_ignored_if_the_table_of_links_cannot_grow) {
  struct zeromq_endpoint *endpoint = zeromq_endpoint_of(harness.server->endpoint);
  struct dealer dealer = dealer_open();
  refuses_next_calloc = true;
  dealer_dial(dealer);
  dealer_send_frame(dealer, 0);
  AWAIT(endpoint->listener.router.received == 1);
  assert_false(refuses_next_calloc);
  assert_int_equal(harness.server->accepted, 0);
  assert_int_equal(endpoint->link_count, 0);
  struct pair pair = harness_link();
  dealer_send_frame(dealer, 1);
  dealer_close(dealer);
  expect_traffic(pair);
  assert_int_equal(harness.server->accepted, 1);
}

TEST(a_failed_link_does_not_connect_again) {
  struct pair pair = harness_link();
  end_close(pair.far);
  AWAIT(pair.near->failed);
  for (int64_t end = clock_now() + 500 * MILLISECOND; harness_step(end);)
    continue;
  assert_int_equal(harness.server->accepted, 1);
}

/* ---- CURVE ---- */

/* Replaces a side with one that encrypts under `token`; or doesn't, if that is NULL. */
static void reopen(struct side **side, const char *token) {
  bool listens = side == &harness.server;
  side_close(side);
  harness.setting = token ? "PSLITE_ENCRYPT=1" : NULL;
  setenv("PSLITE_TOKEN", token ? token : "", 1);
  *side = side_open(listens ? NULL : harness.server->endpoint->address);
  unsetenv("PSLITE_TOKEN");
}

static void expect_refusal(const char *server_token, const char *client_token) {
  reopen(&harness.server, server_token);
  reopen(&harness.client, client_token);
  struct end *end = side_connect(harness.client, harness.server->endpoint->address);
  end->wanted = 1;
  AWAIT(end->failed);
  assert_false(end->connected || end->absent);
  expect_text(end->reason, "token");
  assert_null(strstr(end->reason, TOKEN));
  reopen(&harness.client, server_token);
  expect_traffic(harness_link());
}

TEST(a_wrong_token_is_refused) {
  expect_refusal(TOKEN, "a-wrong-token");
}

TEST(a_plain_connector_is_refused_by_an_encrypting_listener) {
  expect_refusal(TOKEN, NULL);
}

TEST(an_encrypting_connector_refuses_a_plain_listener) {
  expect_refusal(NULL, TOKEN);
}

TEST(knowing_the_listeners_public_key_is_not_enough) {
  reopen(&harness.server, TOKEN);
  struct zeromq holder = {0};
  struct zeromq other = {.encrypts = true};
  assert_int_equal(zeromq_derive_keys(&holder, TOKEN, &harness.error), PSLITE_OK);
  assert_int_equal(zeromq_derive_keys(&other, "a-wrong-token", &harness.error), PSLITE_OK);
  memcpy(other.listener_keys.public_key, holder.listener_keys.public_key, ZEROMQ_KEY_SIZE);
  struct dealer dealer = dealer_open();
  assert_true(zeromq_secure_connector(&other, dealer.socket));
  struct end *end = dealer_connect(dealer);
  dealer_send_frame(dealer, 0);
  AWAIT(end->failed || end->received);
  assert_int_equal(end->received, 0);
  dealer_close(dealer);
}

TEST(encryption_needs_a_token) {
  struct van *van;
  struct van_config config = {.settings = &harness.client->settings};
  harness.client->settings.encrypt = true;
  harness.client->settings.token[0] = '\0';
  assert_int_equal(zmq_van.open(&config, &van, &harness.error), PSLITE_BAD_SETTING);
  expect_text(harness.error.text, "PSLITE_TOKEN");
}

static int socket_of(struct van_link *link) {
  return zeromq_link_of(link)->connection.handle;
}

TEST(bbr_is_used_only_on_a_long_path) {
  assert_bbr_only_after_widening(socket_of);
}

int main(void) {
  harness.ops = &zmq_van;
  harness.host = "127.0.0.1";
  const struct CMUnitTest tests[] = {
      HARNESS_TEST(small_frames_travel_as_one_message),
      HARNESS_TEST(a_malformed_message_fails_the_link_and_ends_its_frames),
      HARNESS_TEST(a_peer_that_names_its_own_route_is_refused),
      HARNESS_TEST(unread_frames_stay_with_their_link_when_its_descriptor_is_reused),
      HARNESS_TEST(unread_frames_of_a_closed_link_do_not_pass_to_its_successor),
      HARNESS_TEST(a_hang_up_is_noticed_beside_a_link_that_never_rests),
      HARNESS_TEST(a_connection_is_ignored_if_the_table_of_links_cannot_grow),
      HARNESS_TEST(a_failed_link_does_not_connect_again),
      HARNESS_TEST(a_wrong_token_is_refused),
      HARNESS_TEST(a_plain_connector_is_refused_by_an_encrypting_listener),
      HARNESS_TEST(an_encrypting_connector_refuses_a_plain_listener),
      HARNESS_TEST(knowing_the_listeners_public_key_is_not_enough),
      HARNESS_TEST(encryption_needs_a_token),
      HARNESS_TEST(bbr_is_used_only_on_a_long_path),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
