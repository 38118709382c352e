/* Routes: making a link again, losing a peer, and admitting only the job's own nodes. */
#include "transport/traffic.h"

static struct route *client_route(void) {
  return &client_find_route(pair.client, 0, 0)->dialer.route;
}

static bool worker_is_gone(void) {
  return cluster_is_gone(pair.server->config.cluster, PSLITE_WORKER, 0, 0);
}

static void cut_for_good(void) {
  memory_van.refuses_links = true;
  memory_van_cut();
  pair_settle();
}

/* Cuts the link, and stops when the HELLO of the next one is on its way. */
static struct queued_frame *await_hello(void) {
  memory_van_cut();
  while (pair_pass(true)) {
  }
  while (!memory_van_peek(true))
    assert_true(pair_pass(false));
  return memory_van_peek(true);
}

static void a_broken_link_is_made_again_and_no_request_is_repeated(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_pass(true);
  memory_van_cut();
  pair_advance(100 * MILLISECOND);
  assert_failed(push, PSLITE_LINK_BROKEN, PSLITE_FATE_UNKNOWN, "the peer closed it");
  assert_int_equal(client_route()->state, ROUTE_UP);
  assert_int_equal(handled.count, 1);
  assert_int_equal(pair.cut_count, 0);
}

static void a_new_link_carries_no_request_until_the_old_one_has_stopped(void **state) {
  (void)state;
  memory_van.stops_late[true] = true;
  memory_van_cut();
  pair_advance(100 * MILLISECOND);
  assert_int_equal(client_route()->state, ROUTE_UP);
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_advance(100 * MILLISECOND);
  assert_int_equal(handled.count, 0);
  memory_van.stops_late[true] = false;
  pair_settle();
  assert_succeeded(push);
}

static void a_server_that_cannot_be_reached_again_is_given_up(void **state) {
  (void)state;
  cut_for_good();
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_advance(PAIR_PEER_TIMEOUT - 100 * MILLISECOND);
  assert_int_equal(client_route()->state, ROUTE_DOWN);
  pair_advance(400 * MILLISECOND);
  assert_failed(push, PSLITE_PEER_LOST, PSLITE_FATE_NOT_HANDLED, "cannot be made again");
  assert_true(pair.cut_count == 1 && pair.latest_cut.role == PSLITE_SERVER);
}

static void a_route_comes_back_with_the_servers_replacement(void **state) {
  (void)state;
  cluster_set_gone(pair.client->config.cluster, PSLITE_SERVER, 0, 0, MEMBER_LOST, "it was killed");
  pair_settle();
  struct issued *early = issue((struct request_spec){.push_size = 8});
  pair_settle();
  assert_failed(early, PSLITE_PEER_LOST, PSLITE_FATE_NOT_HANDLED, "it was killed");
  pair.server->incarnation = 1; /* the same transport plays the replacement */
  pair_set_member(pair.client, PSLITE_SERVER, 0, 1);
  struct issued *late = issue((struct request_spec){.push_size = 8});
  pair_settle();
  assert_succeeded(late);
}

/* The setting stays, so its test comes last. */
static int start_with_long_timeout(void **state) {
  pair_settings[0] = "PSLITE_PEER_TIMEOUT=30";
  return start_on_stream_van(state);
}

/* The server accepts no connection meanwhile, like a frozen one on RDMA. */
static struct issued *push_to_silent_replacement(uint32_t incarnation, int64_t silence) {
  memory_van.is_silent[0] = true;
  pair.server->incarnation = incarnation;
  pair_set_member(pair.client, PSLITE_SERVER, 0, incarnation);
  pair_settle();
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_advance_client(silence);
  memory_van.is_silent[0] = false;
  pair_advance(SECOND);
  return push;
}

static void a_first_link_in_a_running_job_is_tried_for_the_peer_timeout(void **state) {
  (void)state;
  assert_succeeded(push_to_silent_replacement(1, 25 * SECOND));
  assert_failed(push_to_silent_replacement(2, 35 * SECOND), PSLITE_PEER_LOST,
                PSLITE_FATE_NOT_HANDLED, "was not answered in time");
}

