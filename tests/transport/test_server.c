/* What a server lets through to its handlers, and what it answers. */
#include "transport/traffic.h"

static void a_tag_and_a_sequence_number_reach_the_server(void **state) {
  (void)state;
  const struct wire_extension extensions[] = {{.tag = 5}, {.sequence = UINT64_MAX}, {0}};
  for (size_t size = 8; size < MIB; size *= 100) {
    for (size_t i = 0; i < COUNT_OF(extensions); i++) {
      struct issued *push =
          issue((struct request_spec){.push_size = size, .extension = extensions[i]});
      pair_settle();
      assert_succeeded(push);
      assert_memory_equal(&handled.extension, &extensions[i], sizeof handled.extension);
    }
  }
}

static void a_rejection_carries_its_status_apart_from_its_text(void **state) {
  (void)state;
  const pslite_status statuses[] = {PSLITE_REJECTED, PSLITE_PEER_LOST, PSLITE_VALUES_LOST};
  for (size_t i = 0; i < COUNT_OF(statuses); i++) {
    struct issued *push = issue((struct request_spec){.app = DEFERRED_APP, .push_size = 8});
    pair_settle();
    answer_reject(handled.deferred, statuses[i], "worker 1 was lost");
    pair_settle();
    assert_failed(push, statuses[i], PSLITE_FATE_HANDLED, "worker 1 was lost");
  }
}

static void an_answer_for_an_ended_link_never_reaches_the_next(void **state) {
  (void)state;
  issue((struct request_spec){.key = 1, .app = DEFERRED_APP, .pull_size = 8});
  pair_settle();
  struct served *old = handled.deferred;
  memory_van_cut();
  pair_advance(100 * MILLISECOND);
  struct issued *pull = issue((struct request_spec){.key = 2, .app = DEFERRED_APP, .pull_size = 8});
  pair_settle();
  answer_reject(old, PSLITE_REJECTED, "too late");
  answer_deferred();
  pair_settle();
  assert_succeeded(pull);
}

static void fail_if_called(void *context, pslite_request *request) {
  (void)context, (void)request;
  fail_msg("a server's request reached a handler for workers");
}

static void a_server_can_be_the_client_of_another(void **state) {
  (void)state;
  pair_serve(PSLITE_WORKER, (pslite_server_options){.app = UNSERVED_APP, .handle = fail_if_called});
  struct issued *request = issue((struct request_spec){.push_size = MIB, .pull_size = MIB});
  struct issued *for_workers = issue((struct request_spec){.app = UNSERVED_APP});
  pair_settle();
  assert_succeeded(request);
  assert_int_equal(for_workers->endings, 0);
  assert_int_equal(handled.client_rank, 1);
  assert_string_equal(transport_van(pair.server, PSLITE_SERVER, 1), "stream");
  assert_null(transport_van(pair.server, PSLITE_WORKER, 1));
  transport_finish(pair.client);
  pair_settle();
  assert_false(cluster_member(pair.server->config.cluster, PSLITE_WORKER, 1).has_finished);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_STREAM_VAN(a_tag_and_a_sequence_number_reach_the_server),
      ON_STREAM_VAN(a_rejection_carries_its_status_apart_from_its_text),
      ON_STREAM_VAN(an_answer_for_an_ended_link_never_reaches_the_next),
      cmocka_unit_test_setup_teardown(a_server_can_be_the_client_of_another,
                                      start_with_server_as_client, end_traffic)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
