/* A joined link on rails that are slow, cut and reset. The clock is simulated. */
#include "van/rails/rig.h"

#include "van/addresses.h"
#include "van/rails/rails.h"

#include <stdlib.h>
#include <string.h>

#define SHORT_STEP (100 * MICROSECOND)
#define TEST(name) static void name(void **state __attribute__((unused)))

static void exchange(unsigned count) {
  rig.client.wanted += count;
  rig.server.wanted += count;
  rig_finish();
}

static void await_all_rails(unsigned count) {
  for (unsigned rail = 0; rail < count; rail++)
    for (int seconds = 0; flaky_count_open(rail) != 1; seconds++) {
      assert_true(seconds < 100);
      rig_run_for(SECOND);
    }
  rig_run_for(20 * rig.step_time);
}

/* ---- Striping ---- */

/* Returns the time of a push of 8 MiB, after the first ones. */
static int64_t time_push(const size_t *speeds, unsigned count, size_t landing_size) {
  for (unsigned i = 0; i < count; i++)
    flaky_rails[i].speed = speeds[i];
  rig_open(count, count);
  rig.step_time = SHORT_STEP;
  rig.client.body_size = MIB;
  rig.server.landing_size = landing_size;
  int64_t time = 0;
  for (int push = 0; push < 3; push++) {
    rig.client.wanted += 8;
    time = rig_finish();
  }
  assert_int_equal(rig.client.warnings + rig.server.warnings, 0);
  rig_close(NULL);
  return time;
}

TEST(equal_rails_add_up_and_a_slow_one_costs_nothing) {
  const size_t fast = 12500;
  const int64_t alone = (int64_t)(8 * MIB / fast) * SHORT_STEP;
  for (size_t landing_size = 128 * KIB; landing_size <= MIB; landing_size *= 8) {
    assert_in_range(time_push((size_t[]){fast, fast}, 2, landing_size), 0, alone * 10 / 18);
    assert_in_range(time_push((size_t[]){fast, fast, fast, fast}, 4, landing_size), 0,
                    alone * 10 / 34);
    assert_in_range(time_push((size_t[]){fast / 4, fast}, 2, landing_size), 0, alone * 9 / 10);
    assert_in_range(time_push((size_t[]){fast / 20, fast}, 2, landing_size), 0, alone);
  }
}

TEST(a_rail_that_becomes_fast_is_used_again) {
  flaky_rails[1].speed = KIB;
  rig_open(2, 2);
  rig.client.body_size = MIB;
  rig.client.wanted = 20;
  rig_finish();
  assert_in_range(flaky_rails[1].carried, 1, MIB);
  flaky_rails[1].speed = flaky_rails[0].speed;
  rig_run_for(60 * SECOND);
  rig.client.wanted += 20;
  rig_finish();
  assert_in_range(flaky_rails[1].carried, 6 * MIB, 12 * MIB);
}

TEST(ends_with_different_numbers_of_rails_use_those_that_both_have) {
  for (unsigned client_rails = 2; client_rails <= VAN_MAX_RAILS; client_rails += 6) {
    rig_open(client_rails, 3);
    exchange(100);
    for (unsigned rail = 0; rail < VAN_MAX_RAILS; rail++)
      assert_int_equal(flaky_rails[rail].carried > 100 * KIB, rail < min_size(client_rails, 3));
    rig_close(NULL);
  }
}

/* ---- Failures ---- */

static void disturb(unsigned rail) {
  switch (flaky_random(5)) {
  case 0:
    flaky_rails[rail].is_cut = !flaky_rails[rail].is_cut;
    break;
  case 1:
    flaky_rails[rail].speed = (10 * KIB) << flaky_random(6);
    break;
  case 2:
    flaky_rails[rail].is_cut = true;
    flaky_reset(rail, flaky_random(2));
    break;
  default:
    flaky_reset(rail, flaky_random(2));
  }
}

