/* Learning of completion: waits, tests and callbacks. */
#include "support/probe.h"

static void a_wait_that_times_out_changes_nothing(void) {
  struct probe *probe = probe_open(job_shared());
  char out[100];
  pslite_ticket *ticket = issue(pslite_pull, probe->worker,
                                TRANSFER(KEY(3), OUT(out, sizeof out), .command = PROBE_HOLD));
  assert_pending(pslite_test(ticket));
  double start = seconds_now();
  assert_pending(pslite_wait(ticket, A_MOMENT));
  assert_true(seconds_now() - start >= A_MOMENT * 0.99);
  assert_pending(pslite_wait(ticket, 0));
  probe_answer(probe, 0);
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  assert_ok(pslite_wait(ticket, PSLITE_FOREVER));
  assert_ok(pslite_test(ticket));
  assert_true(pattern_matches(out, sizeof out, 3));
  pslite_release(ticket);
  pslite_release(NULL);
}

static void testing_alone_sees_a_request_through(void) {
  struct probe *probe = probe_open(job_shared());
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEYS(0, 2), VALUES(test_memory(MIB), MIB)));
  await(pslite_test(ticket) != PSLITE_PENDING);
  assert_ok(settle(ticket));
}

static void a_transfer_finishes_with_nobody_waiting(void) {
  struct probe *probe = probe_open(job_shared());
  const size_t size = 6 * MIB;
  char *buffer = patterned(size, PROBE_SEED);
  struct outcome outcome = {0};
  /* A wait just before must not leave the background thread thinking that it isn't needed. */
  assert_usable(probe);
  assert_ok(pslite_push_pull(
      probe->worker, TRANSFER(KEY(1), VALUES(buffer, size), OUT(buffer, size), NOTE(&outcome)),
      NULL));
  await(outcome.calls == 1);
  assert_int_equal(outcome.status, PSLITE_OK);
  assert_true(pattern_matches(buffer, size, 1));
}

static void small_pushes_leave_with_nobody_waiting(void) {
  struct probe *probe = probe_open(job_shared());
  for (size_t round = 0; round < rounds(40); round++) {
    assert_ok(perform(pslite_push, probe->worker, TRANSFER(KEY(0))));
    size_t seen = probe->seen;
    for (size_t i = 0; i <= round % 4; i++)
      assert_ok(pslite_push(probe->worker, TRANSFER(KEY(i)), NULL));
    await(probe->seen == seen + round % 4 + 1);
  }
  assert_ok(pslite_wait_all(probe->worker, patience()));
}

static void a_callback_runs_once_for_all_servers(void) {
  struct probe *probe = probe_open(job_shared());
  struct outcome outcome = {0};
  pslite_ticket *ticket = issue(pslite_push, probe->worker,
                                TRANSFER(KEYS(0, 2), .command = PROBE_HOLD, NOTE(&outcome)));
  probe_answer(probe, 0);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  assert_int_equal(outcome.calls, 0);
  probe_answer(probe, 1);
  assert_ok(settle(ticket));
  assert_usable(probe);
  assert_int_equal(outcome.calls, 1);
}

static void check_rejection(void *context, pslite_ticket *ticket, pslite_status status) {
  expect_fails(status, PSLITE_REJECTED, PROBE_REJECTION);
  pslite_fate fate = PSLITE_FATE_UNKNOWN;
  expect_ok(pslite_get_fate(ticket, 1, &fate));
  expect(fate == PSLITE_FATE_HANDLED);
  ++*(atomic_int *)context;
}

static void a_callback_has_the_message_and_the_ticket(void) {
  struct probe *probe = probe_open(job_shared());
  atomic_int calls = 0;
  assert_ok(pslite_push(
      probe->worker,
      TRANSFER(KEY(1), .command = PROBE_REJECT, .callback = check_rejection, .context = &calls),
      NULL));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(calls, 1);
}

struct slow_callback {
  atomic_bool entered, open, returned;
  pthread_t thread;
};

static void linger(void *context, pslite_ticket *ticket, pslite_status status) {
  struct slow_callback *slow = context;
  (void)ticket;
  expect_ok(status);
  slow->thread = pthread_self();
  slow->entered = true;
  wait_at_gate(&slow->open);
  slow->returned = true;
}

