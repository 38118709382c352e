/* What the shm van promises beyond van.h: its costs, its mappings, and its conduct at limits. */
#include "van/shm/events.h"
#include "van/suite/harness.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct shape small = {64, 0};
static const struct shape page = {64, 4 * KIB};

/* The link's socket calls go through here, to be counted or refused. */
static unsigned packets_sent;
static unsigned packets_to_refuse;
static int refusal;

ssize_t __real_sendmsg(int socket, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int socket, const struct msghdr *message, int flags);
ssize_t __wrap_sendmsg(int socket, const struct msghdr *message, int flags) {
  if (packets_to_refuse) {
    packets_to_refuse--;
    errno = refusal;
    return -1;
  }
  packets_sent++;
  return __real_sendmsg(socket, message, flags);
}

static void refuse_packets(unsigned count, int number) {
  packets_to_refuse = count;
  refusal = number;
}

static void send_and_await(struct pair pair, const struct shape *shape) {
  end_send(pair.near, shape, 1, 1);
  AWAIT(pair.far->received == pair.near->wanted);
}

/* The read-only mappings of memfds, which only receivers have. */
static size_t count_views(void) {
  FILE *maps = fopen("/proc/self/maps", "re");
  size_t count = 0;
  for (char line[512]; maps && fgets(line, sizeof line, maps);)
    count += strstr(line, " r--s ") && strstr(line, "/memfd:");
  if (maps)
    fclose(maps);
  return count;
}

/* ---- The rings ---- */

TEST(a_polling_peer_costs_no_packets_and_a_sleeping_one_a_single_doorbell) {
  struct pair pair = harness_link();
  send_and_await(pair, &page);
  harness_settle();
  packets_sent = 0;
  for (int i = 0; i < 10; i++)
    end_send(pair.near, &small, 1, 1);
  assert_int_equal(packets_sent, 1);
  side_poll(harness.client, true);
  side_poll(harness.server, true);
  end_send(pair.near, &page, 1, 5000);
  for (int i = 0; i < 5000; i++) {
    side_poll(harness.server, false);
    side_poll(harness.client, false);
  }
  assert_true(pair.near->refusals > 0);
  assert_int_equal(pair.far->received, pair.near->wanted);
  assert_int_equal(packets_sent, 1);
}

TEST(a_burst_is_published_by_its_flush) {
  struct pair pair = harness_link();
  for (unsigned i = 1; i <= 5; i++) {
    frame_fill_head(shm_van.reserve(pair.near->link, small.head_size), i, small);
    shm_van.send(pair.near->link, small.head_size, NULL);
  }
  side_poll(harness.server, true);
  assert_int_equal(pair.far->received, 1);
  shm_van.flush(pair.near->link);
  side_poll(harness.server, true);
  assert_int_equal(pair.far->received, 6);
}

TEST(bytes_of_a_head_never_pass_for_a_frame) {
  static const struct shape tiny = {8, 0};
  struct pair pair = harness_link();
  const struct shm_producer *out = &shm_link_of(pair.near->link)->out;
  char *head = shm_van.reserve(pair.near->link, SHM_MAX_HEAD);
  for (size_t offset = CACHE_LINE; offset < SHM_MAX_HEAD; offset += CACHE_LINE) {
    uint64_t forged = shm_header(out->written + offset, SHM_FRAME_PLAIN, 8);
    memcpy(head + offset - SHM_HEADER_SIZE, &forged, sizeof forged);
  }
  for (int i = 0; i < 100; i++) {
    send_and_await(pair, &tiny);
    assert_false(side_poll(harness.server, false));
  }
}

TEST(stamps_may_wrap_round) {
  struct pair pair = harness_link();
  struct shm_link *sender = shm_link_of(pair.near->link);
  struct shm_link *receiver = shm_link_of(pair.far->link);
  uint64_t leap = ((uint64_t)CACHE_LINE << 32) - SHM_RING_SIZE;
  sender->out.published = sender->out.written += leap;
  sender->out.limit += leap;
  receiver->in.position += leap;
  receiver->ours->read = receiver->in.announced += leap;
  static const struct shape tiny = {8, 0};
  for (int i = 0; i < 1200; i++)
    send_and_await(pair, &tiny);
  assert_string_equal(pair.far->reason, "");
}

