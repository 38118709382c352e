/* The public calls that drain a server, and what servers that come and go mean for barriers,
 * commands and the finish. */
#include "pslite/inspect.h"
#include "support/harness.h"
#include "support/requests.h"
#include "support/resizing.h"

/* For a program that is no node of the job. */
static const pslite_options *from_outside(struct job *job) {
  static char port[40];
  static const char *settings[] = {port, "DMLC_PS_ROOT_URI=127.0.0.1", NULL};
  static const pslite_options options = {
      .struct_size = sizeof options, .settings = settings, .flags = PSLITE_IGNORE_ENVIRONMENT};
  (void)snprintf(port, sizeof port, "DMLC_PS_ROOT_PORT=%d", job->port);
  return &options;
}

static pslite_status request_drain(struct job *job, int rank) {
  return pslite_request_drain(from_outside(job), rank, patience());
}

static void note_refusal(void *context, const char *reason) {
  atomic_store((atomic_bool *)context, strstr(reason, "last server") != NULL);
}

static void a_server_that_waits_in_finish_is_drained_from_outside(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1));
  member_begin_finish(job->servers[0]);
  assert_ok(request_drain(job, 0));
  assert_ok(member_join(job->servers[0]));
  assert_ok(request_drain(job, 0));
  expect_fails(request_drain(job, 1), PSLITE_REFUSED, "last server");
  expect_fails(request_drain(job, 2), PSLITE_INVALID, "no server 2");
  await(member_peer(job->workers[0], PSLITE_SERVER, 0).state == PSLITE_PEER_STATE_FINISHED);
  assert_int_equal(job->workers[0]->losses, 0);
  job_finish(job);
}

static void a_server_drains_itself_unless_it_is_the_last(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1));
  assert_ok(pslite_drain(job->servers[1]->node, 1));
  member_begin_finish(job->servers[1]);
  assert_ok(member_join(job->servers[1]));
  atomic_bool *is_refused = job_memory(job, sizeof *is_refused);
  assert_ok(pslite_begin_drain(job->servers[0]->node, note_refusal, is_refused));
  await(*is_refused);
  expect_fails(pslite_begin_drain(job->workers[0]->node, NULL, NULL), PSLITE_INVALID,
               "not a server");
  job_finish(job);
}

static void a_joint_node_cannot_be_drained(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  expect_fails(pslite_drain(job->workers[0]->node, 1), PSLITE_REFUSED, "a worker too");
  job_finish(job);
}

static void barriers_wait_neither_for_joiners_nor_for_vacant_ranks(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1));
  struct job_member *worker = job->workers[0];
  member_begin_barrier(worker, JOINT);
  struct job_member *joiner = job_add_server(job);
  assert_ok(pslite_barrier(joiner->node, JOINT));
  job_drain_server(job, 1);
  assert_false(worker->returned);
  assert_ok(pslite_barrier(job->servers[0]->node, JOINT));
  assert_ok(member_join(worker));
  assert_int_equal(pslite_count(worker->node, PSLITE_SERVER), 3);
  job_finish(job);
}

struct stall {
  atomic_bool has_begun, may_end;
};

static void stall_thread(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  (void)status;
  struct stall *stall = context;
  stall->has_begun = true;
  wait_at_gate(&stall->may_end);
}

/* The worker makes no link while a callback occupies its only thread. */
static void a_joiner_gets_no_shard_until_the_workers_have_reached_it(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_THREADS=1"}));
  const pslite_aggregate_options sums = {.struct_size = sizeof sums};
  assert_ok(pslite_aggregate(job->servers[0]->node, &sums));
  struct stall *stall = job_memory(job, sizeof *stall);
  static const float value = 1;
  assert_ok(pslite_push(
      job_open_worker(job, 0, 0, 0),
      TRANSFER(KEY(0), VALUES(&value, sizeof value), .callback = stall_thread, .context = stall),
      NULL));
  await(stall->has_begun);
  assert_ok(pslite_aggregate(job_add_server(job)->node, &sums));
  sleep_for(4 * A_MOMENT);
  pslite_job_report *report = NULL;
  assert_ok(pslite_inspect_job(from_outside(job), patience(), &report));
  expect(report->map_epoch == 0);
  pslite_free_report(report);
  stall->may_end = true;
  job_await_shards(job);
  job_finish(job);
}

static void reply_at_once(void *context, pslite_message *request) {
  (void)context;
  expect_ok(pslite_reply_command(request, NULL, 0));
}

static void a_command_to_every_server_skips_vacant_ranks(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  job_lose_server(job, 0);
  pslite_command command = {
      .struct_size = sizeof command, .roles = PSLITE_SERVER, .rank = PSLITE_EVERY_RANK};
  assert_ok(pslite_serve_commands(job->servers[1]->node, 0, reply_at_once, NULL));
  pslite_ticket *ticket;
  assert_ok(pslite_send_command(job->workers[0]->node, &command, &ticket));
  assert_ok(pslite_wait(ticket, patience()));
  pslite_release(ticket);
  await(member_logged(job->workers[0], "No value is lost"));
  job_finish(job);
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(a_server_that_waits_in_finish_is_drained_from_outside),
                               TEST(a_server_drains_itself_unless_it_is_the_last),
                               TEST(a_joint_node_cannot_be_drained),
                               TEST(barriers_wait_neither_for_joiners_nor_for_vacant_ranks),
                               TEST(a_joiner_gets_no_shard_until_the_workers_have_reached_it),
                               TEST(a_command_to_every_server_skips_vacant_ranks)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
