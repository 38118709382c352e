/* A wrong call is an error of that call, and the node stays usable. */
#include "support/probe.h"
#include "support/store.h"

#include <math.h>

static void assert_not_issued(issuer call, struct probe *probe, pslite_transfer *transfer) {
  struct outcome outcome = {0};
  pslite_ticket *ticket = NULL;
  size_t seen = probe->seen;
  transfer->callback = note_outcome;
  transfer->context = &outcome;
  assert_invalid(call(probe->worker, transfer, &ticket));
  assert_null(ticket);
  assert_usable(probe);
  assert_int_equal(probe->seen, seen + 2);
  assert_int_equal(outcome.calls, 0);
}

static void counts_that_do_not_match_are_refused(void) {
  struct probe *probe = probe_open(job_shared());
  char bytes[16] = {0};
  const uint64_t short_of_16[] = {8, 7}, wrapping_to_16[] = {UINT64_MAX, 17}, right[] = {9, 7};
  uint64_t found[2];
  assert_not_issued(pslite_push, probe, TRANSFER(KEYS(0, 3), VALUES(bytes, 16)));
  assert_not_issued(pslite_push, probe, TRANSFER(KEYS(0, 0), VALUES(bytes, 16)));
  assert_not_issued(pslite_push, probe,
                    TRANSFER(KEYS(0, 2), VALUES(bytes, 16), .lengths = short_of_16));
  assert_not_issued(pslite_push, probe,
                    TRANSFER(KEYS(0, 2), VALUES(bytes, 16), .lengths = wrapping_to_16));
  assert_not_issued(pslite_pull, probe, TRANSFER(KEYS(0, 3), OUT(bytes, 16)));
  assert_not_issued(pslite_pull, probe, TRANSFER(KEYS(0, 2), OUT(bytes, 15), .out_lengths = right));
  assert_not_issued(pslite_pull, probe,
                    TRANSFER(KEYS(0, 2), OUT(bytes, 16), .out_lengths = wrapping_to_16));
  assert_not_issued(
      pslite_pull, probe,
      TRANSFER(KEYS(0, 2), OUT(bytes, 16), .out_lengths = right, .found_lengths = found));
  assert_not_issued(pslite_push_pull, probe,
                    TRANSFER(KEYS(0, 2), VALUES(bytes, 16), OUT(bytes, 15)));
}

static void null_arrays_and_senseless_fields_are_refused(void) {
  struct probe *probe = probe_open(job_shared());
  assert_not_issued(pslite_push, probe, TRANSFER(.keys = NULL, .key_count = 1));
  assert_not_issued(pslite_push, probe, TRANSFER(KEY(0), VALUES(NULL, 8)));
  assert_not_issued(pslite_pull, probe, TRANSFER(KEY(0), OUT(NULL, 8)));
  assert_not_issued(pslite_push, probe, TRANSFER(KEY(0), .deadline = NAN));
  assert_not_issued(pslite_push, probe, &(pslite_transfer){KEY(0)});
  assert_fails(pslite_pull(probe->worker, TRANSFER(KEY(0), VALUES(test_memory(8), 8)), NULL),
               PSLITE_INVALID, "`out`, not `values`");
}

static void an_absurd_count_is_refused_without_reading_the_keys(void) {
  struct probe *probe = probe_open(job_shared());
  assert_fails(pslite_push(probe->worker, TRANSFER(KEYS(0, SIZE_MAX / 8)), NULL), PSLITE_LIMIT,
               "keys");
  assert_usable(probe);
}

static void a_struct_from_a_later_release_works_if_its_new_fields_are_zero(void) {
  struct probe *probe = probe_open(job_shared());
  struct {
    pslite_transfer known;
    uint64_t later;
  } transfer = {{.struct_size = sizeof transfer, KEY(0)}, 0};
  assert_ok(perform(pslite_push, probe->worker, &transfer.known));
  transfer.later = 1;
  assert_invalid(pslite_push(probe->worker, &transfer.known, NULL));
}

static void ask_for_scratch(void *context, pslite_request *request) {
  (void)context;
  void *buffer = NULL;
  expect(pslite_scratch_buffer(request, 8, NULL) == PSLITE_INVALID);
  expect(pslite_scratch_buffer(request, SIZE_MAX, &buffer) == PSLITE_LIMIT && !buffer);
  if (expect_ok(pslite_scratch_buffer(request, MIB, &buffer)))
    memset(buffer, 1, MIB);
  expect(pslite_scratch_buffer(request, 8, &buffer) == PSLITE_INVALID);
  expect_ok(pslite_reply(request, NULL));
  expect(pslite_scratch_buffer(request, 8, &buffer) == PSLITE_INVALID);
}

