/* The contract of van.h, checked on one van: test_van VAN [HOST [TEST_PATTERN]].
 * HOST is the numeric address that both sides use, by default 127.0.0.1. */
#include "van/suite/harness.h"
#include "van/suite/joined_van.h"
#include "van/suite/mock_van.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define ECHO_FLAG "--echo"
#define MANY_LINKS 48

static const struct shape small[] = {{64, 0}};
static const struct shape large[] = {{64, VAN_MAX_BODY}};
static const struct shape mixed[] = {{8, 0},       {64, 0},  {VAN_MAX_HEAD, 0}, {16, 1},
                                     {120, 70001}, {256, 0}, {VAN_MAX_HEAD, 9}, {56, 0},
                                     {48, 4096},   {40, 0},  {1000, 0}};

#define SEND(end, shapes, count) end_send((end), (shapes), COUNT_OF(shapes), (count))

static void await_all(struct pair pair) {
  AWAIT(pair.near->failed || pair.far->failed ||
        (pair.far->received == pair.near->wanted && pair.near->received == pair.far->wanted));
  assert_string_equal(pair.near->reason, "");
  assert_string_equal(pair.far->reason, "");
}

static void exchange(struct pair pair, const struct shape *shapes, size_t shape_count,
                     unsigned count) {
  end_send(pair.near, shapes, shape_count, count);
  end_send(pair.far, shapes, shape_count, count);
  await_all(pair);
}

/* ---- Frames ---- */

TEST(an_endpoint_describes_itself) {
  struct van_endpoint *endpoint = harness.server->endpoint;
  assert_ptr_equal(harness.server->van->ops, endpoint->ops);
  assert_true(endpoint->ops->poll == harness.ops->poll);
  assert_in_range(strnlen(endpoint->address, VAN_ADDRESS_CAPACITY), 1, VAN_ADDRESS_CAPACITY - 1);
  for (const char *letter = endpoint->address; *letter; letter++)
    assert_in_range(*letter, ' ', '~');
  if (harness.ops->reach) {
    assert_true(endpoint->transit->size >= 8 * KIB);
    assert_int_equal(endpoint->transit->traits & harness.ops->reach, harness.ops->reach);
  }
}

TEST(heads_of_every_size_arrive_in_order) {
  static struct shape shapes[VAN_MAX_HEAD / 8];
  struct pair pair = harness_link();
  size_t count = min_size(pair.near->link->max_head, pair.far->link->max_head) / 8;
  for (size_t i = 0; i < count; i++)
    shapes[i] = (struct shape){8 * (i + 1), 0};
  exchange(pair, shapes, count, (unsigned)count);
}

TEST(bodies_round_every_power_of_two_arrive_whole) {
  static struct shape shapes[64];
  size_t count = 0;
  for (size_t size = 2; size <= VAN_MAX_BODY; size *= 2)
    for (size_t near = size - 1; near <= min_size(size + 1, VAN_MAX_BODY); near++, count++)
      shapes[count] = (struct shape){count % 2 ? 8 : VAN_MAX_HEAD, near};
  exchange(harness_link(), shapes, count, (unsigned)count);
}

TEST(frames_with_and_without_bodies_keep_their_order) {
  exchange(harness_link(), mixed, COUNT_OF(mixed), 600);
}

TEST(a_body_lands_in_parts) {
  static const struct shape shapes[] = {{64, 300}, {8, 0}, {64, 20000}};
  struct pair pair = harness_link();
  const size_t part_sizes[] = {1, 299, 4096, 19999};
  for (size_t i = 0; i < COUNT_OF(part_sizes); i++) {
    pair.far->part_size = part_sizes[i];
    end_send(pair.near, shapes, part_sizes[i] == 1 ? 2 : 3, 6);
    await_all(pair);
  }
}

TEST(a_body_that_cannot_be_placed_now_is_asked_for_again) {
  struct pair pairs[] = {harness_link(), harness_link(), harness_link()};
  harness.server->landing_limit = 1;
  pairs[0].far->refuses_ahead = true;
  pairs[1].far->part_size = 30000;
  for (size_t i = 0; i < COUNT_OF(pairs); i++)
    SEND(pairs[i].near, mixed, 100);
  for (size_t i = 0; i < COUNT_OF(pairs); i++)
    await_all(pairs[i]);
}

