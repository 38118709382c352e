/* A thread that the program lends receives in place of the node's own thread. */
#include "pslite/compose.h"
#include "support/probe.h"

struct loan {
  pslite_node *node;
  unsigned role;
  pthread_t thread;
  atomic_bool is_needed, has_returned;
  pslite_status status;
};

static int is_needed(void *context) {
  return ((struct loan *)context)->is_needed;
}

static void *lend(void *context) {
  struct loan *loan = context;
  loan->status = pslite_lend_thread(loan->node, loan->role, is_needed, loan);
  loan->has_returned = true;
  return NULL;
}

static struct loan *begin_loan(struct job *job, struct job_member *member, unsigned role) {
  struct loan *loan = job_memory(job, sizeof *loan);
  loan->node = member->node;
  loan->role = role;
  assert_int_equal(pthread_create(&loan->thread, NULL, lend, loan), 0);
  return loan;
}

static void join_loan(void *context) {
  pthread_join(((struct loan *)context)->thread, NULL);
}

static struct job *start_with_one_thread(void) {
  return job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_THREADS=1"}));
}

/* Each push is a new chance, because the lent thread may not have begun yet. */
static void await_handler_on(struct probe *probe, pthread_t thread) {
  for (size_t i = probe->seen; i < PROBE_MAX_SIGHTINGS; i++) {
    assert_ok(settle(issue(pslite_push, probe->worker, TRANSFER(KEY(2)))));
    if (pthread_equal(probe_await(probe, i)->thread, thread))
      return;
    sleep_for(0.01);
  }
  fail_msg("no handler ran on the lent thread");
}

static void a_lent_thread_runs_the_handler_until_it_is_recalled(void) {
  struct job *job = start_with_one_thread();
  struct probe *probe = probe_open(job);
  struct loan *loan = begin_loan(job, job->servers[0], PSLITE_SERVER);
  await_handler_on(probe, loan->thread);
  sleep_for(A_MOMENT);
  assert_false(loan->has_returned);
  loan->is_needed = true;
  assert_ok(pslite_recall_threads(loan->node, PSLITE_SERVER));
  join_loan(loan);
  assert_ok(loan->status);
  assert_usable(probe);
  job_finish(job);
}

static int has_seen_a_request(void *context) {
  return ((struct probe *)context)->seen != 0;
}

static void the_nodes_thread_takes_over_from_a_lent_one_that_stays_away(void) {
  struct job *job = start_with_one_thread();
  struct probe *probe = probe_open(job);
  pslite_node *server = job->servers[0]->node;
  pslite_ticket *ticket = issue(pslite_push, probe->worker, TRANSFER(KEY(2)));
  assert_ok(settle(ticket));
  assert_ok(pslite_lend_thread(server, PSLITE_SERVER, has_seen_a_request, probe));
  assert_usable(probe);
  job_finish(job);
}

static void a_lent_thread_gives_way_to_a_waiter(void) {
  struct job *job = start_with_one_thread();
  struct probe *probe = probe_open(job);
  struct loan *loan = begin_loan(job, job->workers[0], PSLITE_WORKER);
  for (size_t i = 0; !loan->has_returned; i++) {
    pslite_ticket *held =
        issue(pslite_push, probe->worker, TRANSFER(KEY(2), .command = PROBE_HOLD));
    assert_pending(pslite_wait(held, A_MOMENT));
    probe_answer(probe, i);
    assert_ok(settle(held));
  }
  join_loan(loan);
  job_finish(job);
}

static void a_lent_thread_returns_when_its_node_ends(void) {
  struct job *job = start_with_one_thread();
  struct loan *loan = begin_loan(job, job->servers[0], PSLITE_SERVER);
  assert_ok(pslite_at_end(loan->node, join_loan, loan));
  await_handler_on(probe_open(job), loan->thread);
  job_finish(job);
}

static void only_a_role_of_the_node_can_borrow(void) {
  struct job *job = start_with_one_thread();
  pslite_node *server = job->servers[0]->node;
  assert_fails(pslite_lend_thread(server, PSLITE_WORKER, is_needed, NULL), PSLITE_INVALID, "role");
  assert_fails(pslite_lend_thread(server, PSLITE_SERVER, NULL, NULL), PSLITE_INVALID, "is_needed");
  assert_fails(pslite_recall_threads(server, JOINT), PSLITE_INVALID, "role");
  assert_fails(pslite_recall_threads(NULL, PSLITE_SERVER), PSLITE_INVALID, "NULL");
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_lent_thread_runs_the_handler_until_it_is_recalled),
      TEST(the_nodes_thread_takes_over_from_a_lent_one_that_stays_away),
      TEST(a_lent_thread_gives_way_to_a_waiter),
      TEST(a_lent_thread_returns_when_its_node_ends),
      TEST(only_a_role_of_the_node_can_borrow),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