static void a_request_has_one_scratch_buffer_until_its_answer(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_worker *worker = job_serve(job, (pslite_server_options){.handle = ask_for_scratch});
  assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0))));
  await(member_stats(job->servers[0]).held_bytes == 0);
  job_finish(job);
}

static void null_handles_are_refused(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  pslite_worker *worker = NULL;
  pslite_fate fate;
  void *buffer = NULL;
  assert_invalid(pslite_worker_open(NULL, NULL, &worker));
  assert_invalid(pslite_worker_open(job->workers[0]->node, NULL, NULL));
  assert_invalid(pslite_push(NULL, TRANSFER(KEY(0)), NULL));
  assert_invalid(pslite_push(probe->worker, NULL, NULL));
  assert_invalid(pslite_pull(probe->worker, NULL, NULL));
  assert_invalid(pslite_push_pull(NULL, NULL, NULL));
  assert_invalid(pslite_wait_all(NULL, 0));
  assert_invalid(pslite_wait(NULL, 0));
  assert_invalid(pslite_test(NULL));
  assert_invalid(pslite_cancel(NULL));
  assert_invalid(pslite_get_pulled(NULL, NULL, NULL, NULL));
  assert_invalid(pslite_get_fate(NULL, 0, &fate));
  assert_invalid(pslite_serve(NULL, NULL));
  assert_invalid(pslite_serve(job->servers[0]->node, NULL));
  assert_invalid(pslite_reply(NULL, NULL));
  assert_invalid(pslite_reject(NULL, "no"));
  assert_invalid(pslite_reply_buffer(NULL, 8, &buffer));
  assert_invalid(pslite_keep_values(NULL));
  assert_invalid(pslite_take_values(NULL, &buffer));
  assert_usable(probe);
}

static void never_called(void *context, pslite_request *request) {
  expect(!context && !request);
}

static void *never_placed(void *context, pslite_request *request) {
  never_called(context, request);
  return NULL;
}

static void calls_need_the_right_role_and_options(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  pslite_node *server = job->servers[0]->node;
  pslite_worker *worker = NULL;
  assert_fails(pslite_worker_open(server, NULL, &worker), PSLITE_INVALID, "worker");
  assert_invalid(pslite_worker_open(job->members[0].node, NULL, &worker));
  pslite_worker_options unknown_flag = {.struct_size = sizeof unknown_flag, .flags = 1U << 30};
  assert_invalid(pslite_worker_open(job->workers[0]->node, &unknown_flag, &worker));

  pslite_server_options options = {.struct_size = sizeof options, .app = 9999};
  assert_invalid(pslite_serve(server, &options));
  options.handle = never_called;
  assert_fails(pslite_serve(job->workers[0]->node, &options), PSLITE_INVALID, "server");
  options.place = never_placed;
  options.flags = PSLITE_CALLBACK_THREAD;
  assert_invalid(pslite_serve(server, &options));
  options.flags = 0;
  options.app = probe->app;
  assert_invalid(pslite_serve(server, &options));
  assert_usable(probe);
}

static int place_badly(void *context, uint64_t key, int server_count) {
  (void)context;
  return key == 0 ? 0 : key == 1 ? server_count : -1;
}

static void a_placement_out_of_range_sends_nothing(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = probe->app, .placement = place_badly};
  pslite_worker *worker = NULL;
  assert_ok(pslite_worker_open(job->workers[0]->node, &options, &worker));
  assert_fails(pslite_push(worker, TRANSFER(KEYS(0, 2)), NULL), PSLITE_INVALID, "placement");
  assert_fails(pslite_push(worker, TRANSFER(KEY(2)), NULL), PSLITE_INVALID, "-1");
  assert_usable(probe);
  assert_int_equal(probe->seen, 2);
}

static void a_pull_buffer_of_the_wrong_size_fails_the_pull(void) {
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  const uint64_t on_one_server[] = {0, 2};
  for (size_t length = 24; length < 4 * MIB; length *= 300) {
    size_t size = 2 * length;
    const uint64_t shifted[] = {length - 1, length + 1};
    uint64_t found[2];
    assert_ok(perform(pslite_push, worker,
                      TRANSFER(KEYS(0, 3), VALUES(patterned(3 * length, 1), 3 * length))));
    const pslite_transfer *wrong[] = {
        TRANSFER(KEY(0), OUT(test_memory(length - 1), length - 1)),
        TRANSFER(KEY(0), OUT(test_memory(length + 1), length + 1)),
        TRANSFER(KEY(0), OUT(test_memory(1), 0)),
        TRANSFER(KEY(7), OUT(test_memory(length), length)),
        TRANSFER(KEYS(0, 2), OUT(test_memory(size - 2), size - 2)),
        TRANSFER(KEYS(0, 2), OUT(test_memory(size), size), .out_lengths = shifted),
        TRANSFER(.keys = on_one_server, .key_count = 2, OUT(test_memory(size), size),
                 .out_lengths = shifted),
        TRANSFER(KEY(0), OUT(test_memory(length - 1), length - 1), .found_lengths = found),
        TRANSFER(KEYS(0, 2), OUT(test_memory(size - 1), size - 1), .found_lengths = found),
    };
    for (size_t i = 0; i < COUNT(wrong); i++)
      assert_fails(perform(pslite_pull, worker, wrong[i]), PSLITE_WRONG_SIZE, "");
    char *out = test_memory(size);
    assert_ok(perform(pslite_pull, worker, TRANSFER(KEYS(0, 2), OUT(out, size))));
    assert_true(pattern_matches(out, size, 1));
  }
}

