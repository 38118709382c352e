/* Deadlines, cancelling, and what a failed request says of its fate. */
#include "support/probe.h"

/* A cancel may reset the link. It is made again, but requests that meet the reset fail. */
static void await_links(struct probe *probe) {
  pslite_status status = PSLITE_OK;
  await((status = perform(pslite_push, probe->worker, TRANSFER(KEYS(4000, 2)))) !=
        PSLITE_LINK_BROKEN);
  assert_ok(status);
  assert_usable(probe);
}

static bool is_all(const char *buffer, size_t size, char byte) {
  return buffer[0] == byte && memcmp(buffer, buffer + 1, size - 1) == 0;
}

static void a_deadline_fails_a_request_that_is_not_answered(void) {
  struct probe *probe = probe_open(job_shared());
  char *out = test_memory(MIB);
  double start = seconds_now();
  pslite_ticket *ticket =
      issue(pslite_pull, probe->worker,
            TRANSFER(KEY(1), OUT(out, MIB), .command = PROBE_HOLD, .deadline = 0.3));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_TIMED_OUT, "server 1");
  assert_true(seconds_now() - start >= 0.3);
  await_links(probe);
  if (probe_find(probe, 1) >= 0) {
    assert_int_equal(fate_at(ticket, 1), PSLITE_FATE_UNKNOWN);
    probe_answer(probe, (size_t)probe_find(probe, 1));
  }
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_NOT_HANDLED);
  assert_usable(probe);
  assert_true(is_all(out, MIB, 0));
  assert_fails(settle(ticket), PSLITE_TIMED_OUT, "");
}

static void deadlines_pass_in_their_order_with_nobody_waiting(void) {
  struct probe *unserved = probe_create(job_shared());
  struct outcome soon = {0}, late = {0};
  pslite_ticket *ticket =
      issue(pslite_push, unserved->worker, TRANSFER(KEY(0), .deadline = 1e6, NOTE(&late)));
  assert_ok(pslite_push(unserved->worker, TRANSFER(KEY(1), .deadline = 0.02, NOTE(&soon)), NULL));
  await(soon.calls == 1);
  assert_int_equal(soon.status, PSLITE_TIMED_OUT);
  assert_int_equal(late.calls, 0);
  probe_serve(unserved, 0, 0);
  assert_ok(settle(ticket));
}

static void a_deadline_that_is_met_has_no_effect(void) {
  struct probe *probe = probe_open(job_shared());
  const double deadlines[] = {1e3, 1e18, 1e300};
  for (size_t i = 0; i < COUNT(deadlines); i++) {
    pslite_ticket *ticket =
        issue(pslite_push, probe->worker,
              TRANSFER(KEY(0), .command = PROBE_HOLD, .deadline = deadlines[i]));
    assert_pending(pslite_wait(ticket, A_MOMENT / 4));
    probe_answer(probe, i);
    assert_ok(pslite_wait(ticket, deadlines[i]));
    pslite_release(ticket);
  }
}

static void cancelling_a_complete_request_changes_nothing(void) {
  struct probe *probe = probe_open(job_shared());
  pslite_ticket *ticket = issue(pslite_push, probe->worker, TRANSFER(KEY(1)));
  assert_ok(pslite_wait(ticket, patience()));
  assert_ok(pslite_cancel(ticket));
  assert_int_equal(fate_at(ticket, 1), PSLITE_FATE_HANDLED);
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_NOT_HANDLED);
  assert_ok(settle(ticket));
}

static void count_release(void *context) {
  ++*(atomic_int *)context;
}

static void a_cancelled_pull_is_never_written(void) {
  struct probe *probe = probe_open(job_shared());
  struct outcome outcome = {0};
  atomic_int releases = 0;
  char *out = must_allocate(MIB);
  pslite_ticket *ticket =
      issue(pslite_pull, probe->worker,
            TRANSFER(KEY(0), OUT(out, MIB), .command = PROBE_HOLD, NOTE(&outcome)));
  pslite_request *request = probe_await(probe, 0)->request;
  assert_ok(pslite_cancel(ticket));
  assert_ok(pslite_cancel(ticket));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_CANCELLED, "");
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_UNKNOWN);
  pslite_release(ticket);
  memset(out, 'c', MIB);
  assert_ok(pslite_reply(request, ANSWER(VALUES(patterned(MIB, 1), MIB), .released = count_release,
                                         .context = &releases)));
  await(releases > 0);
  await_links(probe);
  assert_true(is_all(out, MIB, 'c'));
  free(out);
  assert_true(outcome.calls == 1 && releases == 1);
}

