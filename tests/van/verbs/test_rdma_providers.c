/* The RDMA van on devices that act as real providers do, and the proof of the job's secret. Needs a
 * device: test_rdma_providers [TEST_PATTERN]. */
#include "van/verbs/sides.h"

#include <stdlib.h>

static void open_as(const struct profile *profile) {
  mock_options.profile = profile;
  harness.setting = "PSLITE_RDMA_SRQ=1";
  open_sides();
}

static struct rdma_endpoint *server(void) {
  return rdma_endpoint_of(harness.server->endpoint);
}

static struct end *refused_connection(void) {
  struct end *end = side_connect(harness.client, harness.server->endpoint->address);
  AWAIT(end->failed || end->connected);
  assert_false(end->connected);
  return end;
}

/* ---- Each provider ---- */

static void carry_end_and_link_again(const struct profile *profile, bool shares_receives) {
  open_as(profile);
  assert_int_equal(server()->receive_queue != NULL, shares_receives);
  struct pair pair = harness_link();
  exchange(pair);
  end_close(pair.near);
  AWAIT(pair.far->failed);
  end_close(pair.far);
  harness_link();
  assert_int_equal(harness.server->warnings + harness.client->warnings, 0);
}

TEST(links_work_on_mlx5) {
  unsigned plain_pairs = mock_count(CALL_ibv_create_qp);
  carry_end_and_link_again(&mlx5_profile, true);
  assert_int_equal(mock_count(CALL_ibv_create_qp), plain_pairs);
}

TEST(links_work_on_mlx5_with_an_older_provider) {
  static struct profile older;
  older = mlx5_profile;
  older.takes_operations = older.has_ece = false;
  carry_end_and_link_again(&older, true);
  assert_int_equal(server()->van->budget.link_charge, 32 * KIB);
}

TEST(links_work_on_bnxt_re) {
  carry_end_and_link_again(&bnxt_re_profile, false);
}

TEST(a_recent_bnxt_re_is_never_asked_for_a_larger_completion_queue) {
  static struct profile recent;
  recent = bnxt_re_profile;
  recent.resizes_completions = recent.crashes_on_failed_resize = true;
  open_as(&recent);
  struct pair first = harness_link();
  fail_from_now(CALL_ibv_resize_cq);
  server()->promised_completions += (size_t)server()->completion_queue->cqe;
  assert_mentions(refused_connection()->reason, "too few for another link");
  exchange(first);
}

/* get_max_inline_data in providers/hns does that. */
TEST(a_provider_may_grant_less_inline_data_than_was_asked) {
  static const struct profile hns = {.name = "hns", .max_inline = 32, .cuts_inline = true};
  open_as(&hns);
  assert_int_equal(server()->van->device.max_inline, hns.max_inline);
  exchange(harness_link());
}

TEST(links_work_on_irdma) {
  carry_end_and_link_again(&irdma_profile, false);
}

TEST(links_work_on_iwarp) {
  carry_end_and_link_again(&iwarp_profile, false);
}

/* ---- A receive queue for each link ---- */

TEST(on_iwarp_a_sender_waits_for_a_peer_that_does_not_poll) {
  open_as(&iwarp_profile);
  struct pair pair = harness_link();
  struct side *busy = harness.server;
  harness.server = NULL;
  SEND(pair.near, wide, 100);
  harness_settle();
  harness.server = busy;
  AWAIT(pair.near->failed || pair.far->received == 101);
  assert_string_equal(pair.near->reason, "");
}

/* That is how keepalives are sent during a long callback. */
TEST(an_end_that_does_not_poll_still_gets_its_credits) {
  open_as(&irdma_profile);
  struct pair pair = harness_link();
  SEND(pair.far, small, 1);
  int64_t deadline = clock_now() + TEST_PATIENCE;
  while (pair.far->received < 80 && clock_now() < deadline) {
    SEND(pair.near, small, pair.near->sent == pair.near->wanted);
    side_poll(harness.server, true);
  }
  assert_true(pair.far->received >= 80);
  assert_int_equal(pair.near->received, 0);
  harness.client->asleep = false;
  AWAIT(pair.near->received == 1);
}