static void uneven_lengths_with_the_right_total_fail_an_even_pull(void) {
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  const uint64_t keys[] = {0, 2}, lengths[] = {3, 13};
  char bytes[16] = {0};
  assert_ok(perform(pslite_push, worker,
                    TRANSFER(.keys = keys, .key_count = 2, VALUES(bytes, 16), .lengths = lengths)));
  assert_fails(perform(pslite_pull, worker, TRANSFER(.keys = keys, .key_count = 2, OUT(bytes, 16))),
               PSLITE_WRONG_SIZE, "server 0");
}

static void a_ticket_tells_only_what_it_knows(void) {
  struct probe *probe = probe_open(job_shared());
  pslite_fate fate;
  size_t size = 0;
  pslite_ticket *ticket =
      issue(pslite_pull, probe->worker, TRANSFER(KEY(0), .command = PROBE_HOLD));
  assert_int_not_equal(pslite_get_pulled(ticket, NULL, &size, NULL), PSLITE_OK);
  assert_int_not_equal(pslite_get_fate(ticket, 0, &fate), PSLITE_OK);
  assert_ok(pslite_reject(probe_await(probe, 0)->request, "no"));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_REJECTED, "");
  assert_int_not_equal(pslite_get_pulled(ticket, NULL, &size, NULL), PSLITE_OK);
  assert_invalid(pslite_get_fate(ticket, -1, &fate));
  assert_invalid(pslite_get_fate(ticket, 2, &fate));
  assert_invalid(pslite_get_fate(ticket, 0, NULL));
  pslite_release(ticket);

  ticket = issue(pslite_push, probe->worker, TRANSFER(KEY(0)));
  assert_ok(pslite_wait(ticket, patience()));
  assert_invalid(pslite_get_pulled(ticket, NULL, &size, NULL));
  pslite_release(ticket);
}

static void never_released(void *context) {
  expect(context != NULL);
}

static void a_wrong_answer_leaves_the_request_unanswered(void) {
  struct probe *probe = probe_open(job_shared());
  const uint64_t keys[] = {0, 2}, short_of_16[] = {8, 7}, wrapping_to_16[] = {UINT64_MAX, 17};
  char bytes[16] = {0};
  void *values = NULL;
  pslite_ticket *ticket = issue(pslite_push_pull, probe->worker,
                                TRANSFER(.keys = keys, .key_count = 2, VALUES(bytes, 16),
                                         OUT(test_memory(16), 16), .command = PROBE_HOLD));
  pslite_request *request = probe_await(probe, 0)->request;
  assert_invalid(pslite_reply(request, NULL));
  assert_invalid(pslite_reply(request, ANSWER(VALUES(NULL, 16))));
  assert_invalid(pslite_reply(request, ANSWER(VALUES(bytes, 15), .released = never_released)));
  assert_invalid(pslite_reply(request, ANSWER(VALUES(bytes, 16), .lengths = short_of_16)));
  assert_invalid(pslite_reply(request, ANSWER(VALUES(bytes, 16), .lengths = wrapping_to_16)));
  assert_invalid(pslite_reply(request, &(pslite_answer){VALUES(bytes, 16)}));
  assert_invalid(pslite_reply_buffer(request, 16, NULL));
  assert_usable(probe);
  assert_invalid(pslite_take_values(request, &values));
  assert_pending(pslite_test(ticket));
  probe_answer(probe, 0);
  assert_ok(settle(ticket));
}

static void answer_twice(void *context, pslite_request *request) {
  void *buffer = NULL;
  expect_fails(pslite_reply(request, ANSWER(VALUES(&buffer, sizeof buffer))), PSLITE_INVALID, "");
  expect_ok(pslite_reply(request, NULL));
  expect_fails(pslite_reply(request, NULL), PSLITE_INVALID, "");
  expect_fails(pslite_reject(request, "too late"), PSLITE_INVALID, "");
  expect_fails(pslite_keep_values(request), PSLITE_INVALID, "");
  expect_fails(pslite_reply_buffer(request, 8, &buffer), PSLITE_INVALID, "");
  ++*(atomic_int *)context;
}