TEST(bodies_go_from_the_transit_slab_of_a_small_pool) {
  static const struct shape shapes[] = {{64, 8 * KIB}, {8, 1}};
  if (!harness.ops->reach)
    skip();
  side_close(&harness.client);
  harness.setting = "PSLITE_POOL_SIZE=64K";
  harness.client = side_open(harness.server->endpoint->address);
  struct pair pair = harness_link();
  pair.near->source = harness.client->endpoint->transit;
  assert_in_range(pair.near->source->size, 8 * KIB, 64 * KIB);
  for (int i = 0; i < 20; i++) {
    SEND(pair.near, shapes, 1);
    await_all(pair);
  }
}

TEST(a_reservation_that_is_not_sent_is_forgotten) {
  struct pair pair = harness_link();
  size_t size = round_down(pair.near->link->max_head, 8);
  for (int i = 0; i < 100; i++) {
    void *head;
    AWAIT((head = harness.ops->reserve(pair.near->link, size)));
    memset(head, 0xff, size);
    harness.ops->flush(pair.near->link);
    SEND(pair.near, mixed, 1);
    await_all(pair);
  }
}

TEST(callbacks_may_send_on_their_own_link_and_on_others) {
  struct pair first = harness_link();
  struct pair second = harness_link();
  SEND(first.far, mixed, 0);
  SEND(second.near, mixed, 0);
  first.far->answer_on = first.far;
  first.near->answer_on = second.near;
  SEND(first.near, mixed, 300);
  AWAIT(second.far->received == 301);
  assert_int_equal(first.near->received, 300);
}

/* ---- Waiting ---- */

TEST(a_full_link_takes_frames_again_once_the_peer_reads) {
  static const struct shape shapes[] = {{4 * KIB, 0}};
  struct pair pair = harness_link();
  harness_settle();
  SEND(pair.near, shapes, VAN_MAX_UNREAD / 2);
  for (int i = 0; i < 100; i++)
    side_poll(harness.client, true);
  assert_int_equal(pair.far->received, 1);
  await_all(pair);
}

TEST(a_send_during_the_sleep_is_carried_through) {
  struct pair pair = harness_link();
  harness_settle();
  SEND(pair.near, large, 24);
  await_all(pair);
  harness_settle();
  SEND(pair.far, small, VAN_MAX_UNREAD / 2);
  await_all(pair);
}

TEST(every_frame_wakes_a_sleeping_peer) {
  struct pair pair = harness_link();
  for (int i = 0; i < 100; i++) {
    AWAIT(harness.server->asleep && harness.client->asleep);
    SEND(i % 2 ? pair.near : pair.far, mixed, 1);
    await_all(pair);
  }
}

TEST(a_frame_that_came_before_arm_is_not_slept_through) {
  struct pair pair = harness_link();
  for (int i = 0; i < 50; i++) {
    /* A van may treat a link that has long been idle differently. */
    for (int polls = 0; polls < (i % 10 ? 1 : 1000); polls++)
      side_poll(harness.server, polls == 0);
    SEND(pair.near, small, 1);
    harness.server->asleep = side_arm(harness.server);
    await_all(pair);
  }
}

TEST(frames_need_neither_arm_nor_thorough_polls) {
  struct pair pair = harness_link();
  harness_settle();
  for (int i = 0; i < 2000; i++) {
    side_poll(harness.server, i == 0);
    side_poll(harness.client, i == 0);
  }
  SEND(pair.near, mixed, 100);
  for (int64_t deadline = clock_now() + TEST_PATIENCE; pair.far->received < 101; sched_yield()) {
    assert_true(clock_now() < deadline);
    side_poll(harness.server, false);
    side_poll(harness.client, false);
  }
}

