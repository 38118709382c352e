/* The planner alone. Seeded runs add, drain and lose servers at any point of a move. */
#include "control/scheduler/planner.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MOST_SERVERS = 9, RUNS = 60, EVENTS = 10, MOST_STEPS = 12 };

static struct planner planner;
static uint64_t random_state;
static unsigned copied, moved; /* shards, since the test last cleared them */

static unsigned random_below(unsigned count) {
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return (unsigned)(random_state >> 33) % count;
}

static void start(uint32_t servers, int replicas, uint32_t servers_per_host) {
  assert_true(planner_init(&planner, servers, replicas));
  for (uint32_t rank = 0; rank < servers; rank++) {
    planner.servers[rank].use = USE_ACTIVE;
    planner.servers[rank].host = rank / servers_per_host;
  }
  planner_place_first_replicas(&planner);
  planner.plan->version++;
  copied = moved = 0;
}

static void add_server(uint64_t host) {
  uint32_t rank = planner.map->server_count;
  assert_true(planner_grow(&planner, rank + 1));
  planner.servers[rank].use = USE_ACTIVE;
  planner.servers[rank].host = host;
}

static uint32_t count_active(void) {
  uint32_t count = 0;
  for (uint32_t rank = 0; rank < planner.map->server_count; rank++)
    count += planner.servers[rank].use == USE_ACTIVE;
  return count;
}

static uint32_t count_unreplicated(void) {
  uint32_t count = 0;
  for (uint32_t rank = 0; rank < planner.map->server_count; rank++)
    count += planner.servers[rank].unreplicated;
  return count;
}

static bool plan(void) {
  uint32_t unreplicated = count_unreplicated();
  (void)planner_tidy(&planner);
  if (planner.replicas > 1 && count_active() > 1)
    assert_int_equal(count_unreplicated(), unreplicated);
  bool is_busy = planner_advance(&planner);
  planner.plan->version++;
  for (uint32_t shard = 0; shard < planner.map->shard_count; shard++) {
    const struct follower *entries = planner.plan->followers[shard];
    assert_true(entries[0].server == NO_SERVER || entries[0].server != entries[1].server);
    for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
      assert_int_not_equal(entries[i].server, planner.map->servers[shard]);
      bool is_copied = entries[i].server != NO_SERVER && !entries[i].is_complete;
      copied += is_copied && entries[i].since == planner.plan->version;
      is_busy |= is_copied;
    }
    is_busy |= planner.targets[shard] != NO_SERVER;
  }
  return is_busy;
}

static void carry_out(void) {
  for (uint32_t rank = 0; rank < planner.map->server_count; rank++)
    if (planner.servers[rank].is_copying)
      assert_true(planner_set_copied(&planner, rank, planner.plan->version));
  for (uint32_t shard = 0; shard < planner.map->shard_count; shard++)
    moved += planner.targets[shard] != NO_SERVER;
  planner_hand_over(&planner, planner.map->epoch + 1);
}

static void settle(void) {
  for (int step = 0; plan(); step++) {
    assert_in_range(step, 0, MOST_STEPS);
    carry_out();
  }
}

static bool has_other_host(uint32_t owner) {
  for (uint32_t rank = 0; rank < planner.map->server_count; rank++)
    if (planner.servers[rank].use == USE_ACTIVE &&
        planner.servers[rank].host != planner.servers[owner].host)
      return true;
  return false;
}

static void expect_aims_reached(void) {
  uint32_t active = count_active(), share = planner.map->shard_count / active;
  uint32_t *replicas = calloc(planner.map->server_count, sizeof *replicas); /* rank + 1 */
  for (uint32_t rank = 0; rank < planner.map->server_count; rank++) {
    if (planner.servers[rank].use == USE_ACTIVE)
      assert_in_range(planner.map->ranks[rank].shard_count, share, share + 1);
    else
      assert_int_equal(planner.map->ranks[rank].shard_count + planner.servers[rank].followed, 0);
  }
  for (uint32_t shard = 0; shard < planner.map->shard_count; shard++) {
    const struct follower *entries = planner.plan->followers[shard];
    assert_int_equal(entries[0].is_complete + entries[1].is_complete,
                     planner.replicas > 1 && active > 1);
    uint32_t owner = planner.map->servers[shard], follower = entries[entries[1].is_complete].server;
    if (follower == NO_SERVER)
      continue;
    assert_true(!replicas[owner] || replicas[owner] == follower + 1);
    assert_true(replicas[owner] || !has_other_host(owner) ||
                planner.servers[follower].host != planner.servers[owner].host);
    replicas[owner] = follower + 1;
  }
  free(replicas);
}

