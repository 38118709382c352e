/* The growth of a link's window on a long path. */
#include "transport/traffic.h"

#define LONG_PATH (40 * MILLISECOND)
#define DEFAULT_WINDOW (4 * MIB)
#define FRAME (MIB + 8 * KIB) /* by which a sender may exceed its window */

static void start_path(int64_t round_trip, const char *window, const char *hold_limit) {
  memory_van_round_trip = round_trip;
  pair_settings[0] = window;
  pair_settings[1] = hold_limit;
  assert_int_equal(start_on_stream_van(NULL), 0);
}

/* Lets one end work until it is idle. Returns the bytes that are then on their way from it. */
static size_t take_turn(bool at_server, int64_t time) {
  while (pair_pass(at_server)) {
  }
  size_t size = 0;
  for (const struct queued_frame *frame = memory_van_peek(!at_server); frame; frame = frame->next)
    size += frame->head_size + frame->body_size;
  pair_skip(time);
  return size;
}

/* Carries a request whose credit takes `time` to return. Returns the most bytes in flight. */
static size_t carry(struct request_spec spec, int64_t time) {
  struct issued *request = issue(spec);
  size_t most = 0;
  while (!request->endings) {
    most = max_size(most, take_turn(false, time / 2));
    most = max_size(most, take_turn(true, time / 2));
  }
  assert_succeeded(request);
  return most;
}

static const struct request_spec large_push = {.app = CHUNK_APP, .push_size = 48 * MIB};

static void both_windows_grow_on_a_long_path(void **state) {
  (void)state;
  start_path(LONG_PATH, "PSLITE_WINDOW=", "PSLITE_HOLD_LIMIT=1G");
  assert_true(carry(large_push, LONG_PATH) >= 3 * DEFAULT_WINDOW);
  assert_true(carry((struct request_spec){.pull_size = 48 * MIB}, LONG_PATH) >= 3 * DEFAULT_WINDOW);
  assert_int_equal(pair.client->largest_window, 64 * MIB);
}

static void a_window_stays_on_a_short_path(void **state) {
  (void)state;
  start_path(MILLISECOND, "PSLITE_WINDOW=", "PSLITE_HOLD_LIMIT=1G");
  assert_true(carry(large_push, MILLISECOND) <= DEFAULT_WINDOW + FRAME);
  assert_int_equal(pair.client->largest_window, DEFAULT_WINDOW);
}

static void a_fast_link_starts_with_the_window_that_its_van_asks_for(void **state) {
  (void)state;
  memory_van_window = 16 * MIB;
  start_path(0, "PSLITE_WINDOW=", "PSLITE_HOLD_LIMIT=1G");
  size_t most = carry(large_push, MILLISECOND);
  memory_van_window = 0;
  assert_in_range(most, 16 * MIB - FRAME, 16 * MIB + FRAME);
  assert_int_equal(pair.client->largest_window, 16 * MIB);
}

static void a_window_stays_if_the_path_or_the_peer_is_slow(void **state) {
  (void)state;
  start_path(LONG_PATH, "PSLITE_WINDOW=", "PSLITE_HOLD_LIMIT=1G");
  assert_true(carry(large_push, 5 * LONG_PATH) <= DEFAULT_WINDOW + FRAME);
}

static void a_window_that_is_set_stays(void **state) {
  (void)state;
  start_path(LONG_PATH, "PSLITE_WINDOW=4M", "PSLITE_HOLD_LIMIT=1G");
  assert_true(carry(large_push, LONG_PATH) <= DEFAULT_WINDOW + FRAME);
}

/* The server has two workers. */
static void a_window_grows_to_a_quarter_of_its_share_of_the_hold_limit(void **state) {
  (void)state;
  start_path(LONG_PATH, "PSLITE_WINDOW=", "PSLITE_HOLD_LIMIT=64M");
  assert_in_range(carry(large_push, LONG_PATH), 8 * MIB - FRAME, 8 * MIB + FRAME);
}

static void a_grown_window_admits_no_more_large_pulls(void **state) {
  (void)state;
  start_path(LONG_PATH, "PSLITE_WINDOW=", "PSLITE_HOLD_LIMIT=64M");
  carry(large_push, LONG_PATH);
  struct issued *last = NULL;
  for (uint64_t key = 0; key < 40; key++)
    last = issue((struct request_spec){.key = key, .pull_size = MIB / 2});
  assert_int_equal(take_turn(false, 0), 16 * (WIRE_PLAIN_MESSAGE_SIZE + sizeof(uint64_t)));
  pair_settle();
  assert_succeeded(last);
}

static void a_peer_that_claims_too_large_a_window_loses_its_link(void **state) {
  (void)state;
  start_path(LONG_PATH, "PSLITE_WINDOW=", "PSLITE_HOLD_LIMIT=64M");
  struct issued *pull = issue((struct request_spec){.pull_size = 8});
  struct wire_head forged = {.type = WIRE_WINDOW, .id = 8 * MIB + 1};
  memory_van_inject(false, &forged, sizeof forged, 0);
  pair_settle();
  assert_failed(pull, PSLITE_PROTOCOL, PSLITE_FATE_UNKNOWN, "a window out of range");
}

#define PATH_TEST(test) cmocka_unit_test_teardown(test, end_traffic)

int main(void) {
  const struct CMUnitTest tests[] = {
      PATH_TEST(both_windows_grow_on_a_long_path),
      PATH_TEST(a_window_stays_on_a_short_path),
      PATH_TEST(a_fast_link_starts_with_the_window_that_its_van_asks_for),
      PATH_TEST(a_window_stays_if_the_path_or_the_peer_is_slow),
      PATH_TEST(a_window_that_is_set_stays),
      PATH_TEST(a_window_grows_to_a_quarter_of_its_share_of_the_hold_limit),
      PATH_TEST(a_grown_window_admits_no_more_large_pulls),
      PATH_TEST(a_peer_that_claims_too_large_a_window_loses_its_link)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