static void a_server_gives_up_a_doubting_worker_only_if_no_link_comes(void **state) {
  (void)state;
  struct cut doubt = {
      .role = PSLITE_WORKER, .reason = "it timed out", .is_doubt = true, .attempt = 1};
  cut_for_good();
  transport_hear_cut(pair.server, &doubt);
  pair_advance(SECOND);
  memory_van.refuses_links = false;
  pair_advance(5 * SECOND);
  transport_hear_cut(pair.server, &doubt); /* it is about an earlier attempt now */
  pair_advance(5 * SECOND);
  assert_false(worker_is_gone());

  doubt.attempt = client_route()->attempt;
  cut_for_good();
  transport_hear_cut(pair.server, &doubt);
  pair_advance(3200 * MILLISECOND);
  assert_true(worker_is_gone());
}

static void a_missing_worker_is_lost_only_once_the_scheduler_is(void **state) {
  (void)state;
  cut_for_good();
  pair_advance(3 * SECOND);
  assert_false(worker_is_gone());
  cluster_set_gone(pair.server->config.cluster, PSLITE_SCHEDULER, 0, 0, MEMBER_LOST, "it died");
  pair_advance(1700 * MILLISECOND);
  assert_true(worker_is_gone());
}

static void a_worker_says_on_its_link_that_it_has_finished(void **state) {
  (void)state;
  assert_false(server_has_no_workers(pair.server));
  transport_finish(pair.client);
  pair_settle();
  assert_true(cluster_member(pair.server->config.cluster, PSLITE_WORKER, 0).has_finished);
  assert_true(server_has_no_workers(pair.server));
}

static void assert_refusal(const char *words) {
  while (!memory_van_peek(false))
    assert_true(pair_pass(true));
  const char *head = memory_van_peek(false)->head;
  assert_int_equal(head[0], WIRE_REFUSAL);
  assert_non_null(strstr(head + sizeof(struct wire_head), words));
}

static void a_changed_greeting_is_refused(void **state) {
  (void)state;
  await_hello()->head[offsetof(struct wire_greeting, link.client_rank)] = 1;
  assert_refusal("different jobs");
}

static void a_greeting_of_another_version_is_refused(void **state) {
  (void)state;
  await_hello()->head[offsetof(struct wire_greeting, version)]--;
  assert_refusal("different versions");
}

static void a_repeated_greeting_is_refused(void **state) {
  (void)state;
  client_route()->attempt--;
  await_hello();
  assert_refusal("a later link has been made");
}

static void a_replacement_may_greet_before_the_scheduler_announces_it(void **state) {
  (void)state;
  cluster_set_gone(pair.server->config.cluster, PSLITE_WORKER, 0, 0, MEMBER_LOST, "it died");
  await_hello();
  assert_refusal("holds this node to be lost");
  pair.client->incarnation = 1;
  pair_advance(100 * MILLISECOND);
  pair_set_member(pair.server, PSLITE_WORKER, 0, 1);
  struct issued *push = issue((struct request_spec){.push_size = 8});
  pair_settle();
  assert_succeeded(push);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_STREAM_VAN(a_broken_link_is_made_again_and_no_request_is_repeated),
      ON_STREAM_VAN(a_new_link_carries_no_request_until_the_old_one_has_stopped),
      ON_STREAM_VAN(a_server_that_cannot_be_reached_again_is_given_up),
      ON_STREAM_VAN(a_route_comes_back_with_the_servers_replacement),
      ON_STREAM_VAN(a_server_gives_up_a_doubting_worker_only_if_no_link_comes),
      ON_STREAM_VAN(a_missing_worker_is_lost_only_once_the_scheduler_is),
      ON_STREAM_VAN(a_worker_says_on_its_link_that_it_has_finished),
      ON_STREAM_VAN(a_changed_greeting_is_refused),
      ON_STREAM_VAN(a_greeting_of_another_version_is_refused),
      ON_STREAM_VAN(a_repeated_greeting_is_refused),
      ON_STREAM_VAN(a_replacement_may_greet_before_the_scheduler_announces_it),
      cmocka_unit_test_setup_teardown(a_first_link_in_a_running_job_is_tried_for_the_peer_timeout,
                                      start_with_long_timeout, end_traffic)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
