/* A link's frames, credit, keepalive and stop. */
#include "transport/traffic.h"

static size_t bytes_on_their_way(bool to_server) {
  size_t size = 0;
  for (const struct queued_frame *frame = memory_van_peek(to_server); frame; frame = frame->next)
    size += frame->head_size + frame->body_size;
  return size;
}

static void a_small_request_and_a_ring_prefix_fill_two_cache_lines(void **state) {
  (void)state;
  issue((struct request_spec){.push_size = 64, .pull_size = 64});
  pair_pass(false);
  assert_int_equal(bytes_on_their_way(true) + sizeof(uint64_t), 2 * CACHE_LINE);
}

static void a_sender_stops_at_its_window_until_credit_returns(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.push_size = MIB});
  while (pair_pass(false)) {
  }
  assert_in_range(bytes_on_their_way(true), PAIR_WINDOW / 2, PAIR_WINDOW + PAIR_WINDOW / 4);
  pair_settle();
  assert_succeeded(push);
}

static void a_peer_that_sends_beyond_its_credit_loses_its_link(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.push_size = MIB});
  pair_pass(true);
  struct wire_data forged = {{.type = WIRE_DATA, .ordinal = 1}, PAIR_WINDOW / 4 + 8, 0};
  memory_van_inject(true, &forged, sizeof forged, 2 * PAIR_WINDOW);
  pair_settle();
  assert_failed(push, PSLITE_LINK_BROKEN, PSLITE_FATE_NOT_HANDLED, "its link over stream broke");
  assert_int_equal(handled.count, 0);
}

static void a_lost_frame_breaks_the_link_before_a_later_one_is_handled(void **state) {
  (void)state;
  issue((struct request_spec){.key = 1});
  struct issued *second = issue((struct request_spec){.key = 2});
  memory_van_drop(true);
  pair_settle();
  assert_failed(second, PSLITE_LINK_BROKEN, PSLITE_FATE_UNKNOWN, "broke");
  assert_int_equal(handled.count, 0);
}

static void an_idle_link_stays_up(void **state) {
  (void)state;
  pair_advance(5 * PAIR_PEER_TIMEOUT);
  assert_int_equal(client_find_route(pair.client, 0, 0)->dialer.route.attempt, 1);
  assert_string_equal(transport_van(pair.server, PSLITE_WORKER, 0), "stream");
}

static void a_silent_server_is_lost_within_the_peer_timeout(void **state) {
  (void)state;
  struct issued *pull = issue((struct request_spec){.pull_size = 8});
  pair_advance_client(PAIR_PEER_TIMEOUT / 2);
  assert_int_equal(pull->endings, 0);
  pair_advance_client(PAIR_PEER_TIMEOUT / 2);
  assert_failed(pull, PSLITE_PEER_LOST, PSLITE_FATE_UNKNOWN, "has sent nothing over stream");
  assert_true(cluster_is_gone(pair.client->config.cluster, PSLITE_SERVER, 0, 0));
  assert_true(pair.cut_count == 1 && !pair.latest_cut.is_doubt);
}

static void buffers_come_back_only_when_the_van_has_stopped(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.push_size = MIB});
  memory_van.stops_late[false] = true;
  memory_van_cut();
  pair_cancel(&push->call);
  pair_advance(SECOND);
  assert_int_equal(push->endings, 0);
  memory_van.stops_late[false] = false;
  pair_advance(SECOND);
  assert_failed(push, PSLITE_CANCELLED, PSLITE_FATE_NOT_HANDLED, "it was cancelled");
  struct issued *later = issue((struct request_spec){.push_size = 8});
  pair_settle();
  assert_succeeded(later);
}

static void a_lane_closes_only_when_its_links_have_stopped(void **state) {
  (void)state;
  struct issued *pull = issue((struct request_spec){.app = DEFERRED_APP, .pull_size = 8});
  pair_settle();
  memory_van.stops_late[false] = true;
  transport_close(pair.client);
  pair_settle();
  assert_int_equal(pair.client->lanes[0]->state, LANE_ENDING_LINKS);
  memory_van.stops_late[false] = false;
  pair_settle();
  assert_int_equal(pair.client->lanes[0]->state, LANE_CLOSED);
  assert_failed(pull, PSLITE_FINISHED, PSLITE_FATE_UNKNOWN, "this node left the job");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_STREAM_VAN(a_small_request_and_a_ring_prefix_fill_two_cache_lines),
      ON_BOTH_VANS(a_sender_stops_at_its_window_until_credit_returns),
      ON_STREAM_VAN(a_peer_that_sends_beyond_its_credit_loses_its_link),
      ON_STREAM_VAN(a_lost_frame_breaks_the_link_before_a_later_one_is_handled),
      ON_STREAM_VAN(an_idle_link_stays_up),
      ON_STREAM_VAN(a_silent_server_is_lost_within_the_peer_timeout),
      ON_STREAM_VAN(buffers_come_back_only_when_the_van_has_stopped),
      ON_STREAM_VAN(a_lane_closes_only_when_its_links_have_stopped)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