TEST(an_end_with_its_own_queue_links_to_one_that_shares) {
  harness.setting = "PSLITE_RDMA_SRQ=1";
  harness.server = side_open(NULL);
  harness.setting = "PSLITE_RDMA_SRQ=0";
  harness.client = side_open(harness.server->endpoint->address);
  assert_null(rdma_endpoint_of(harness.client->endpoint)->receive_queue);
  struct pair pair = harness_link();
  SEND(pair.near, wide, 60);
  SEND(pair.far, wide, 60);
  AWAIT(pair.far->received == 61 && pair.near->received == 60);
}

static uint64_t regions_of_server(void) {
  pslite_stats stats = {0};
  memory_get_stats(harness.server->memory, &stats);
  return stats.pinned_regions;
}

TEST(only_a_link_beyond_the_plan_takes_a_region) {
  open_as(&bnxt_re_profile);
  uint64_t regions = regions_of_server();
  harness_link();
  assert_int_equal(regions_of_server(), regions);
  server()->free_block_count = 0;
  struct pair beyond = harness_link();
  assert_int_equal(regions_of_server(), regions + 1);
  end_close(beyond.far);
  assert_int_equal(regions_of_server(), regions);
  exchange(harness_link());
}

TEST(a_refused_slot_ends_its_link_after_the_frames_that_had_arrived) {
  open_as(&bnxt_re_profile);
  struct pair other = harness_link();
  struct pair pair = harness_link();
  SEND(pair.near, wide, 4);
  for (const struct rdma_outbox *outbox = &rdma_link_of(pair.near->link)->outbox; outbox->sends;)
    side_poll(harness.client, true);
  mock_options.failing = CALL_ibv_post_recv;
  mock_options.occurrence = mock_count(CALL_ibv_post_recv) + 1;
  AWAIT(pair.far->failed);
  assert_mentions(pair.far->reason, "ibv_post_recv");
  assert_int_equal(pair.far->received, 5);
  exchange(other);
}

/* ---- Several rails ---- */

/* The vans are on one device here, which the kernel charges as it would two. */
TEST(two_vans_of_a_node_pin_no_more_than_its_pool_size_allows) {
  harness.setting = "PSLITE_POOL_SIZE=256K";
  harness.server = side_open(NULL);
  struct side *side = harness.server;
  struct van_config config = {.settings = &side->settings,
                              .hosts = &side->hosts,
                              .log = side->log,
                              .endpoint_count = 1,
                              .link_count = 1,
                              .rail = &server()->van->device.interfaces[0],
                              .rail_count = 2};
  assert_int_equal(memory_create(&side->settings, side->log, &config.memory, &harness.error),
                   PSLITE_OK);
  struct van *vans[2];
  struct van_endpoint *endpoints[2];
  for (int i = 0; i < 2; i++)
    assert_int_equal(rdma_van.open(&config, &vans[i], &harness.error), PSLITE_OK);
  for (int i = 0; i < 2; i++) {
    struct van_endpoint_config wanted = {.link_count = 1, .needs_no_transit = i > 0};
    assert_int_equal(rdma_van.open_endpoint(vans[i], &wanted, &endpoints[i], &harness.error),
                     PSLITE_OK);
  }
  pslite_stats stats = {0};
  memory_get_stats(config.memory, &stats);
  assert_in_range(stats.pinned_bytes, 200 * KIB, 256 * KIB);
  assert_int_equal(stats.pinned_regions, 4);
  for (int i = 0; i < 2; i++)
    rdma_van.close_endpoint(endpoints[i]);
  for (int i = 0; i < 2; i++)
    rdma_van.close_van(vans[i]);
  memory_destroy(config.memory);
}

/* ---- The proof ---- */

TEST(another_jobs_request_is_refused_before_a_queue_pair_exists) {
  open_as(&irdma_profile);
  harness.client->secret[0] = 1;
  unsigned pairs = mock_count(CALL_ibv_create_qp);
  struct end *end = refused_connection();
  assert_mentions(end->reason, "secret");
  assert_true(end->absent);
  assert_int_equal(mock_count(CALL_ibv_create_qp), pairs + 1); /* the client's */
  assert_int_equal(harness.server->warnings, 0);
}