TEST(many_links_are_all_served) {
  struct pair pairs[MANY_LINKS];
  for (size_t i = 0; i < MANY_LINKS; i++)
    pairs[i] = harness_link();
  for (size_t i = 0; i < MANY_LINKS; i++) {
    SEND(pairs[i].near, mixed, 22);
    SEND(pairs[i].far, small, 50);
  }
  for (size_t i = 0; i < MANY_LINKS; i++)
    await_all(pairs[i]);
  harness_settle();
}

TEST(a_link_that_never_rests_does_not_starve_another) {
  struct pair busy = harness_link();
  struct pair other = harness_link();
  busy.near->answer_on = busy.near;
  busy.far->answer_on = busy.far;
  SEND(busy.near, small, 500);
  AWAIT(busy.far->received > 1000);
  exchange(other, mixed, COUNT_OF(mixed), 11);
}

/* ---- Beginnings and ends ---- */

TEST(connections_made_at_once_all_succeed) {
  struct end *ends[MANY_LINKS];
  for (size_t i = 0; i < MANY_LINKS; i++) {
    ends[i] = side_connect(harness.client, harness.server->endpoint->address);
    ends[i]->wanted = 1;
  }
  AWAIT(harness.server->accepted == MANY_LINKS);
  for (size_t i = 0; i < MANY_LINKS; i++)
    AWAIT(ends[i]->connected);
}

TEST(a_listener_that_has_gone_is_absent) {
  char address[VAN_ADDRESS_CAPACITY];
  memcpy(address, harness.server->endpoint->address, sizeof address);
  side_close(&harness.server);
  struct end *end = side_connect(harness.client, address);
  AWAIT(end->failed);
  assert_true(end->absent);
  harness_settle();
  end_close(end);
  AWAIT(end->closed);
}

TEST(a_malformed_address_is_an_error) {
  const char *addresses[] = {"", "no such\naddress"};
  for (size_t i = 0; i < COUNT_OF(addresses); i++) {
    struct van_address address;
    assert_false(van_address_parse(harness.ops, addresses[i], NULL, &address));
  }
}

TEST(a_link_that_the_sink_refuses_fails) {
  harness.server->refuses_links = true;
  struct end *end = side_connect(harness.client, harness.server->endpoint->address);
  end->wanted = 1;
  AWAIT(end->failed);
  assert_false(end->absent);
  harness_settle();
  harness.server->refuses_links = false;
  exchange(harness_link(), mixed, COUNT_OF(mixed), 11);
}

TEST(an_attempt_can_be_given_up_at_any_point) {
  for (int polls = 0; polls < 8; polls++) {
    struct end *end = side_connect(harness.client, harness.server->endpoint->address);
    for (int i = 0; i < polls; i++)
      side_poll(i % 2 ? harness.client : harness.server, true);
    end_close(end);
    harness_settle();
  }
  LIST_EACH (entry, &harness.server->ends) {
    AWAIT(CONTAINER_OF(entry, struct end, entry)->failed);
  }
  exchange(harness_link(), mixed, COUNT_OF(mixed), 11);
}

static void stop_and_close(struct end *first, struct end *second) {
  end_stop(first);
  AWAIT(second->failed);
  harness_settle();
  end_close(first);
  end_close(second);
  AWAIT(first->closed && second->closed);
}

TEST(a_stop_fails_the_peer_and_spares_other_links) {
  struct pair pairs[] = {harness_link(), harness_link(), harness_link()};
  for (size_t i = 0; i < COUNT_OF(pairs); i++)
    exchange(pairs[i], mixed, COUNT_OF(mixed), 11);
  stop_and_close(pairs[0].near, pairs[0].far);
  stop_and_close(pairs[1].far, pairs[1].near);
  exchange(pairs[2], mixed, COUNT_OF(mixed), 11);
}

/* Stopping frees the open landings, so a late write is an error under AddressSanitizer. */
TEST(a_link_can_be_stopped_in_mid_transfer) {
  for (unsigned round = 0; round < 4; round++) {
    struct pair pair = harness_link();
    pair.far->part_size = 100000;
    SEND(pair.near, large, 12);
    SEND(pair.far, large, 12);
    AWAIT(pair.far->received > 1 || pair.far->landing_count);
    stop_and_close(round % 2 ? pair.near : pair.far, round % 2 ? pair.far : pair.near);
  }
}

