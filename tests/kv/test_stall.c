/* A server that is stalled in a handler is no dead one, and resumes with the right bytes. */
#include "support/probe.h"

/* Four bodies fill the window and are read in place. The rest comes in a head, behind a blocker. */
static void values_taken_back_before_their_last_frame_are_not_handled(void) {
  const size_t size = 64 * KIB + 64;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_WINDOW=64K"}));
  struct probe *first = probe_open(job), *second = probe_open(job);
  void *values = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, size, &values));
  pattern_fill(values, size, PROBE_SEED);
  assert_usable(second);
  pslite_release(probe_block(first, 0));
  pslite_ticket *ticket = issue(pslite_push, first->worker, TRANSFER(KEY(2), VALUES(values, size)));
  pslite_release(
      issue(pslite_push, second->worker, TRANSFER(KEY(0), .command = PROBE_BLOCK, .priority = 1)));
  first->open = true;
  probe_await(second, 1);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  assert_ok(pslite_cancel(ticket));
  assert_fails(settle(ticket), PSLITE_CANCELLED, "");
  memset(values, 0, size);
  second->open = true;
  assert_usable(first);
  if (probe_count(first, 2))
    assert_true(probe_sighting(first, probe_find(first, 2))->patterned);
  job_finish(job);
}

#define SHORT_TIMEOUT "PSLITE_PEER_TIMEOUT=5"
#define PAST_THE_TIMEOUT 6.0

static void an_idle_link_lives_whichever_end_has_the_shorter_timeout(void) {
  struct job *jobs[] = {
      job_start(PLAN(.servers = 1, .workers = 1, .server_settings = {SHORT_TIMEOUT})),
      job_start(PLAN(.servers = 1, .workers = 1, .worker_settings = {SHORT_TIMEOUT}))};
  sleep_for(PAST_THE_TIMEOUT);
  for (size_t i = 0; i < COUNT(jobs); i++) {
    assert_usable(probe_open(jobs[i]));
    job_finish(jobs[i]);
  }
}

/* More frames than a send queue of RDMA holds. Keepalives would take far longer to fill it. */
static void a_server_keeps_sending_during_a_slow_handler(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct probe *probe = probe_open(job);
  pslite_ticket *held[120];
  for (size_t i = 0; i < COUNT(held); i++)
    held[i] = issue(pslite_push, probe->worker, TRANSFER(KEY(2), .command = PROBE_HOLD));
  probe_await(probe, COUNT(held) - 1);
  pslite_ticket *blocker = probe_block(probe, 0);
  pslite_ticket *behind = issue(pslite_push, probe->worker, TRANSFER(KEY(4)));
  for (size_t i = 0; i < COUNT(held); i++) {
    probe_answer(probe, i);
    assert_ok(settle(held[i]));
  }
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(settle(behind));
  job_finish(job);
}

/* The pushes use up the server's receives, so the worker can't fetch the answer's body either. */
static void an_answer_that_waits_for_a_slow_handler_is_no_silence(void) {
  if (!test_van_pins())
    return;
  const size_t size = 16 * KIB;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {SHORT_TIMEOUT},
                                   .server_settings = {"PSLITE_POOL_SIZE=64K"}));
  struct probe *probe = probe_open(job);
  char *out = test_memory(size);
  void *values = patterned(256, PROBE_SEED);
  pslite_ticket *pull =
      issue(pslite_pull, probe->worker, TRANSFER(KEY(2), OUT(out, size), .command = PROBE_HOLD));
  probe_await(probe, 0);
  pslite_ticket *blocker = probe_block(probe, 0);
  for (int i = 0; i < 100; i++)
    pslite_release(issue(pslite_push, probe->worker, TRANSFER(KEY(4), VALUES(values, 256))));
  sleep_for(A_MOMENT);
  probe_answer(probe, 0);
  sleep_for(PAST_THE_TIMEOUT);
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(settle(pull));
  assert_true(pattern_matches(out, size, 2));
  job_finish(job);
}

static void reset_link_behind_handler(struct probe *probe, const void *values, size_t size) {
  pslite_ticket *blocker = probe_block(probe, 0);
  assert_fails(
      perform(pslite_push, probe->worker, TRANSFER(KEY(2), VALUES(values, size), .deadline = 0.01)),
      PSLITE_TIMED_OUT, "");
  assert_fails(settle(blocker), PSLITE_LINK_BROKEN, "was reset");
}

/* On most vans a link can't even connect until the server polls. */
static void a_reset_link_waits_for_a_slow_handler(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {SHORT_TIMEOUT}));
  struct probe *probe = probe_open(job);
  void *values = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, MIB, &values));
  reset_link_behind_handler(probe, values, MIB);
  sleep_for(PAST_THE_TIMEOUT);
  probe->open = true;
  assert_usable(probe);
  job_finish(job);
}

/* The kernel makes the new connection, so it is the greeting that waits. */
static void a_silent_server_is_given_up_when_the_scheduler_goes(void) {
  if (!test_van_is("tcp"))
    return;
  const size_t size = 64 * MIB;
  struct job *job = job_start(
      PLAN(.servers = 1, .workers = 1,
           .settings = {SHORT_TIMEOUT, "PSLITE_START_TIMEOUT=3600", "PSLITE_WINDOW=64M"}));
  struct probe *probe = probe_open(job);
  reset_link_behind_handler(probe, test_memory(size), size);
  sleep_for(4 * A_MOMENT);
  member_leave(&job->members[0], NULL);
  assert_fails(perform(pslite_push, probe->worker, TRANSFER(KEY(2))), PSLITE_PEER_LOST, "server 0");
  probe->open = true;
  job_finish_with(job, PSLITE_PEER_LOST);
}