static void a_request_cancelled_before_it_left_is_not_handled(void) {
  struct probe *probe = probe_open(job_shared());
  char *values = patterned(12 * MIB, PROBE_SEED);
  pslite_ticket *blocker = probe_block(probe, 0);
  pslite_ticket *ahead =
      issue(pslite_push, probe->worker, TRANSFER(KEY(2), VALUES(values, 12 * MIB)));
  pslite_ticket *ticket = issue(pslite_push, probe->worker, TRANSFER(KEY(2), VALUES(values, MIB)));
  assert_ok(pslite_cancel(ticket));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_CANCELLED, "");
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_NOT_HANDLED);
  pslite_release(ticket);
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(settle(ahead));
  assert_usable(probe);
  assert_int_equal(probe_count(probe, 2), 1);
}

/* The server can't agree to the cancel, and afterwards finds values that the worker has reused. */
static void cancel_at_stalled_server(bool allocated) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  void *values = test_memory(256 * KIB);
  if (allocated)
    assert_ok(pslite_alloc(job->workers[0]->node, 256 * KIB, &values));
  pattern_fill(values, 256 * KIB, PROBE_SEED);
  pslite_ticket *blocker = probe_block(probe, 0);
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(2), VALUES(values, 256 * KIB)));
  assert_pending(pslite_wait(ticket, A_MOMENT));
  assert_ok(pslite_cancel(ticket));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_CANCELLED, "");
  memset(values, 0, 256 * KIB);
  probe->open = true;
  if (pslite_wait(blocker, patience()) != PSLITE_OK) {
    assert_fails(pslite_test(blocker), PSLITE_LINK_BROKEN, "server 0");
    assert_int_equal(fate_at(blocker, 0), PSLITE_FATE_UNKNOWN);
  }
  await_links(probe);
  assert_in_range(probe_count(probe, 2), 0, fate_at(ticket, 0) != PSLITE_FATE_NOT_HANDLED);
  if (probe_count(probe, 2))
    assert_true(probe_sighting(probe, probe_find(probe, 2))->patterned);
  assert_string_equal(member_peer(job->workers[0], PSLITE_SERVER, 0).van, test_van());
  assert_int_equal(job->workers[0]->losses, 0);
  pslite_release(ticket);
  pslite_release(blocker);
}

static void a_cancel_completes_although_the_server_is_stalled(void) {
  cancel_at_stalled_server(false);
}

static void a_stalled_server_never_handles_memory_that_was_taken_back(void) {
  cancel_at_stalled_server(true);
}

struct partial {
  atomic_bool begun, open;
  atomic_int handled, abandoned;
  char *landing;
};

static void stall(struct partial *partial, pslite_request *request) {
  request->user = partial;
  partial->begun = true;
  wait_at_gate(&partial->open);
}

static void *stall_in_place(void *context, pslite_request *request) {
  stall(context, request);
  return ((struct partial *)context)->landing;
}

static void stall_in_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                           size_t size) {
  expect(pattern_matches_at(bytes, offset, size, PROBE_SEED));
  stall(context, request);
}

static void count_handled(void *context, pslite_request *request) {
  ((struct partial *)context)->handled++;
  expect_ok(pslite_reply(request, NULL));
}

static void count_abandoned(void *context, pslite_request *request) {
  expect(request->user == context && request->keys[0] == 6);
  ((struct partial *)context)->abandoned++;
}

static void assert_abandoned(pslite_server_options options) {
  struct job *job = job_shared();
  const size_t size = 12 * MIB;
  struct partial *partial = job_memory(job, sizeof *partial);
  partial->landing = test_memory(size);
  options.handle = count_handled;
  options.abandon = count_abandoned;
  options.context = partial;
  pslite_ticket *ticket = issue(pslite_push, job_serve(job, options),
                                TRANSFER(KEY(6), VALUES(patterned(size, PROBE_SEED), size)));
  await(partial->begun);
  assert_ok(pslite_cancel(ticket));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_CANCELLED, "");
  /* A piece that a handler has summed can't be taken back. */
  if (options.chunk)
    assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_UNKNOWN);
  pslite_release(ticket);
  partial->open = true;
  await(partial->abandoned > 0);
  await_links(probe_open(job));
  assert_true(partial->abandoned == 1 && partial->handled == 0);
}

static void a_chunk_handler_is_told_when_the_rest_never_comes(void) {
  assert_abandoned((pslite_server_options){.chunk = stall_in_chunk});
}

static void a_placed_buffer_comes_back_when_the_rest_never_comes(void) {
  assert_abandoned((pslite_server_options){.place = stall_in_place});
}

