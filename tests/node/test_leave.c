/* A node that leaves is lost to the others. tests/faults has the deaths of real processes. */
#include "support/probe.h"

static void await_loss(struct job_member *member, unsigned role, int rank) {
  await(member->losses > 0);
  assert_true(member->losses == 1 && member->changed_role == role && member->changed_rank == rank);
  assert_int_equal(member_peer(member, role, rank).state, PSLITE_PEER_STATE_LOST);
}

static void everyone_is_told_who_left_and_why(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct probe *probe = probe_open(job);
  member_begin_barrier(job->workers[0], PSLITE_WORKER);
  member_leave(job->workers[1], "out of data");
  assert_fails(member_join(job->workers[0]), PSLITE_PEER_LOST, "worker 1 at ");
  assert_contains(job->workers[0]->error, "out of data");
  for (int i = 0; i < job->member_count; i++)
    if (job->members[i].node)
      await_loss(&job->members[i], PSLITE_WORKER, 1);
  assert_usable(probe);
  assert_ok(pslite_barrier(job->servers[0]->node, PSLITE_SERVER));
  member_begin_finish(&job->members[0]);
  member_begin_finish(job->servers[0]);
  member_begin_finish(job->workers[0]);
  assert_fails(member_join(job->servers[0]), PSLITE_PEER_LOST, "out of data");
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void leaving_fails_the_nodes_own_requests(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct probe *probe = probe_open(job);
  struct outcome outcome = {0};
  char *values = patterned(MIB, PROBE_SEED);
  probe_block(probe, 0);
  for (int i = 0; i < 12; i++)
    assert_ok(
        pslite_push(probe->worker, TRANSFER(KEY(1), VALUES(values, MIB), NOTE(&outcome)), NULL));
  member_leave(job->workers[0], NULL);
  assert_true(outcome.calls == 12 && outcome.failures == 12);
  memset(values, 0, MIB);
  probe->open = true;
  await_loss(job->servers[0], PSLITE_WORKER, 0);
  for (size_t i = 0; i < probe->seen; i++)
    assert_true(probe_sighting(probe, i)->patterned);
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void a_joint_node_is_lost_in_both_roles(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct job_member *survivor = job->workers[0], *other = job->workers[1];
  int server_rank = pslite_rank(other->node, PSLITE_SERVER);
  member_leave(other, NULL);
  await(survivor->losses == 2);
  assert_int_equal(member_peer(survivor, PSLITE_WORKER, 1).state, PSLITE_PEER_STATE_LOST);
  assert_int_equal(member_peer(survivor, PSLITE_SERVER, server_rank).state, PSLITE_PEER_STATE_LOST);
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void a_job_with_a_replacement_finishes_well(void) {
  struct job *job =
      job_start(PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_REJOIN_TIMEOUT=600"}));
  struct probe *probe = probe_open(job);
  struct job_member *server = job->servers[1], *worker = job->workers[0];
  member_leave(server, NULL);
  await_loss(worker, PSLITE_SERVER, 1);
  member_begin_barrier(job->servers[0], PSLITE_SERVER);
  member_begin_start(server);
  assert_ok(member_join(server));
  assert_int_equal(pslite_rank(server->node, PSLITE_SERVER), 1);
  assert_int_equal(member_peer(server, PSLITE_SERVER, 1).incarnation, 1);
  assert_ok(pslite_barrier(server->node, PSLITE_SERVER));
  assert_ok(member_join(job->servers[0]));
  probe_serve(probe, 1, 0);
  await(worker->replacements == 1);
  pslite_peer_info info = member_peer(worker, PSLITE_SERVER, 1);
  assert_true(info.state == PSLITE_PEER_STATE_ALIVE && info.incarnation == 1);
  assert_usable(probe);
  job_finish(job);
}

static void pushes_outlive_the_scheduler(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct probe *probe = probe_open(job);
  member_leave(&job->members[0], NULL);
  await_loss(job->workers[0], PSLITE_SCHEDULER, 0);
  assert_fails(pslite_barrier(job->workers[0]->node, PSLITE_WORKER), PSLITE_PEER_LOST, "scheduler");
  member_begin_finish(job->servers[0]);
  sleep_for(2 * A_MOMENT);
  assert_usable(probe);
  assert_false(job->servers[0]->returned);
  job_finish_with(job, PSLITE_PEER_LOST);
}

struct watcher {
  pslite_node *node;
  atomic_int lost_rank, finished_rank;
  int endings[2], ending_count;
};

static void reply_at_once(void *context, pslite_request *request) {
  (void)context;
  expect_ok(pslite_reply(request, NULL));
}

static void note_worker(void *context, int rank, pslite_peer_state state) {
  struct watcher *watcher = context;
  expect(state != PSLITE_PEER_STATE_ALIVE);
  expect(pslite_leave(watcher->node, NULL) == PSLITE_DEADLOCK);
  *(state == PSLITE_PEER_STATE_LOST ? &watcher->lost_rank : &watcher->finished_rank) = rank;
}

static void end_first(void *context) {
  struct watcher *watcher = context;
  watcher->endings[watcher->ending_count++] = 1;
}

static void end_second(void *context) {
  struct watcher *watcher = context;
  watcher->endings[watcher->ending_count++] = 2;
}

static void a_handler_hears_of_lost_workers_and_of_the_end(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct watcher watcher = {.node = job->servers[0]->node, .lost_rank = -1, .finished_rank = -1};
  job_serve(job, (pslite_server_options){
                     .handle = reply_at_once, .worker_changed = note_worker, .context = &watcher});
  assert_ok(pslite_at_end(job->servers[0]->node, end_first, &watcher));
  assert_ok(pslite_at_end(job->servers[0]->node, end_second, &watcher));
  member_leave(job->workers[1], NULL);
  await(watcher.lost_rank == 1);
  member_begin_finish(job->workers[0]);
  await(watcher.finished_rank == 0);
  assert_int_equal(member_peer(job->servers[0], PSLITE_WORKER, 0).state,
                   PSLITE_PEER_STATE_FINISHED);
  assert_int_equal(watcher.ending_count, 0);
  job_finish_with(job, PSLITE_PEER_LOST);
  assert_true(watcher.ending_count == 2 && watcher.endings[0] == 2 && watcher.endings[1] == 1);
}

static void depart(struct job_member *member) {
  assert_ok(pslite_finish_within(member->node, A_MOMENT));
  member->node = NULL;
}

static void a_node_that_departs_is_no_loss(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct probe *probe = probe_open(job);
  depart(job->workers[1]);
  await(member_peer(job->workers[0], PSLITE_WORKER, 1).state == PSLITE_PEER_STATE_FINISHED);
  assert_usable(probe);
  depart(job->servers[0]);
  assert_fails(perform(pslite_push, probe->worker, TRANSFER(KEY(0))), PSLITE_PEER_LOST, "server 0");
  for (int i = 0; i < job->member_count; i++)
    assert_true(job->members[i].losses == 0 && member_logged(&job->members[i], "lost") == 0);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(everyone_is_told_who_left_and_why),
      TEST(leaving_fails_the_nodes_own_requests),
      TEST(a_joint_node_is_lost_in_both_roles),
      TEST(a_job_with_a_replacement_finishes_well),
      TEST(pushes_outlive_the_scheduler),
      TEST(a_handler_hears_of_lost_workers_and_of_the_end),
      TEST(a_node_that_departs_is_no_loss),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