TEST(a_request_is_good_once_unchanged_and_at_one_listener) {
  open_as(&irdma_profile);
  harness_link();
  struct rdma_hello request = mock_latest_request();
  mock_options.greeting = &request;
  mock_options.greeting_size = sizeof request;
  assert_mentions(refused_connection()->reason, "repeats an earlier one");
  request.nonce++;
  assert_mentions(refused_connection()->reason, "secret");
  request.nonce--;
  struct side *first = harness.server;
  harness.server = side_open(NULL);
  assert_mentions(refused_connection()->reason, "secret");
  side_close(&first);
}

TEST(a_listener_must_prove_the_secret_too) {
  open_as(&irdma_profile);
  harness_link();
  struct rdma_hello answer = mock_latest_answer();
  mock_options.answer = &answer;
  assert_mentions(refused_connection()->reason, "another request");
  answer = mock_latest_request();
  assert_mentions(refused_connection()->reason, "secret");
}

/* ---- Speed ---- */

static uint32_t options_of(const struct end *end) {
  struct vendor_options options;
  pairs_query_ece(rdma_link_of(end->link)->pair, &options);
  return options.options;
}

TEST(both_ends_take_the_vendor_options_that_both_support) {
  open_as(&mlx5_profile);
  mock_options.ece_options = 0x3;
  struct end *near = side_connect(harness.client, harness.server->endpoint->address);
  while (!rdma_link_of(near->link)->pair && !near->failed)
    side_poll(harness.client, true);
  mock_options.ece_options = 0x6;
  near->wanted = 1;
  AWAIT(harness.server->accepted);
  assert_int_equal(options_of(near), 0x2);
  assert_int_equal(options_of(harness.server->newest), 0x2);
}

TEST(the_endpoints_of_a_van_take_different_completion_vectors) {
  mock_options.vector_count = 3;
  harness.server = side_open(NULL);
  struct van_endpoint_config config = {.sink = &recording_sink, .link_count = 1};
  for (int i = 0; i < 2; i++) {
    struct van_endpoint *endpoint = NULL;
    assert_int_equal(
        rdma_van.open_endpoint(harness.server->van, &config, &endpoint, &harness.error), PSLITE_OK);
    rdma_van.close_endpoint(endpoint);
  }
  assert_int_equal(mock_take_vectors(), 0x7);
}

/* This must run first, because the mock joins the flags of all registrations. */
TEST(relaxed_ordering_can_be_turned_off) {
  harness.setting = "PSLITE_RDMA_RELAXED_ORDERING=0";
  harness.server = side_open(NULL);
  assert_false(mock_access_granted() & IBV_ACCESS_RELAXED_ORDERING);
}

int main(int count, char **arguments) {
  harness.ops = &rdma_van;
  harness.host = "127.0.0.1";
  setenv("PSLITE_WINDOW", "64K", 1); // NOLINT(concurrency-mt-unsafe): there is one thread
  if (count > 1)
    cmocka_set_test_filter(arguments[1]);
  const struct CMUnitTest tests[] = {
      LINK_TEST(relaxed_ordering_can_be_turned_off),
      LINK_TEST(links_work_on_mlx5),
      LINK_TEST(links_work_on_mlx5_with_an_older_provider),
      LINK_TEST(links_work_on_bnxt_re),
      LINK_TEST(a_recent_bnxt_re_is_never_asked_for_a_larger_completion_queue),
      LINK_TEST(a_provider_may_grant_less_inline_data_than_was_asked),
      LINK_TEST(links_work_on_irdma),
      LINK_TEST(links_work_on_iwarp),
      LINK_TEST(on_iwarp_a_sender_waits_for_a_peer_that_does_not_poll),
      LINK_TEST(an_end_that_does_not_poll_still_gets_its_credits),
      LINK_TEST(an_end_with_its_own_queue_links_to_one_that_shares),
      LINK_TEST(only_a_link_beyond_the_plan_takes_a_region),
      LINK_TEST(a_refused_slot_ends_its_link_after_the_frames_that_had_arrived),
      LINK_TEST(two_vans_of_a_node_pin_no_more_than_its_pool_size_allows),
      LINK_TEST(another_jobs_request_is_refused_before_a_queue_pair_exists),
      LINK_TEST(a_request_is_good_once_unchanged_and_at_one_listener),
      LINK_TEST(a_listener_must_prove_the_secret_too),
      LINK_TEST(both_ends_take_the_vendor_options_that_both_support),
      LINK_TEST(the_endpoints_of_a_van_take_different_completion_vectors),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