/* Frees each buffer as soon as its request completes. Returns the fate. */
static pslite_fate race(struct probe *probe, uint64_t key, uint64_t *random) {
  size_t size = (size_t)64 << random_below(random, 16);
  double delay = (double)random_below(random, 30) * 1e-5;
  bool by_deadline = random_below(random, 2);
  char *buffer = must_allocate(size);
  pattern_fill(buffer, size, PROBE_SEED);
  pslite_ticket *ticket = issue(pslite_push_pull, probe->worker,
                                TRANSFER(KEY(key), VALUES(buffer, size), OUT(buffer, size),
                                         .deadline = by_deadline ? delay + 1e-6 : 0));
  if (!by_deadline && pslite_wait(ticket, delay) == PSLITE_PENDING)
    assert_ok(pslite_cancel(ticket));
  pslite_status status = pslite_wait(ticket, patience());
  if (status == PSLITE_OK)
    assert_true(pattern_matches(buffer, size, key));
  else if (status != PSLITE_LINK_BROKEN)
    assert_fails(status, by_deadline ? PSLITE_TIMED_OUT : PSLITE_CANCELLED, "");
  memset(buffer, 0, size);
  free(buffer);
  pslite_fate fate = fate_at(ticket, (int)(key % 2));
  assert_true(status != PSLITE_OK || fate == PSLITE_FATE_HANDLED);
  pslite_release(ticket);
  return fate;
}

static void fates_are_true_when_cancels_race_with_answers(void) {
  enum { MOST = 300 };
  struct probe *probe = probe_open(job_shared());
  pslite_fate fates[MOST];
  uint64_t random = test_seed();
  size_t count = rounds(MOST);
  for (uint64_t key = 0; key < count; key++)
    fates[key] = race(probe, key, &random);
  await_links(probe);
  for (uint64_t key = 0; key < count; key++) {
    int times = probe_count(probe, key);
    assert_in_range(times, fates[key] == PSLITE_FATE_HANDLED,
                    fates[key] != PSLITE_FATE_NOT_HANDLED);
    assert_true(times == 0 || probe_sighting(probe, probe_find(probe, key))->patterned);
  }
}

static void a_lost_server_fails_its_part_and_no_other(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1));
  struct probe *probe = probe_open(job);
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEYS(0, 2), .command = PROBE_HOLD));
  probe_await(probe, 1);
  probe_answer(probe, (size_t)probe_find(probe, 0));
  assert_usable(probe);
  member_leave(job->servers[1], NULL);
  assert_fails(pslite_wait(ticket, patience()), PSLITE_PEER_LOST, "server 1 at ");
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_HANDLED);
  assert_int_equal(fate_at(ticket, 1), PSLITE_FATE_UNKNOWN);
  pslite_release(ticket);

  pslite_status status = pslite_push(probe->worker, TRANSFER(KEY(1)), &ticket);
  if (status == PSLITE_OK) {
    assert_fails(pslite_wait(ticket, patience()), PSLITE_PEER_LOST, "server 1 at ");
    assert_int_equal(fate_at(ticket, 1), PSLITE_FATE_NOT_HANDLED);
    pslite_release(ticket);
  } else {
    assert_fails(status, PSLITE_PEER_LOST, "server 1 at ");
  }
  assert_ok(perform(pslite_push, probe->worker, TRANSFER(KEY(0))));
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void answering_a_worker_that_has_gone_is_no_failure(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct probe *probe = probe_open(job);
  struct outcome outcome = {0};
  atomic_int releases = 0;
  void *values = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, MIB, &values));
  pattern_fill(values, MIB, PROBE_SEED);
  assert_ok(pslite_push_pull(
      probe->worker, TRANSFER(KEY(0), VALUES(values, MIB), .command = PROBE_HOLD, NOTE(&outcome)),
      NULL));
  pslite_request *request = probe_await(probe, 0)->request;
  member_leave(job->workers[0], NULL);
  assert_true(outcome.calls == 1 && outcome.failures == 1);
  await(job->servers[0]->losses == 1);
  assert_true(pattern_matches(request->values, MIB, PROBE_SEED));
  assert_ok(pslite_reply(request, ANSWER(VALUES(test_memory(MIB), MIB), .released = count_release,
                                         .context = &releases)));
  await(releases == 1);
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_deadline_fails_a_request_that_is_not_answered),
      TEST(deadlines_pass_in_their_order_with_nobody_waiting),
      TEST(a_deadline_that_is_met_has_no_effect),
      TEST(cancelling_a_complete_request_changes_nothing),
      TEST(a_cancelled_pull_is_never_written),
      TEST(a_request_cancelled_before_it_left_is_not_handled),
      TEST(a_cancel_completes_although_the_server_is_stalled),
      TEST(a_stalled_server_never_handles_memory_that_was_taken_back),
      TEST(a_chunk_handler_is_told_when_the_rest_never_comes),
      TEST(a_placed_buffer_comes_back_when_the_rest_never_comes),
      TEST(fates_are_true_when_cancels_race_with_answers),
      TEST(a_lost_server_fails_its_part_and_no_other),
      TEST(answering_a_worker_that_has_gone_is_no_failure),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