TEST(quiet_links_are_polled_in_turn) {
  struct pair pairs[40];
  for (size_t i = 0; i < COUNT_OF(pairs); i++)
    pairs[i] = harness_link();
  for (size_t i = 0; i < COUNT_OF(pairs); i++) {
    for (int polls = 0; polls < 1000; polls++)
      side_poll(harness.server, false);
    assert_true(list_empty(&shm_endpoint_of(harness.server->endpoint)->busy));
    end_send(pairs[i].near, &small, 1, 1);
    for (int polls = 0; polls < 6; polls++)
      side_poll(harness.server, false);
    assert_int_equal(pairs[i].far->received, 2);
  }
}

TEST(frames_flushed_before_a_stop_arrive_but_are_not_intact) {
  struct pair pair = harness_link();
  end_send(pair.near, &page, 1, 200);
  end_close(pair.near);
  AWAIT(pair.far->failed);
  assert_int_equal(pair.far->received, 201);
  assert_int_equal(pair.far->torn, 200);
}

/* ---- Regions ---- */

static struct region *make_region(void) {
  struct region *region;
  assert_int_equal(
      memory_make_slab(harness.client->memory, MIB, REGION_SHARED, &region, &harness.error),
      PSLITE_OK);
  return region;
}

static struct region *lend_new_region(struct pair pair) {
  pair.near->source = make_region();
  send_and_await(pair, &page);
  return pair.near->source;
}

TEST(a_body_is_read_in_place_through_a_read_only_mapping) {
  struct pair pair = harness_link();
  assert_int_equal(count_views(), 0);
  struct region *region = lend_new_region(pair);
  assert_int_equal(count_views(), 1);
  memcpy(region->address, "changed", 8);
  assert_string_equal(pair.far->lent, "changed");
  region_drop(region);
}

TEST(a_steady_state_takes_no_page_faults) {
  static const struct shape large = {64, VAN_MAX_BODY};
  struct pair pair = harness_link();
  pair.near->source = harness.client->endpoint->transit;
  send_and_await(pair, &large);
  struct rusage before;
  struct rusage after;
  getrusage(RUSAGE_THREAD, &before);
  for (int i = 0; i < 50; i++)
    send_and_await(pair, &large);
  getrusage(RUSAGE_THREAD, &after);
  /* Mapping each body anew would take 800 even with fault-around; sanitizers take a few. */
  assert_in_range(after.ru_minflt - before.ru_minflt, 0, 400);
}

TEST(a_freed_region_is_unmapped_while_both_ends_sleep) {
  struct pair pair = harness_link();
  struct region *kept = lend_new_region(pair);
  const char *lent = pair.far->lent;
  region_drop(lend_new_region(pair));
  AWAIT(count_views() == 1);
  assert_memory_equal(lent, frame_body(1), page.body_size);
  region_drop(kept);
  AWAIT(count_views() == 0);
}

TEST(slots_are_bounded_and_only_those_of_freed_regions_are_replaced) {
  shm_endpoint_of(harness.server->endpoint)->view_count = 3;
  struct pair pair = harness_link();
  struct region *first = lend_new_region(pair);
  const char *lent = pair.far->lent;
  struct region *second = lend_new_region(pair);
  for (int round = 0; round < 5; round++) {
    struct region *third = make_region();
    for (int i = 0; i < 4; i++)
      assert_false(shm_van.can_send_from(pair.near->link, third));
    region_drop(second);
    assert_true(shm_van.can_send_from(pair.near->link, third) ||
                shm_van.can_send_from(pair.near->link, third));
    pair.near->source = third;
    send_and_await(pair, &page);
    assert_int_equal(count_views(), 2);
    second = third;
  }
  assert_memory_equal(lent, frame_body(1), page.body_size);
  region_drop(first);
  region_drop(second);
}

/* ---- When the kernel says no ---- */

TEST(a_hello_that_cannot_go_now_goes_later) {
  refuse_packets(3, ETOOMANYREFS);
  harness_link();
  assert_int_equal(packets_to_refuse, 0);
}

TEST(frames_wait_for_a_transit_slab_that_cannot_be_passed_now) {
  struct pair pair = harness_link();
  harness_settle();
  pair.near->source = harness.client->endpoint->transit;
  refuse_packets(3, ETOOMANYREFS);
  send_and_await(pair, &page);
}

TEST(a_region_that_cannot_be_passed_now_is_declined) {
  struct pair pair = harness_link();
  struct region *region = make_region();
  refuse_packets(1, EAGAIN);
  assert_false(shm_van.can_send_from(pair.near->link, region));
  pair.near->source = region;
  send_and_await(pair, &page);
  region_drop(region);
}

