/* Messages that are cut into frames and joined again. */
#include "pslite/aggregate.h"
#include "transport/traffic.h"

static void values_arrive_whole_at_every_boundary_of_size(void **state) {
  (void)state;
  /* Around a head's capacity, a placed body, the largest body, and the window. */
  static const size_t sizes[] = {0,    1,    967,   968,   969,   1024,  2047,
                                 2048, 2049, 16383, 16384, 16385, 65536, 200001};
  for (size_t i = 0; i < COUNT_OF(sizes); i++) {
    for (uint32_t app = WHOLE_APP; app <= CHUNK_APP; app++) {
      struct issued *request = issue((struct request_spec){
          .key = i, .app = app, .push_size = sizes[i], .pull_size = sizes[i]});
      pair_settle();
      assert_succeeded(request);
    }
  }
}

static void equal_priorities_keep_their_order_and_a_higher_one_passes(void **state) {
  (void)state;
  issue((struct request_spec){.key = 1, .push_size = MIB});
  issue((struct request_spec){.key = 2, .push_size = PAIR_WINDOW});
  issue((struct request_spec){.key = 3, .push_size = 100 * KIB, .priority = 1});
  issue((struct request_spec){.key = 4, .push_size = PAIR_WINDOW, .priority = 1});
  pair_settle();
  assert_int_equal(handled.count, 4);
  assert_memory_equal(handled.keys, ((uint64_t[]){3, 4, 1, 2}), 4 * sizeof(uint64_t));
}

static void a_small_request_passes_large_ones_for_other_keys(void **state) {
  (void)state;
  issue((struct request_spec){.key = 1, .push_size = MIB});
  issue((struct request_spec){.key = 2, .push_size = MIB, .app = CHUNK_APP});
  issue((struct request_spec){.key = 3, .push_size = 10 * KIB});
  issue((struct request_spec){.key = 3, .pull_size = 8});
  issue((struct request_spec){.key = 4, .push_size = 8, .priority = -1});
  pair_settle();
  assert_int_equal(handled.count, 5);
  assert_memory_equal(handled.keys, ((uint64_t[]){3, 3, 1, 2, 4}), 5 * sizeof(uint64_t));
}

static void a_small_request_passes_no_request_that_shares_a_key(void **state) {
  (void)state;
  issue((struct request_spec){.key = 1, .key_count = 2, .push_size = MIB});
  issue((struct request_spec){.key = 2, .key_count = 2, .pull_size = 8});
  issue((struct request_spec){.key = 3, .push_size = 8, .app = CHUNK_APP});
  issue((struct request_spec){.key = 4, .push_size = 8});
  issue((struct request_spec){.key = 5, .command = PSLITE_COMMAND_ACCEPT_LOSS});
  pair_settle();
  assert_int_equal(handled.count, 5);
  assert_memory_equal(handled.keys, ((uint64_t[]){4, 1, 2, 3, 5}), 5 * sizeof(uint64_t));
}

static void a_small_reply_passes_a_large_one_for_another_key(void **state) {
  (void)state;
  struct issued *large = issue((struct request_spec){.key = 1, .pull_size = MIB});
  struct issued *same = issue((struct request_spec){.key = 1, .pull_size = 8});
  struct issued *pull = issue((struct request_spec){.key = 2, .pull_size = 8});
  struct issued *push = issue((struct request_spec){.key = 3, .push_size = 8});
  while (!pull->endings || !push->endings)
    assert_true(pair_pass(true) + pair_pass(false));
  assert_true(!large->endings && !same->endings);
  pair_settle();
  assert_succeeded(large);
  assert_succeeded(same);
  assert_succeeded(pull);
}

static void small_requests_do_not_starve_a_large_one(void **state) {
  (void)state;
  struct issued *large = issue((struct request_spec){.key = 1, .push_size = 4 * PAIR_WINDOW});
  for (uint64_t key = 2; !large->endings; key++) {
    assert_true(key < 100);
    issue((struct request_spec){.key = key, .push_size = PAIR_WINDOW / 8});
    pair_pass(true);
    pair_pass(false);
  }
}

static void more_priorities_than_can_be_nested_all_arrive(void **state) {
  (void)state;
  struct issued *pushes[2 * WIRE_MAX_NESTING];
  for (size_t i = 0; i < COUNT_OF(pushes); i++) {
    pushes[i] =
        issue((struct request_spec){.key = i, .push_size = 300 * KIB, .priority = (int32_t)i});
    for (int pass = 0; pass < 3; pass++) {
      pair_pass(true);
      pair_pass(false);
    }
  }
  pair_settle();
  for (size_t i = 0; i < COUNT_OF(pushes); i++)
    assert_succeeded(pushes[i]);
}

static void a_full_van_only_delays_messages(void **state) {
  (void)state;
  struct issued *first = issue((struct request_spec){.key = 1, .push_size = MIB, .pull_size = MIB});
  struct issued *second = issue((struct request_spec){.key = 2, .pull_size = 8});
  for (unsigned pass = 0; pass < 3000; pass++) {
    memory_van.is_full = pass % 7 < 4;
    pair_pass(pass % 2);
  }
  memory_van.is_full = false;
  pair_settle();
  assert_succeeded(first);
  assert_succeeded(second);
}

static void a_withdrawn_message_is_abandoned_and_the_link_goes_on(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.key = 1, .app = CHUNK_APP, .push_size = MIB});
  struct issued *next = issue((struct request_spec){.key = 2, .push_size = 8});
  pair_pass(true);
  pair_cancel(&push->call);
  pair_advance(100 * MILLISECOND);
  assert_failed(push, PSLITE_CANCELLED, PSLITE_FATE_UNKNOWN, "it was cancelled");
  assert_succeeded(next);
  assert_true(handled.count == 1 && handled.abandoned == 1);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_BOTH_VANS(values_arrive_whole_at_every_boundary_of_size),
      ON_BOTH_VANS(equal_priorities_keep_their_order_and_a_higher_one_passes),
      ON_BOTH_VANS(a_small_request_passes_large_ones_for_other_keys),
      ON_BOTH_VANS(a_small_request_passes_no_request_that_shares_a_key),
      ON_BOTH_VANS(a_small_reply_passes_a_large_one_for_another_key),
      ON_BOTH_VANS(small_requests_do_not_starve_a_large_one),
      ON_BOTH_VANS(more_priorities_than_can_be_nested_all_arrive),
      ON_BOTH_VANS(a_full_van_only_delays_messages),
      ON_BOTH_VANS(a_withdrawn_message_is_abandoned_and_the_link_goes_on)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
