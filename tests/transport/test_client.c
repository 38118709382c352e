/* The ways in which a call ends. */
#include "transport/traffic.h"

static void a_call_waits_for_its_handler_until_the_server_finishes(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.app = UNSERVED_APP, .push_size = 8});
  pair_advance(SECOND);
  assert_int_equal(push->endings, 0);
  assert_int_equal(client_unsent_calls(pair.client), 1);
  transport_finish(pair.server);
  pair_settle();
  assert_failed(push, PSLITE_FINISHED, PSLITE_FATE_NOT_HANDLED, "no handler for application 3");
  assert_int_equal(client_unsent_calls(pair.client), 0);
}

static void a_reply_that_comes_after_the_deadline_is_dropped(void **state) {
  (void)state;
  struct issued *pull = issue((struct request_spec){
      .key = 1, .app = DEFERRED_APP, .pull_size = 100 * KIB, .timeout = SECOND});
  pair_advance(SECOND - 1);
  assert_int_equal(pull->endings, 0);
  pair_advance(1);
  assert_failed(pull, PSLITE_TIMED_OUT, PSLITE_FATE_UNKNOWN, "its deadline passed");
  struct issued *next = issue((struct request_spec){.key = 2, .pull_size = 8});
  answer_deferred();
  pair_settle();
  assert_succeeded(next);
  for (size_t i = 0; i < pull->out.size; i++)
    assert_int_equal(pull->out.address[i], 0);
}

static void a_cancel_at_any_moment_ends_the_call_once_and_spares_the_next(void **state) {
  (void)state;
  bool has_succeeded = false;
  for (unsigned passes = 0; !has_succeeded; passes++) {
    size_t handled_before = handled.count;
    struct issued *request =
        issue((struct request_spec){.key = passes, .push_size = 100 * KIB, .pull_size = 100 * KIB});
    struct issued *next = issue((struct request_spec){.key = 7, .pull_size = 8});
    for (unsigned pass = 0; pass < passes; pass++)
      pair_pass(pass % 2);
    pair_cancel(&request->call);
    pair_advance(100 * MILLISECOND);
    assert_succeeded(next);
    assert_int_equal(request->endings, 1);
    if (request->call.fate != PSLITE_FATE_UNKNOWN)
      assert_int_equal(handled.count - handled_before,
                       1 + (request->call.fate == PSLITE_FATE_HANDLED));
    has_succeeded = request->call.failure.status == PSLITE_OK;
    if (has_succeeded)
      assert_succeeded(request);
  }
}

static void a_cancel_resets_the_link_if_the_server_keeps_the_buffer(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.push_size = MIB});
  struct issued *other = issue((struct request_spec){.push_size = 8});
  pair_cancel(&push->call);
  pair_advance_client(150 * MILLISECOND);
  assert_int_equal(push->endings, 0);
  pair_advance_client(100 * MILLISECOND);
  assert_failed(push, PSLITE_CANCELLED, PSLITE_FATE_NOT_HANDLED, "it was cancelled");
  assert_failed(other, PSLITE_LINK_BROKEN, PSLITE_FATE_NOT_HANDLED, "it was reset to take back");
}

static void a_call_on_a_broken_link_prefers_the_report_of_a_loss(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.push_size = 8});
  memory_van.refuses_links = true;
  memory_van_cut();
  pair_advance(SECOND);
  assert_int_equal(push->endings, 0);
  cluster_set_gone(pair.client->config.cluster, PSLITE_SERVER, 0, 0, MEMBER_LOST, "it was killed");
  pair_settle();
  assert_failed(push, PSLITE_PEER_LOST, PSLITE_FATE_UNKNOWN, "it was killed");
}

static void a_push_that_a_broken_link_cuts_short_may_have_been_seen_in_chunks(void **state) {
  (void)state;
  struct issued *push = issue((struct request_spec){.app = CHUNK_APP, .push_size = MIB});
  pair_pass(true);
  memory_van_cut();
  pair_advance(100 * MILLISECOND);
  assert_failed(push, PSLITE_LINK_BROKEN, PSLITE_FATE_UNKNOWN, "broke");
  assert_int_equal(handled.abandoned, 1);
}

static void an_answer_of_the_wrong_size_writes_nothing(void **state) {
  (void)state;
  struct issued *pull = issue((struct request_spec){.key = 1, .app = DEFERRED_APP, .pull_size = 8});
  pair_settle();
  handled.deferred->request.pull_size = 4;
  answer_deferred();
  pair_settle();
  assert_failed(pull, PSLITE_WRONG_SIZE, PSLITE_FATE_HANDLED, "has 4 bytes, but `out` expects 8");
  assert_memory_equal(pull->out.address, (char[8]){0}, 8);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_STREAM_VAN(a_call_waits_for_its_handler_until_the_server_finishes),
      ON_BOTH_VANS(a_reply_that_comes_after_the_deadline_is_dropped),
      ON_BOTH_VANS(a_cancel_at_any_moment_ends_the_call_once_and_spares_the_next),
      ON_STREAM_VAN(a_cancel_resets_the_link_if_the_server_keeps_the_buffer),
      ON_STREAM_VAN(a_call_on_a_broken_link_prefers_the_report_of_a_loss),
      ON_BOTH_VANS(a_push_that_a_broken_link_cuts_short_may_have_been_seen_in_chunks),
      ON_STREAM_VAN(an_answer_of_the_wrong_size_writes_nothing)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