TEST(a_doorbell_that_was_refused_is_rung_again) {
  struct pair pair = harness_link();
  harness_settle();
  refuse_packets(2, ENOBUFS);
  send_and_await(pair, &small);
}

/* Leaves no descriptor free, and returns the limit to restore. */
static struct rlimit exhaust_descriptors(void) {
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  int lowest = dup(STDERR_FILENO);
  close(lowest);
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)lowest, limit.rlim_max}), 0);
  return limit;
}

TEST(a_listener_out_of_descriptors_says_so_once_and_does_not_spin) {
  harness_link(); /* so that a sanitizer has done its own first-time work */
  struct end *end = side_connect(harness.client, harness.server->endpoint->address);
  struct rlimit limit = exhaust_descriptors();
  int64_t start = clock_now();
  for (int i = 0; i < 5; i++) {
    side_poll(harness.server, true);
    shm_van.arm(harness.server->endpoint);
    poll(&(struct pollfd){harness.server->endpoint->fd, POLLIN, 0}, 1, 10000);
  }
  int64_t elapsed = clock_now() - start;
  setrlimit(RLIMIT_NOFILE, &limit);
  assert_true(elapsed >= 5 * SHM_RETRY_INTERVAL);
  assert_int_equal(harness.server->warnings, 1);
  assert_non_null(strstr(harness.server->warning, "RLIMIT_NOFILE"));
  AWAIT(end->connected);
}

TEST(a_descriptor_that_is_dropped_on_its_way_fails_the_link_with_the_cause) {
  struct pair pair = harness_link();
  end_send(pair.near, &page, 1, 1);
  struct rlimit limit = exhaust_descriptors();
  side_poll(harness.server, true);
  setrlimit(RLIMIT_NOFILE, &limit);
  AWAIT(pair.far->failed);
  assert_non_null(strstr(pair.far->reason, "RLIMIT_NOFILE"));
}

/* ---- Forks ---- */

TEST(a_forked_child_keeps_neither_a_link_nor_a_listener_open) {
  struct pair pair = harness_link();
  send_and_await(pair, &page);
  char address[VAN_ADDRESS_CAPACITY];
  memcpy(address, harness.server->endpoint->address, sizeof address);
  pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pause();
    _exit(0);
  }
  assert_true(child > 0);
  assert_false(end_close(pair.near));
  AWAIT(pair.far->failed);
  end_close(pair.far);
  AWAIT(pair.near->closed);
  harness_settle();
  struct end *unaccepted = side_connect(harness.client, address);
  side_close(&harness.server);
  struct end *late = side_connect(harness.client, address);
  AWAIT(unaccepted->failed && late->failed);
  assert_true(late->absent);
  kill(child, SIGKILL);
  waitpid(child, NULL, 0);
}

int main(void) {
  harness.ops = &shm_van;
  harness.host = "127.0.0.1";
  const struct CMUnitTest tests[] = {
      HARNESS_TEST(a_polling_peer_costs_no_packets_and_a_sleeping_one_a_single_doorbell),
      HARNESS_TEST(a_burst_is_published_by_its_flush),
      HARNESS_TEST(bytes_of_a_head_never_pass_for_a_frame),
      HARNESS_TEST(stamps_may_wrap_round),
      HARNESS_TEST(quiet_links_are_polled_in_turn),
      HARNESS_TEST(frames_flushed_before_a_stop_arrive_but_are_not_intact),
      HARNESS_TEST(a_body_is_read_in_place_through_a_read_only_mapping),
      HARNESS_TEST(a_steady_state_takes_no_page_faults),
      HARNESS_TEST(a_freed_region_is_unmapped_while_both_ends_sleep),
      HARNESS_TEST(slots_are_bounded_and_only_those_of_freed_regions_are_replaced),
      HARNESS_TEST(a_hello_that_cannot_go_now_goes_later),
      HARNESS_TEST(frames_wait_for_a_transit_slab_that_cannot_be_passed_now),
      HARNESS_TEST(a_region_that_cannot_be_passed_now_is_declined),
      HARNESS_TEST(a_doorbell_that_was_refused_is_rung_again),
      HARNESS_TEST(a_listener_out_of_descriptors_says_so_once_and_does_not_spin),
      HARNESS_TEST(a_descriptor_that_is_dropped_on_its_way_fails_the_link_with_the_cause),
      HARNESS_TEST(a_forked_child_keeps_neither_a_link_nor_a_listener_open),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