/* In each phase one rail is spared, and the others may fail at any step. */
static void run_with_failures(uint64_t seed) {
  flaky_seed(seed);
  flaky_van.reach = seed % 2 ? REGION_PINNED : 0;
  unsigned count = 2 + (unsigned)flaky_random(3);
  rig_open(count, count);
  rig.step_time = 10 * MILLISECOND;
  for (int phase = 0; phase < 3; phase++) {
    await_all_rails(count);
    size_t spared = flaky_random(count);
    flaky_rails[spared].speed = 100 * KIB;
    for (int step = 0; step < 300; step++) {
      struct node *node = flaky_random(2) ? &rig.client : &rig.server;
      node->wanted += flaky_random(40) == 0 ? flaky_random(12) : 0;
      node->is_in_handler = flaky_random(4) == 0;
      if (flaky_random(25) == 0)
        disturb((unsigned)((spared + 1 + flaky_random(count - 1)) % count));
      rig_step();
    }
    rig.client.is_in_handler = rig.server.is_in_handler = false;
    rig_finish();
    for (unsigned rail = 0; rail < count; rail++)
      flaky_rails[rail] = (struct flaky_rail){100 * KIB, .listener = flaky_rails[rail].listener};
    rig_run_for(SECOND);
  }
  /* The link is stopped in mid-transfer. */
  rig.client.wanted += 20;
  rig.server.wanted += 20;
  rig_run_for((int64_t)flaky_random(10) * rig.step_time);
  rig_close(NULL);
}

TEST(no_frame_is_lost_or_repeated_when_rails_fail_at_any_point) {
  const char *given = getenv("PSLITE_TEST_SEEDS");
  for (uint64_t seed = 0; seed < (given ? strtoull(given, NULL, 10) : 60); seed++)
    run_with_failures(seed);
}

TEST(a_silent_rail_is_reported_once_and_used_again_when_it_returns) {
  rig_open(2, 2);
  for (unsigned rail = 0; rail < 2; rail++) {
    exchange(30);
    flaky_rails[rail].is_cut = true;
    exchange(30);
    rig_run_for(30 * SECOND);
    exchange(30);
    assert_int_equal(rig.client.warnings, rail + 1);
    assert_int_equal(rig.server.warnings, rail + 1);
    assert_non_null(strstr(rig.client.warning, rail ? "rail1 is down" : "rail0 is down"));
    flaky_rails[rail].is_cut = false;
    rig_run_for(5 * SECOND);
    flaky_rails[rail].carried = 0;
    exchange(100);
    assert_true(flaky_rails[rail].carried > MIB);
    assert_int_equal(rig.client.returns, rail + 1);
  }
}

TEST(a_rail_that_is_down_at_the_start_joins_later) {
  flaky_rails[0].is_cut = true;
  rig_open(2, 2);
  exchange(30);
  rig_run_for(10 * SECOND);
  assert_int_equal(rig.client.warnings, 1);
  flaky_rails[0].is_cut = false;
  await_all_rails(2);
  exchange(100);
  assert_true(flaky_rails[0].carried > MIB);
}

TEST(a_peer_in_a_long_handler_loses_no_rail_and_is_heard) {
  rig_open(3, 3);
  exchange(30);
  rig.server.is_in_handler = true;
  rig.client.wanted += 30;
  for (int keepalives = 0; keepalives < 30; keepalives++) {
    rig.client.link->heard = false;
    assert_true(rig_send_keepalive(&rig.server));
    rig_run_for(keepalives < 15 ? 10 * SECOND : RAILS_TICK);
    assert_true(rig.client.link->heard);
  }
  rig.server.is_in_handler = false;
  exchange(30);
  for (unsigned rail = 0; rail < 3; rail++)
    assert_int_equal(flaky_rails[rail].connections, 1);
  assert_int_equal(rig.client.warnings + rig.server.warnings, 0);
}

TEST(a_frozen_peer_is_not_heard) {
  rig_open(2, 2);
  exchange(30);
  rig.server.is_in_handler = true;
  rig.client.wanted += 30;
  rig_run_for(RAILS_TICK);
  rig.client.link->heard = false;
  rig_run_for(60 * SECOND);
  assert_false(rig.client.link->heard);
  assert_int_equal(rig.client.warnings, 0);
}

TEST(an_idle_link_sends_nothing) {
  rig_open(2, 2);
  exchange(30);
  rig_run_for(2 * SECOND);
  flaky_rails[0].carried = flaky_rails[1].carried = 0;
  rig_run_for(10 * SECOND);
  assert_int_equal(flaky_rails[0].carried + flaky_rails[1].carried, 0);
}

