/* A route changes its van: back to the preferred one, and on to the next when its link is lost. */
#include "transport/traffic.h"

#define FIRST_PROBE (2 * SECOND)
#define RANDOM_RUNS 60

static struct dialer *dialer(void) {
  return &client_find_route(pair.client, 0, 0)->dialer;
}

static void assert_van(const char *name) {
  assert_int_equal(dialer()->route.state, ROUTE_UP);
  assert_string_equal(transport_van(pair.client, PSLITE_SERVER, 0), name);
  assert_string_equal(transport_van(pair.server, PSLITE_WORKER, 0), name);
}

static void assert_link_count(size_t count) {
  struct transport *ends[] = {pair.client, pair.server};
  for (size_t i = 0; i < COUNT_OF(ends); i++) {
    const struct lane_endpoint *endpoints = ends[i]->lanes[0]->endpoints;
    assert_int_equal(endpoints[0].polled.link_count + endpoints[1].polled.link_count, count);
  }
}

static void assert_nobody_is_lost(void) {
  assert_false(cluster_is_gone(pair.server->config.cluster, PSLITE_WORKER, 0, 0));
  assert_false(cluster_is_gone(pair.client->config.cluster, PSLITE_SERVER, 0, 0));
}

static void assert_works(void) {
  struct issued *request = issue((struct request_spec){.push_size = 5000, .pull_size = 5000});
  pair_settle();
  assert_succeeded(request);
  assert_nobody_is_lost();
}

static void start_with(struct memory_van_faults faults) {
  pair_settings[0] = "PSLITE_VAN=stream,spare";
  start_traffic(false, PSLITE_WORKER);
  memory_van = faults;
  pair_advance(faults.is_silent[0] ? PAIR_PEER_TIMEOUT + 100 * MILLISECOND : 200 * MILLISECOND);
}

static void start_on_spare_van(void) {
  start_with((struct memory_van_faults){.refuses_links = true});
  assert_van("spare");
  memory_van.refuses_links = false;
}

static void step_until(enum probe_state state) {
  for (int steps = 0; dialer()->probe.state != state; steps++) {
    assert_true(steps < 1000);
    pair_pass(true);
    pair_pass(false);
  }
}

static void lose_scheduler(void) {
  cluster_set_gone(pair.client->config.cluster, PSLITE_SCHEDULER, 0, 0, MEMBER_LOST, "it died");
  cluster_set_gone(pair.server->config.cluster, PSLITE_SCHEDULER, 0, 0, MEMBER_LOST, "it died");
}

/* ---- Returning ---- */

static void a_van_that_was_silent_is_taken_when_it_answers(void **state) {
  (void)state;
  start_with((struct memory_van_faults){.is_silent = {true}});
  pair_advance(20 * SECOND);
  assert_van("spare");
  assert_works();
  memory_van.is_silent[0] = false;
  pair_advance(40 * SECOND);
  assert_van("stream");
  assert_link_count(1);
  assert_works();
}

static void a_van_that_did_not_open_is_opened_again(void **state) {
  (void)state;
  start_with((struct memory_van_faults){.refuses_endpoints = true});
  assert_van("spare");
  memory_van.refuses_endpoints = false;
  pair_advance(FIRST_PROBE);
  assert_van("stream");
}

static void probes_become_rare_and_end_with_the_return(void **state) {
  (void)state;
  start_with((struct memory_van_faults){.refuses_links = true});
  memory_van.connects = 0;
  pair_advance(200 * SECOND);
  assert_int_equal(memory_van.connects, 7);
  memory_van.refuses_links = false;
  pair_advance(200 * SECOND);
  assert_van("stream");
  assert_int_equal(memory_van.connects, 8);
}