TEST(a_body_changed_after_a_stop_is_not_taken_for_intact) {
  struct pair pair = harness_link();
  exchange(pair, large, 1, 1);
  assert_int_equal(pair.far->torn, 0);
  SEND(pair.near, large, 4);
  end_stop(pair.near);
  memset(harness.client->pattern.address, 0, PATTERN_SIZE);
  AWAIT(pair.far->failed);
}

TEST(a_lender_lingers_until_the_reader_has_closed) {
  struct pair pair = harness_link();
  SEND(pair.near, large, 1);
  await_all(pair);
  if (!pair.far->lent)
    skip();
  assert_false(end_close(pair.near));
  AWAIT(pair.far->failed);
  end_stop(pair.far);
  harness_settle();
  assert_false(pair.near->closed);
  assert_memory_equal(pair.far->lent, frame_body(1), VAN_MAX_BODY);
  end_close(pair.far);
  AWAIT(pair.near->closed && pair.far->closed);
}

TEST(closing_an_endpoint_fails_its_peers) {
  struct pair pair = harness_link();
  exchange(pair, mixed, COUNT_OF(mixed), 11);
  side_close(&harness.server);
  AWAIT(pair.near->failed);
  end_close(pair.near);
  AWAIT(pair.near->closed);
}

TEST(closed_links_leave_no_descriptors) {
  size_t descriptors = 0;
  for (int round = 0; round < 10; round++) {
    struct pair pair = harness_link();
    exchange(pair, mixed, COUNT_OF(mixed), 11);
    stop_and_close(pair.near, pair.far);
    harness_settle();
    if (round == 0)
      descriptors = count_descriptors();
  }
  /* A van's own thread may close them, and that wakes nobody. */
  int64_t deadline = clock_now() + TEST_PATIENCE;
  while (count_descriptors() > descriptors && clock_now() < deadline)
    harness_settle();
  assert_in_range(count_descriptors(), 0, descriptors);
}

/* ---- Other processes ---- */

static size_t count_inheritable(void) {
  size_t count = 0;
  for (int fd = 0; fd < 1024; fd++)
    count += fcntl(fd, F_GETFD) == 0;
  return count;
}

TEST(every_descriptor_closes_on_exec) {
  /* libfabric's own providers open descriptors without that flag. Its mock, as "efa", does not. */
  const char *provider = getenv("FI_PROVIDER");
  if (harness.ops == van_named("fabric") && (!provider || strcmp(provider, "efa") != 0))
    skip();
  exchange(harness_link(), mixed, COUNT_OF(mixed), 11);
  size_t inheritable = count_inheritable();
  side_close(&harness.client);
  side_close(&harness.server);
  assert_int_equal(count_inheritable(), inheritable);
}

/* The other process: connects, and answers every frame until the link fails. */
static int run_echo(const char *address) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  harness.client = side_open(address);
  struct end *end = side_connect(harness.client, address);
  end->answer_on = end;
  SEND(end, mixed, 1);
  AWAIT(end->failed);
  side_close(&harness.client);
  return 0;
}

static struct end *start_echo(pid_t *child) {
  const char *arguments[] = {
      "test_van", harness.ops->name, harness.host, ECHO_FLAG, harness.server->endpoint->address,
      NULL};
  assert_int_equal(
      posix_spawn(child, "/proc/self/exe", NULL, NULL, (char *const *)arguments, environ), 0);
  AWAIT(harness.server->newest && harness.server->newest->received);
  return harness.server->newest;
}

TEST(another_process_echoes_single_frames_and_streams) {
  pid_t child;
  struct end *end = start_echo(&child);
  for (unsigned round = 0; round < 300; round++) {
    SEND(end, mixed, round % 100 ? 1 : 500);
    AWAIT(end->received == end->wanted + 1);
  }
  end_close(end);
  AWAIT(end->closed);
  side_close(&harness.server);
  int status;
  assert_int_equal(waitpid(child, &status, 0), child);
  assert_int_equal(status, 0);
}