TEST(the_end_of_the_peer_fails_the_link_at_once_and_blames_no_rail) {
  rig_open(3, 3);
  exchange(30);
  rig_stop(&rig.server);
  rig_step();
  assert_non_null(strstr(rig.client.failure, "rail2: the flaky connection has ended"));
  assert_int_equal(rig.client.warnings, 0);
}

/* ---- Connections that are not the peer's ---- */

static struct {
  struct van *van;
  struct van_endpoint *endpoint;
  struct van_link *link;
  bool has_failed;
  unsigned frames;
} other;

static void other_connected(void *join) {
  memcpy(flaky_van.reserve(other.link, sizeof(struct rails_join)), join, sizeof(struct rails_join));
  flaky_van.send(other.link, sizeof(struct rails_join), NULL);
  flaky_van.flush(other.link);
}

static void other_failed(void *owner, const char *reason, bool absent) {
  (void)owner, (void)reason, (void)absent;
  other.has_failed = true;
}

static void other_frame(void *owner, const struct van_frame *frame, const void *body, bool lent) {
  (void)owner, (void)body, (void)lent;
  other.frames += ((const struct rails_head *)frame->head)->type != RAILS_GONE;
}

static void other_stopped(void *owner) {
  (void)owner;
}

/* Asks to join a link over rail 1, and returns whether the listener let it. */
static bool may_join(struct rails_join join) {
  static const struct van_sink sink = {.connected = other_connected,
                                       .failed = other_failed,
                                       .frame = other_frame,
                                       .stopped = other_stopped};
  struct van_config config = {.rail = &(struct van_rail){.port = 1}};
  struct error error;
  memset(&other, 0, sizeof other);
  flaky_van.open(&config, &other.van, &error);
  flaky_van.open_endpoint(other.van, &(struct van_endpoint_config){.sink = &sink}, &other.endpoint,
                          &error);
  flaky_van.connect(other.endpoint, NULL, &join, &other.link, &error);
  for (int step = 0; step < 100; step++) {
    flaky_van.poll(other.endpoint, true);
    rig_step();
  }
  while (!flaky_van.stop(other.link))
    continue;
  flaky_van.close(other.link);
  flaky_van.close_endpoint(other.endpoint);
  flaky_van.close_van(other.van);
  assert_true(other.has_failed || other.frames > 0);
  return other.frames > 0;
}

TEST(only_the_holder_of_the_id_can_join_a_link) {
  rig_open(2, 2);
  exchange(30);
  const struct rails_link *link = CONTAINER_OF(rig.client.link, struct rails_link, handle.base);
  struct rails_join right = {.magic = RAILS_MAGIC, .generation = 2, .slot = 1};
  memcpy(right.id, link->id, sizeof right.id);
  struct rails_join wrong[] = {right, right, right, right};
  wrong[0].id[RAILS_ID_SIZE - 1] ^= 1;
  wrong[1].generation = 1;
  wrong[2].slot = VAN_MAX_RAILS;
  wrong[3].opens = 1;
  for (size_t i = 0; i < COUNT_OF(wrong); i++)
    assert_false(may_join(wrong[i]));
  exchange(30);
  assert_int_equal(flaky_count_open(1), 1);
  assert_true(may_join(right));
}

int main(void) {
#define RIG_TEST(test) cmocka_unit_test_teardown(test, rig_close)
  const struct CMUnitTest tests[] = {
      RIG_TEST(equal_rails_add_up_and_a_slow_one_costs_nothing),
      RIG_TEST(a_rail_that_becomes_fast_is_used_again),
      RIG_TEST(ends_with_different_numbers_of_rails_use_those_that_both_have),
      RIG_TEST(no_frame_is_lost_or_repeated_when_rails_fail_at_any_point),
      RIG_TEST(a_silent_rail_is_reported_once_and_used_again_when_it_returns),
      RIG_TEST(a_rail_that_is_down_at_the_start_joins_later),
      RIG_TEST(a_peer_in_a_long_handler_loses_no_rail_and_is_heard),
      RIG_TEST(a_frozen_peer_is_not_heard),
      RIG_TEST(an_idle_link_sends_nothing),
      RIG_TEST(the_end_of_the_peer_fails_the_link_at_once_and_blames_no_rail),
      RIG_TEST(only_the_holder_of_the_id_can_join_a_link),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