static void a_wait_returns_only_after_the_callback(void) {
  struct probe *probe = probe_open(job_shared());
  struct slow_callback slow = {0};
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(0), .callback = linger, .context = &slow));
  await(slow.entered);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  slow.open = true;
  assert_ok(settle(ticket));
  assert_true(slow.returned);
}

struct chain {
  pslite_worker *worker;
  atomic_size_t left;
};

static void issue_next(void *context, pslite_ticket *ticket, pslite_status status) {
  struct chain *chain = context;
  (void)ticket;
  size_t left = --chain->left;
  if (expect_ok(status) && left > 0)
    expect_ok(pslite_push(chain->worker,
                          TRANSFER(KEY(left % 5), .callback = issue_next, .context = chain), NULL));
}

static void a_callback_may_issue_requests(void) {
  struct probe *probe = probe_open(job_shared());
  struct chain chain = {probe->worker, rounds(500)};
  assert_ok(pslite_push(probe->worker, TRANSFER(KEY(0), .callback = issue_next, .context = &chain),
                        NULL));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(chain.left, 0);
  assert_int_equal(probe->seen, rounds(500));
}

struct lingering_issuer {
  pslite_worker *worker;
  struct slow_callback slow;
};

static void issue_and_linger(void *context, pslite_ticket *ticket, pslite_status status) {
  struct lingering_issuer *caller = context;
  expect_ok(pslite_push(caller->worker, TRANSFER(KEY(1)), NULL));
  expect_ok(pslite_push(caller->worker, TRANSFER(KEY(1), .command = PROBE_HOLD), NULL));
  linger(&caller->slow, ticket, status);
}

static void waiting_for_all_outlasts_a_callback_and_the_requests_that_it_issued(void) {
  struct probe *probe = probe_open(job_shared());
  struct lingering_issuer caller = {.worker = probe->worker};
  assert_ok(pslite_push(probe->worker,
                        TRANSFER(KEY(0), .callback = issue_and_linger, .context = &caller), NULL));
  await(caller.slow.entered);
  assert_pending(pslite_wait_all(probe->worker, A_MOMENT));
  caller.slow.open = true;
  await(probe->seen == 3);
  assert_pending(pslite_wait_all(probe->worker, A_MOMENT));
  probe_answer(probe, 2);
  assert_ok(pslite_wait_all(probe->worker, patience()));
}

static void *wait_for_rejection(void *ticket) {
  expect_fails(pslite_wait(ticket, PSLITE_FOREVER), PSLITE_REJECTED, "for every waiter");
  return NULL;
}

static void several_threads_may_wait_for_one_ticket(void) {
  struct probe *probe = probe_open(job_shared());
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(0), .command = PROBE_HOLD));
  pthread_t threads[4];
  for (size_t i = 0; i < COUNT(threads); i++)
    threads[i] = start_thread(wait_for_rejection, ticket);
  sleep_for(A_MOMENT);
  assert_ok(pslite_reject(probe_await(probe, 0)->request, "for every waiter"));
  for (size_t i = 0; i < COUNT(threads); i++)
    pthread_join(threads[i], NULL);
  pslite_release(ticket);
}

struct caller {
  pslite_worker *worker;
  uint64_t key;
};

static void *pull_repeatedly(void *argument) {
  const struct caller *caller = argument;
  for (size_t i = 0; i < rounds(200); i++) {
    uint64_t out[3] = {0};
    if (!expect_ok(perform(pslite_pull, caller->worker,
                           TRANSFER(KEYS(caller->key, 1 + i % 3), OUT(out, 8 + i % 3 * 8)))))
      break;
    for (size_t k = 0; k <= i % 3; k++)
      expect(pattern_matches(&out[k], 8, caller->key + k));
  }
  return NULL;
}

static void many_threads_may_share_a_worker(void) {
  struct probe *probe = probe_open(job_shared());
  struct caller callers[8];
  for (size_t i = 0; i < COUNT(callers); i++)
    callers[i] = (struct caller){probe->worker, 11 * i};
  run_threads(pull_repeatedly, callers, sizeof *callers, COUNT(callers));
}