TEST(a_killed_peer_fails_its_link) {
  pid_t child;
  struct end *end = start_echo(&child);
  end->answer_on = end;
  SEND(end, mixed, 50);
  AWAIT(end->received > 200);
  kill(child, SIGKILL);
  assert_int_equal(waitpid(child, NULL, 0), child);
  AWAIT(end->failed);
  end_close(end);
  AWAIT(end->closed);
  exchange(harness_link(), mixed, COUNT_OF(mixed), 11);
}

/* ---- The program ---- */

/* A library may keep descriptors from its first use on; those are not the van's leaks. */
static int load_libraries(void **state) {
  harness_setup(state);
  side_close(&harness.client);
  side_close(&harness.server);
  return 0;
}

static const struct van_ops *find_van(const char *name) {
  if (strcmp(name, "mock") == 0)
    return mock_van();
  return van_named(name) ? van_named(name) : joined_van(name);
}

int main(int count, char **arguments) {
  if (count > 1)
    harness.ops = find_van(arguments[1]);
  harness.host = count > 2 ? arguments[2] : "127.0.0.1";
  if (!harness.ops) {
    fprintf(stderr, "usage: test_van VAN [HOST [TEST_PATTERN]]\n");
    return 2;
  }
  /* A van may open only where it is named. */
  setenv("PSLITE_VAN", harness.ops->name, 1);
  if (count > 4 && strcmp(arguments[3], ECHO_FLAG) == 0)
    return run_echo(arguments[4]);
  if (count > 3)
    cmocka_set_test_filter(arguments[3]);
  const struct CMUnitTest tests[] = {
      HARNESS_TEST(an_endpoint_describes_itself),
      HARNESS_TEST(heads_of_every_size_arrive_in_order),
      HARNESS_TEST(bodies_round_every_power_of_two_arrive_whole),
      HARNESS_TEST(frames_with_and_without_bodies_keep_their_order),
      HARNESS_TEST(a_body_lands_in_parts),
      HARNESS_TEST(a_body_that_cannot_be_placed_now_is_asked_for_again),
      HARNESS_TEST(bodies_go_from_the_transit_slab_of_a_small_pool),
      HARNESS_TEST(a_reservation_that_is_not_sent_is_forgotten),
      HARNESS_TEST(callbacks_may_send_on_their_own_link_and_on_others),
      HARNESS_TEST(a_full_link_takes_frames_again_once_the_peer_reads),
      HARNESS_TEST(a_send_during_the_sleep_is_carried_through),
      HARNESS_TEST(every_frame_wakes_a_sleeping_peer),
      HARNESS_TEST(a_frame_that_came_before_arm_is_not_slept_through),
      HARNESS_TEST(frames_need_neither_arm_nor_thorough_polls),
      HARNESS_TEST(many_links_are_all_served),
      HARNESS_TEST(a_link_that_never_rests_does_not_starve_another),
      HARNESS_TEST(connections_made_at_once_all_succeed),
      HARNESS_TEST(a_listener_that_has_gone_is_absent),
      HARNESS_TEST(a_malformed_address_is_an_error),
      HARNESS_TEST(a_link_that_the_sink_refuses_fails),
      HARNESS_TEST(an_attempt_can_be_given_up_at_any_point),
      HARNESS_TEST(a_stop_fails_the_peer_and_spares_other_links),
      HARNESS_TEST(a_link_can_be_stopped_in_mid_transfer),
      HARNESS_TEST(a_body_changed_after_a_stop_is_not_taken_for_intact),
      HARNESS_TEST(a_lender_lingers_until_the_reader_has_closed),
      HARNESS_TEST(closing_an_endpoint_fails_its_peers),
      HARNESS_TEST(closed_links_leave_no_descriptors),
      HARNESS_TEST(every_descriptor_closes_on_exec),
      HARNESS_TEST(another_process_echoes_single_frames_and_streams),
      HARNESS_TEST(a_killed_peer_fails_its_link),
  };
  return cmocka_run_group_tests_name(harness.ops->name, tests, load_libraries, NULL);
}