/* The old link always has a queue, so there is never a gap for the move. */
static void requests_keep_their_order_under_constant_load(void **state) {
  (void)state;
  start_on_spare_van();
  struct issued *requests[200];
  size_t count = 0, count_at_return = 0;
  pair_skip(FIRST_PROBE - 400 * MILLISECOND);
  for (size_t ended = 0; ended < COUNT_OF(requests); ended += requests[ended]->endings) {
    for (; count < COUNT_OF(requests) && count < ended + 12; count++)
      requests[count] =
          issue((struct request_spec){.key = count, .push_size = 15000, .pull_size = 3000});
    pair_skip(10 * MILLISECOND);
    pair_pass(false);
    pair_pass(true);
    if (!count_at_return && dialer()->good_van == 0)
      count_at_return = count;
  }
  assert_in_range(count_at_return, 20, COUNT_OF(requests) - 20);
  assert_int_equal(handled.count, count);
  for (size_t i = 0; i < count; i++) {
    assert_succeeded(requests[i]);
    assert_int_equal(handled.keys[i], i);
  }
}

static void a_request_on_the_new_link_waits_for_those_on_the_old_one(void **state) {
  (void)state;
  start_on_spare_van();
  memory_van.is_silent[1] = true;
  struct issued *first = issue((struct request_spec){.key = 1, .push_size = 8});
  pair_skip(FIRST_PROBE);
  step_until(PROBE_MOVED);
  struct issued *second = issue((struct request_spec){.key = 2, .push_size = 8});
  transport_finish(pair.client);
  pair_advance(500 * MILLISECOND);
  assert_int_equal(handled.count, 0);
  assert_false(server_has_no_workers(pair.server));
  memory_van.is_silent[1] = false;
  pair_settle();
  assert_succeeded(first);
  assert_succeeded(second);
  assert_true(handled.keys[0] == 1 && handled.keys[1] == 2);
  assert_true(server_has_no_workers(pair.server));
}

static struct issued *move_with_an_unanswered_request(void) {
  start_on_spare_van();
  struct issued *late = issue((struct request_spec){.pull_size = 200000, .app = DEFERRED_APP});
  pair_advance(FIRST_PROBE);
  assert_van("stream");
  return late;
}

static void a_late_answer_neither_delays_the_move_nor_is_lost(void **state) {
  (void)state;
  struct issued *late = move_with_an_unanswered_request();
  assert_works();
  pair_advance(3 * PAIR_PEER_TIMEOUT);
  assert_link_count(2);
  answer_deferred();
  pair_advance(200 * MILLISECOND);
  assert_succeeded(late);
  assert_link_count(1);
}

static void the_silence_of_a_retired_link_loses_no_node(void **state) {
  (void)state;
  struct issued *late = move_with_an_unanswered_request();
  memory_van.is_silent[1] = true;
  pair_advance(2 * PAIR_PEER_TIMEOUT);
  assert_failed(late, PSLITE_LINK_BROKEN, PSLITE_FATE_UNKNOWN, "sent nothing over spare");
  assert_works();
}

static void the_loss_of_the_server_ends_a_retired_link_too(void **state) {
  (void)state;
  struct issued *late = move_with_an_unanswered_request();
  cluster_set_gone(pair.client->config.cluster, PSLITE_SERVER, 0, 0, MEMBER_LOST, "it was killed");
  pair_settle();
  assert_failed(late, PSLITE_PEER_LOST, PSLITE_FATE_UNKNOWN, "it was killed");
  assert_link_count(0);
}

static void requests_that_were_kept_back_go_on_if_the_probe_breaks(void **state) {
  (void)state;
  start_on_spare_van();
  memory_van.is_silent[1] = true;
  struct issued *large = issue((struct request_spec){.key = 1, .push_size = 4 * PAIR_WINDOW});
  pair_skip(FIRST_PROBE);
  step_until(PROBE_STANDING_BY);
  pair_skip(SECOND);
  step_until(PROBE_DRAINING);
  struct issued *kept = issue((struct request_spec){.key = 1, .push_size = 8});
  memory_van_cut();
  memory_van.is_silent[1] = false;
  pair_settle();
  assert_succeeded(large);
  assert_succeeded(kept);
  assert_van("spare");
}