struct pause {
  atomic_bool begun, over;
};

static void stop_reading(void *context, pslite_ticket *ticket, pslite_status status) {
  struct pause *pause = context;
  (void)ticket;
  expect_ok(status);
  pause->begun = true;
  wait_at_gate(&pause->over);
}

static void hold_the_lane(void *context, pslite_ticket *ticket, pslite_status status) {
  struct pause *pause = context;
  (void)ticket;
  expect(status == PSLITE_TIMED_OUT);
  pause->begun = true;
  wait_at_gate(&pause->over);
}

/* The worker's callback delays its new link until another worker has the server in a handler. */
static void time_in_a_handler_is_not_held_against_a_worker(void) {
  if (!test_van_is("shm"))
    return;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct probe *first = probe_open(job), *second = probe_open(job);
  pslite_worker *other = job_open_worker(job, 1, second->app, 0);
  struct pause *pause = job_memory(job, sizeof *pause);
  void *values = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, MIB, &values));
  assert_ok(perform(pslite_push, other, TRANSFER(KEY(0))));
  member_leave(&job->members[0], NULL);
  await(job->servers[0]->losses == 1);
  pslite_release(probe_block(first, 0));
  assert_ok(pslite_push(first->worker,
                        TRANSFER(KEY(2), VALUES(values, MIB), .deadline = 0.01,
                                 .callback = hold_the_lane, .context = pause),
                        NULL));
  await(pause->begun);
  first->open = true;
  sleep_for(A_MOMENT);
  pslite_ticket *blocker = issue(pslite_push, other, TRANSFER(KEY(0), .command = PROBE_BLOCK));
  probe_await(second, 1);
  pause->over = true;
  sleep_for(2.0);
  second->open = true;
  assert_ok(settle(blocker));
  assert_usable(first);
  assert_int_equal(job->servers[0]->losses, 1);
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void a_slow_handler_behind_a_full_socket_is_no_death(void) {
  if (!test_van_is("tcp"))
    return;
  const size_t size = 8 * MIB;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {SHORT_TIMEOUT}));
  struct probe *probe = probe_open(job);
  struct pause *pause = job_memory(job, sizeof *pause);
  char *out = test_memory(size);
  assert_ok(pslite_push(probe->worker, TRANSFER(KEY(1), .callback = stop_reading, .context = pause),
                        NULL));
  await(pause->begun);
  pslite_ticket *ticket = issue(pslite_pull, probe->worker, TRANSFER(KEY(2), OUT(out, size)));
  await(member_stats(job->servers[0]).sent_bytes >= MIB);
  sleep_for(A_MOMENT);
  pslite_ticket *blocker = probe_block(probe, 0);
  pause->over = true;
  sleep_for(PAST_THE_TIMEOUT);
  probe->open = true;
  assert_ok(settle(blocker));
  assert_ok(settle(ticket));
  assert_true(pattern_matches(out, size, 2));
  job_finish(job);
}

static bool cancel_spares_the_link(struct probe *probe, const void *values, size_t size) {
  pslite_ticket *blocker = probe_block(probe, 0);
  pslite_ticket *ticket = issue(pslite_push, probe->worker, TRANSFER(KEY(2), VALUES(values, size)));
  assert_ok(pslite_cancel(ticket));
  pslite_ticket *held = issue(pslite_push, probe->worker, TRANSFER(KEY(4), .command = PROBE_HOLD));
  probe->open = true;
  assert_fails(settle(ticket), PSLITE_CANCELLED, "");
  bool spared = pslite_wait(held, A_MOMENT) == PSLITE_PENDING;
  assert_ok(pslite_cancel(held));
  (void)settle(held);
  (void)settle(blocker);
  assert_usable(probe);
  return spared;
}

/* A server that gets no processor for a while does lose its link, hence the tries. */
static void cancelling_a_half_sent_push_need_not_reset_the_link(void) {
  const size_t size = 256 * KIB;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_WINDOW=64K"}));
  struct probe *probe = probe_open(job);
  void *values = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, size, &values));
  bool spared = false;
  for (int tries = 0; tries < 20 && !spared; tries++)
    spared = cancel_spares_the_link(probe, values, size);
  assert_true(spared);
  assert_int_equal(probe_count(probe, 2), 0);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(values_taken_back_before_their_last_frame_are_not_handled),
      TEST(an_idle_link_lives_whichever_end_has_the_shorter_timeout),
      TEST(a_server_keeps_sending_during_a_slow_handler),
      TEST(an_answer_that_waits_for_a_slow_handler_is_no_silence),
      TEST(a_reset_link_waits_for_a_slow_handler),
      TEST(a_silent_server_is_given_up_when_the_scheduler_goes),
      TEST(time_in_a_handler_is_not_held_against_a_worker),
      TEST(a_slow_handler_behind_a_full_socket_is_no_death),
      TEST(cancelling_a_half_sent_push_need_not_reset_the_link),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