static void a_released_request_goes_on(void) {
  struct probe *probe = probe_open(job_shared());
  char out[50];
  pslite_release(issue(pslite_pull, probe->worker,
                       TRANSFER(KEY(8), OUT(out, sizeof out), .command = PROBE_HOLD)));
  assert_pending(pslite_wait_all(probe->worker, A_MOMENT));
  probe_answer(probe, 0);
  assert_ok(pslite_wait_all(probe->worker, PSLITE_FOREVER));
  assert_true(pattern_matches(out, sizeof out, 8));
}

static void waiting_for_all_concerns_one_worker_handle(void) {
  struct probe *idle = probe_open(job_shared()), *busy = probe_open(job_shared());
  assert_ok(pslite_push(busy->worker, TRANSFER(KEY(0), .command = PROBE_HOLD), NULL));
  assert_ok(pslite_wait_all(idle->worker, 0));
  assert_pending(pslite_wait_all(busy->worker, 0));
  probe_answer(busy, 0);
  assert_ok(pslite_wait_all(busy->worker, patience()));
}

static void waiting_for_all_reports_an_unwatched_failure_once(void) {
  struct probe *probe = probe_open(job_shared());
  struct outcome outcome = {0};
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(0), .command = PROBE_REJECT));
  assert_ok(
      pslite_push(probe->worker, TRANSFER(KEY(0), .command = PROBE_REJECT, NOTE(&outcome)), NULL));
  assert_ok(pslite_wait_all(probe->worker, patience()));
  assert_int_equal(outcome.failures, 1);
  assert_fails(settle(ticket), PSLITE_REJECTED, PROBE_REJECTION);

  assert_ok(pslite_push(probe->worker, TRANSFER(KEY(0), .command = PROBE_REJECT), NULL));
  assert_ok(pslite_push(probe->worker, TRANSFER(KEY(0)), NULL));
  assert_fails(pslite_wait_all(probe->worker, patience()), PSLITE_REJECTED, PROBE_REJECTION);
  assert_ok(pslite_wait_all(probe->worker, patience()));
}

static void the_callback_thread_runs_one_at_a_time_and_holds_up_nothing(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  pslite_worker *worker = job_open_worker(job, 0, probe->app, PSLITE_CALLBACK_THREAD);
  struct slow_callback first = {0}, second = {.open = true};
  assert_ok(pslite_push(worker, TRANSFER(KEY(0), .callback = linger, .context = &first), NULL));
  await(first.entered);
  pslite_ticket *ticket =
      issue(pslite_push, worker, TRANSFER(KEY(1), .callback = linger, .context = &second));
  assert_usable(probe);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  assert_false(second.entered);
  first.open = true;
  assert_ok(settle(ticket));
  assert_ok(pslite_wait_all(worker, patience()));
  assert_true(pthread_equal(first.thread, second.thread));
  assert_false(pthread_equal(first.thread, pthread_self()));
}

static void pull_and_wait(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  expect_ok(status);
  char out[24];
  expect_ok(perform(pslite_pull, context, TRANSFER(KEY(5), OUT(out, sizeof out))));
  expect(pattern_matches(out, sizeof out, 5));
}

static void a_callback_on_the_callback_thread_may_wait(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  pslite_worker *worker = job_open_worker(job, 0, probe->app, PSLITE_CALLBACK_THREAD);
  assert_ok(
      perform(pslite_push, worker, TRANSFER(KEY(0), .callback = pull_and_wait, .context = worker)));
  assert_int_equal(probe->seen, 2);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_wait_that_times_out_changes_nothing),
      TEST(testing_alone_sees_a_request_through),
      TEST(a_transfer_finishes_with_nobody_waiting),
      TEST(small_pushes_leave_with_nobody_waiting),
      TEST(a_callback_runs_once_for_all_servers),
      TEST(a_callback_has_the_message_and_the_ticket),
      TEST(a_wait_returns_only_after_the_callback),
      TEST(a_callback_may_issue_requests),
      TEST(waiting_for_all_outlasts_a_callback_and_the_requests_that_it_issued),
      TEST(several_threads_may_wait_for_one_ticket),
      TEST(many_threads_may_share_a_worker),
      TEST(a_released_request_goes_on),
      TEST(waiting_for_all_concerns_one_worker_handle),
      TEST(waiting_for_all_reports_an_unwatched_failure_once),
      TEST(the_callback_thread_runs_one_at_a_time_and_holds_up_nothing),
      TEST(a_callback_on_the_callback_thread_may_wait),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