/* Each of the two links breaks after each number of steps into the move. */
static void a_break_during_the_move_hangs_nothing_and_repeats_nothing(void **state) {
  for (int run = 0; run < 2 * 12; run++) {
    if (run)
      assert_int_equal(end_traffic(state), 0);
    start_on_spare_van();
    pair_skip(FIRST_PROBE);
    struct issued *requests[12];
    for (int step = 0; step < 12; step++) {
      requests[step] = issue((struct request_spec){.key = (uint64_t)step, .push_size = 8});
      if (step == run / 2)
        (run % 2 ? memory_van_cut : memory_van_cut_spare)();
      pair_pass(false);
      pair_pass(true);
    }
    pair_advance(10 * SECOND);
    for (int step = 0; step < 12; step++)
      assert_int_equal(requests[step]->endings, 1);
    for (size_t i = 1; i < handled.count; i++)
      assert_true(handled.keys[i - 1] < handled.keys[i]);
    assert_van("stream");
    assert_link_count(1);
    assert_works();
  }
}

static void a_van_that_falls_silent_during_the_move_loses_no_node(void **state) {
  (void)state;
  start_on_spare_van();
  pair_skip(FIRST_PROBE);
  step_until(PROBE_MOVED);
  memory_van.is_silent[0] = true;
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_advance(2 * PAIR_PEER_TIMEOUT);
  assert_succeeded(push);
  assert_van("spare");
  assert_works();
}

static void a_repeated_probe_is_refused(void **state) {
  (void)state;
  start_on_spare_van();
  memory_van.is_silent[1] = true;
  issue((struct request_spec){.push_size = 4 * PAIR_WINDOW});
  pair_skip(FIRST_PROBE);
  step_until(PROBE_STANDING_BY);
  memory_van_cut();
  memory_van.is_silent[1] = false;
  pair_settle();
  dialer()->route.probe--;
  pair_advance(3 * FIRST_PROBE);
  assert_van("spare");
  pair_advance(4 * FIRST_PROBE);
  assert_van("stream");
}

/* ---- Going on over the next van ---- */

static void a_link_that_cannot_be_made_again_gives_way_to_the_next_van(void **state) {
  (void)state;
  start_with((struct memory_van_faults){0});
  lose_scheduler();
  memory_van.refuses_links = true;
  memory_van_cut();
  pair_settle();
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_advance(600 * MILLISECOND);
  assert_succeeded(push);
  assert_van("spare");
  assert_non_null(strstr(log_step_message(pair.client->config.log, PSLITE_STEP_NEXT_VAN),
                         "the peer closed it"));
  memory_van.refuses_links = false;
  pair_advance(2 * PAIR_PEER_TIMEOUT);
  assert_van("stream");
  assert_works();
}

static void a_silent_link_gives_way_at_the_timeout_and_not_before(void **state) {
  (void)state;
  start_with((struct memory_van_faults){0});
  lose_scheduler();
  memory_van.is_silent[0] = true;
  struct issued *delayed = issue((struct request_spec){.push_size = 8});
  pair_advance(PAIR_PEER_TIMEOUT * 5 / 8);
  assert_link_count(2);
  memory_van.is_silent[0] = false;
  pair_advance(SECOND);
  assert_succeeded(delayed);
  assert_link_count(1);

  memory_van.is_silent[0] = true;
  struct issued *lost = issue((struct request_spec){.push_size = 8});
  pair_advance(PAIR_PEER_TIMEOUT);
  assert_failed(lost, PSLITE_LINK_BROKEN, PSLITE_FATE_UNKNOWN, "sent nothing over stream");
  assert_van("spare");
  pair_advance(3 * PAIR_PEER_TIMEOUT);
  assert_works();
}