static void a_second_reply_in_the_handler_is_refused(void) {
  atomic_int handled = 0;
  for (uint32_t flags = 0; flags <= PSLITE_CALLBACK_THREAD; flags++) {
    pslite_worker *worker = job_serve(
        job_shared(),
        (pslite_server_options){.flags = flags, .handle = answer_twice, .context = &handled});
    for (int i = 0; i < 3; i++)
      assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(counting_keys(), 8))));
  }
  await(handled == 6);
}

struct waiter {
  pslite_node *node;
  pslite_worker *worker;
  pslite_ticket *other;
  atomic_bool done;
};

static void wait_in_vain(void *context, pslite_ticket *ticket, pslite_status status) {
  struct waiter *waiter = context;
  expect_ok(status);
  expect_fails(pslite_wait(waiter->other, PSLITE_FOREVER), PSLITE_DEADLOCK, "");
  expect_fails(pslite_wait_all(waiter->worker, PSLITE_FOREVER), PSLITE_DEADLOCK, "");
  expect_fails(pslite_finish(waiter->node), PSLITE_DEADLOCK, "");
  expect_fails(pslite_leave(waiter->node, NULL), PSLITE_DEADLOCK, "");
  expect_fails(pslite_test(waiter->other), PSLITE_PENDING, NULL);
  /* Its own request is complete, or could never be waited for. */
  status = pslite_wait(ticket, PSLITE_FOREVER);
  expect(status == PSLITE_OK || status == PSLITE_DEADLOCK);
  waiter->done = true;
}

/* On the callback thread too, since the other request's callback needs that very thread. */
static void a_wait_in_a_callback_that_could_only_deadlock_is_refused(void) {
  struct job *job = job_shared();
  for (uint32_t flags = 0; flags <= PSLITE_CALLBACK_THREAD; flags++) {
    struct probe *probe = probe_open(job);
    struct outcome outcome = {0};
    struct waiter waiter = {.node = job->workers[0]->node,
                            .worker = job_open_worker(job, 0, probe->app, flags)};
    waiter.other =
        issue(pslite_push, waiter.worker, TRANSFER(KEY(0), .command = PROBE_HOLD, NOTE(&outcome)));
    assert_ok(perform(pslite_push, waiter.worker,
                      TRANSFER(KEY(0), .callback = wait_in_vain, .context = &waiter)));
    assert_true(waiter.done);
    probe_answer(probe, 0);
    assert_ok(settle(waiter.other));
  }
}

static void handle_in_vain(void *context, pslite_request *request) {
  struct waiter *waiter = context;
  if (request->keys[0] == 0) {
    expect_ok(pslite_push(waiter->worker, TRANSFER(KEY(1)), &waiter->other));
    expect_fails(pslite_wait(waiter->other, PSLITE_FOREVER), PSLITE_DEADLOCK, "");
    expect_fails(pslite_finish(waiter->node), PSLITE_DEADLOCK, "");
    waiter->done = true;
  }
  expect_ok(pslite_reply(request, NULL));
}

static void a_handler_cannot_wait_for_itself(void) {
  struct job *job = job_start(PLAN(.joints = 1));
  for (uint32_t flags = 0; flags <= PSLITE_CALLBACK_THREAD; flags++) {
    struct waiter waiter = {.node = job->workers[0]->node,
                            .worker = job_open_worker(job, 0, job->last_app + 1, 0)};
    job_serve(
        job, (pslite_server_options){.flags = flags, .handle = handle_in_vain, .context = &waiter});
    assert_ok(perform(pslite_push, waiter.worker, TRANSFER(KEY(0))));
    assert_true(waiter.done);
    assert_ok(settle(waiter.other));
  }
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(counts_that_do_not_match_are_refused),
      TEST(null_arrays_and_senseless_fields_are_refused),
      TEST(an_absurd_count_is_refused_without_reading_the_keys),
      TEST(a_struct_from_a_later_release_works_if_its_new_fields_are_zero),
      TEST(a_request_has_one_scratch_buffer_until_its_answer),
      TEST(null_handles_are_refused),
      TEST(calls_need_the_right_role_and_options),
      TEST(a_placement_out_of_range_sends_nothing),
      TEST(a_pull_buffer_of_the_wrong_size_fails_the_pull),
      TEST(uneven_lengths_with_the_right_total_fail_an_even_pull),
      TEST(a_ticket_tells_only_what_it_knows),
      TEST(a_wrong_answer_leaves_the_request_unanswered),
      TEST(a_second_reply_in_the_handler_is_refused),
      TEST(a_wait_in_a_callback_that_could_only_deadlock_is_refused),
      TEST(a_handler_cannot_wait_for_itself),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