static int clean_up(void **state) {
  (void)state;
  planner_free(&planner);
  planner = (struct planner){0};
  return 0;
}

static void a_job_that_does_not_change_needs_no_step(void **state) {
  (void)state;
  start(6, 2, 2);
  assert_false(plan());
  expect_aims_reached();
  for (uint32_t rank = 0; rank < 6; rank++)
    assert_int_equal(planner.servers[rank].followed, SHARDS_PER_SERVER);
}

static void a_join_and_a_drain_move_as_few_shards_as_possible(void **state) {
  (void)state;
  start(4, 1, 1);
  add_server(9);
  settle();
  assert_int_equal(moved, 4 * SHARDS_PER_SERVER / 5);
  moved = 0;
  uint32_t owned = planner.map->ranks[1].shard_count;
  planner.servers[1].use = USE_DRAINING;
  settle();
  assert_int_equal(moved, owned);
  assert_int_equal(planner.map->ranks[1].oldest_epoch, 2);
  assert_int_equal(planner.map->ranks[4].oldest_epoch, 0);
  expect_aims_reached();
}

static void a_shard_moves_to_its_replica_without_a_copy(void **state) {
  (void)state;
  start(2, 2, 1);
  planner.servers[0].use = USE_DRAINING;
  settle();
  assert_int_equal(copied, 0);
  expect_aims_reached();
}

static void missing_replicas_come_before_equal_shares(void **state) {
  (void)state;
  start(4, 2, 1);
  assert_true(planner_remove_server(&planner, 1, 1));
  assert_int_equal(planner.map->ranks[2].shard_count, 2 * SHARDS_PER_SERVER);
  assert_true(plan());
  carry_out();
  assert_int_equal(moved, 0);
  assert_int_equal(copied, 2 * SHARDS_PER_SERVER);
  assert_int_equal(count_unreplicated(), 0);
}

static void an_incomplete_follower_inherits_nothing(void **state) {
  (void)state;
  start(1, 1, 1);
  add_server(1);
  assert_true(plan());
  assert_true(planner_remove_server(&planner, 0, 1));
  assert_int_equal(planner.map->epoch, 0);
  assert_int_equal(planner.map->ranks[0].shard_count, SHARDS_PER_SERVER);
  assert_int_equal(planner.servers[1].followed, 0);
  assert_false(plan());
}

static void a_joiner_among_256_servers_becomes_part_of_the_ring(void **state) {
  (void)state;
  start(256, 2, 8);
  add_server(999);
  settle();
  expect_aims_reached();
  assert_int_equal(moved, 63);
  assert_in_range(copied, 63, 4 * SHARDS_PER_SERVER);
  for (uint32_t rank = 0; rank <= 256; rank++)
    assert_in_range(planner.servers[rank].followed, 63, 64);
}

static void change_something(void) {
  uint32_t rank = random_below(planner.map->server_count), choice = random_below(4);
  struct planner_server *server = &planner.servers[rank];
  bool has_other = count_active() > (server->use == USE_ACTIVE);
  if (server->use == USE_NONE)
    server->use = USE_ACTIVE;
  else if (choice == 0 && planner.map->server_count < MOST_SERVERS)
    add_server(random_below(4));
  else if (choice == 1 && has_other)
    server->use = USE_DRAINING;
  else if (choice == 2 && has_other && !server->unreplicated)
    (void)planner_remove_server(&planner, rank, planner.map->epoch + 1);
  else if (planner_drop(&planner, rank, ANY_SERVER, planner.plan->version))
    (void)planner_withdraw(&planner, rank);
}

static void any_changes_end_with_every_aim_reached(void **state) {
  for (unsigned run = 0; run < RUNS; run++) {
    random_state = run;
    start(1 + random_below(4), 1 + (int)(run % 2), 1 + random_below(3));
    for (int event = 0; event < EVENTS; event++) {
      change_something();
      for (unsigned steps = random_below(3); plan() && steps; steps--)
        carry_out();
    }
    settle();
    expect_aims_reached();
    clean_up(state);
  }
}

#define TEST(name) cmocka_unit_test_teardown(name, clean_up)

int main(void) {
  const struct CMUnitTest tests[] = {TEST(a_job_that_does_not_change_needs_no_step),
                                     TEST(a_join_and_a_drain_move_as_few_shards_as_possible),
                                     TEST(a_shard_moves_to_its_replica_without_a_copy),
                                     TEST(missing_replicas_come_before_equal_shares),
                                     TEST(an_incomplete_follower_inherits_nothing),
                                     TEST(a_joiner_among_256_servers_becomes_part_of_the_ring),
                                     TEST(any_changes_end_with_every_aim_reached)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