static void a_frozen_server_is_given_up_within_the_timeout(void **state) {
  (void)state;
  start_with((struct memory_van_faults){0});
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_advance_client(PAIR_PEER_TIMEOUT);
  assert_failed(push, PSLITE_PEER_LOST, PSLITE_FATE_UNKNOWN, "sent nothing over stream");
}

static void a_server_that_no_van_reaches_is_given_up_as_soon_as_with_one_van(void **state) {
  (void)state;
  start_with((struct memory_van_faults){0});
  memory_van = (struct memory_van_faults){.refuses_links = true, .is_silent = {false, true}};
  memory_van_cut();
  pair_settle();
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_advance(PAIR_PEER_TIMEOUT + 300 * MILLISECOND);
  assert_failed(push, PSLITE_PEER_LOST, PSLITE_FATE_NOT_HANDLED, "cannot be made again");
}

/* ---- Both ---- */

/* No request is larger than the window, so none may pass another. */
static void take_random_step(unsigned choice, uint64_t key) {
  bool which = choice / 32 % 2;
  choice %= 32;
  if (choice < 6)
    issue((struct request_spec){.key = key, .push_size = choice % 2 ? 8 : PAIR_WINDOW - KIB});
  else if (choice < 20)
    pair_pass(which);
  else if (choice < 25)
    pair_skip(which ? 100 * MILLISECOND : SECOND);
  else if (choice < 28)
    pair_advance(300 * MILLISECOND);
  else if (choice == 28)
    (which ? memory_van_cut : memory_van_cut_spare)();
  else if (choice == 29)
    memory_van.refuses_links ^= true;
  else if (choice == 30)
    memory_van.is_silent[which] = !memory_van.is_silent[which] && !memory_van.is_silent[!which];
  else
    memory_van.stops_late[which] = key % 4 == 0;
}

static void random_faults_hang_nothing_and_reorder_nothing(void **state) {
  unsigned survivors = 0;
  for (unsigned run = 0, seed = 1; run < RANDOM_RUNS; run++) {
    if (run)
      assert_int_equal(end_traffic(state), 0);
    start_on_spare_van();
    for (uint64_t key = 0; key < 250; key++)
      take_random_step((unsigned)rand_r(&seed) >> 8, key);
    memory_van = (struct memory_van_faults){0};
    pair_advance(80 * SECOND);
    assert_int_equal(pair.client->lanes[0]->counters.open, 0);
    for (size_t i = 1; i < handled.count; i++)
      assert_true(handled.keys[i - 1] < handled.keys[i]);
    if (dialer()->route.state == ROUTE_LOST)
      continue;
    survivors++;
    assert_van("stream");
    assert_link_count(1);
    assert_works();
  }
  assert_true(survivors > RANDOM_RUNS / 2);
}

#define TEST(test) cmocka_unit_test_teardown(test, end_traffic)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(a_van_that_was_silent_is_taken_when_it_answers),
      TEST(a_van_that_did_not_open_is_opened_again),
      TEST(probes_become_rare_and_end_with_the_return),
      TEST(requests_keep_their_order_under_constant_load),
      TEST(a_request_on_the_new_link_waits_for_those_on_the_old_one),
      TEST(a_late_answer_neither_delays_the_move_nor_is_lost),
      TEST(the_silence_of_a_retired_link_loses_no_node),
      TEST(the_loss_of_the_server_ends_a_retired_link_too),
      TEST(requests_that_were_kept_back_go_on_if_the_probe_breaks),
      TEST(a_break_during_the_move_hangs_nothing_and_repeats_nothing),
      TEST(a_van_that_falls_silent_during_the_move_loses_no_node),
      TEST(a_repeated_probe_is_refused),
      TEST(a_link_that_cannot_be_made_again_gives_way_to_the_next_van),
      TEST(a_silent_link_gives_way_at_the_timeout_and_not_before),
      TEST(a_frozen_server_is_given_up_within_the_timeout),
      TEST(a_server_that_no_van_reaches_is_given_up_as_soon_as_with_one_van),
      TEST(random_faults_hang_nothing_and_reorder_nothing)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
