/* Barriers, commands and the finish, in a job whose nodes all stay. */
#include "control/rig.h"

#include <stdlib.h>
#include <string.h>

static void a_barrier_waits_for_exactly_its_roles(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 2, 2);
  for (unsigned roles = 1; roles <= RIG_EVERYONE; roles++) {
    struct rig_node *party[5] = {0};
    size_t count = 0;
    for (size_t index = 0; index < rig->node_count; index++)
      if (rig->nodes[index]->settings.roles & roles)
        party[count++] = rig->nodes[index];
    for (size_t index = 1; index < count; index++)
      rig_barrier(&party[index]->call, party[index], roles);
    rig_await_ticks(rig->nodes[0], 1);
    for (size_t index = 1; index < count; index++)
      assert_false(party[index]->call.has_returned);
    rig_barrier(&party[0]->call, party[0], roles);
    for (size_t index = 0; index < count; index++)
      rig_expect(&party[index]->call, PSLITE_OK, NULL);
  }
  assert_int_equal(control_barrier(rig->nodes[1]->control, PSLITE_WORKER, false, &thread_error),
                   PSLITE_INVALID);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void barriers_with_different_roles_are_independent(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 2);
  struct rig_node **nodes = rig->nodes;
  struct rig_call workers[2];
  for (size_t index = 0; index < 2; index++)
    rig_barrier(&nodes[2 + index]->call, nodes[2 + index], RIG_MEMBERS);
  for (size_t index = 0; index < 2; index++)
    rig_barrier(&workers[index], nodes[2 + index], PSLITE_WORKER);
  for (size_t index = 0; index < 2; index++)
    rig_expect(&workers[index], PSLITE_OK, NULL);
  assert_false(nodes[2]->call.has_returned);
  rig_barrier(&nodes[1]->call, nodes[1], RIG_MEMBERS);
  rig_expect_all(rig, PSLITE_OK, NULL);
}

static void two_threads_of_a_node_make_two_barriers(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 1);
  struct rig_call calls[2];
  rig_barrier(&calls[0], rig->nodes[1], RIG_MEMBERS);
  rig_barrier(&calls[1], rig->nodes[1], RIG_MEMBERS);
  assert_int_equal(control_barrier(rig->nodes[2]->control, RIG_MEMBERS, false, &thread_error),
                   PSLITE_OK);
  rig_await_ticks(rig->nodes[0], 1);
  assert_false(calls[0].has_returned && calls[1].has_returned);
  assert_int_equal(control_barrier(rig->nodes[2]->control, RIG_MEMBERS, false, &thread_error),
                   PSLITE_OK);
  rig_expect(&calls[0], PSLITE_OK, NULL);
  rig_expect(&calls[1], PSLITE_OK, NULL);
}

static void a_barrier_fails_for_a_node_that_is_finishing(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 1);
  struct rig_node *worker = rig->nodes[2];
  rig_barrier(&worker->call, worker, RIG_MEMBERS);
  rig_finish(rig->nodes[1]);
  rig_expect(&worker->call, PSLITE_DEADLOCK, "server 0 at 127.0.0.1 has called pslite_finish");
  assert_int_equal(control_barrier(worker->control, RIG_MEMBERS, false, &thread_error),
                   PSLITE_DEADLOCK);
  assert_int_equal(control_barrier(worker->control, PSLITE_WORKER, false, &thread_error),
                   PSLITE_OK);
}

static void a_finishing_node_answers_until_the_last_has_finished(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 1);
  rig_finish(rig->nodes[0]);
  rig_finish(rig->nodes[1]);
  rig_await_ticks(rig->nodes[0], 2);
  rig_send(rig->nodes[2], 7, PSLITE_SERVER, 0, 1, "still there");
  rig_await_note(rig->nodes[2], "reply 7 from server 0, OK: still there");
  assert_false(rig->nodes[1]->call.has_returned);
  rig_finish(rig->nodes[2]);
  rig_expect_all(rig, PSLITE_OK, NULL);
  assert_int_equal(control_barrier(rig->nodes[2]->control, PSLITE_WORKER, false, &thread_error),
                   PSLITE_FINISHED);
}

static void a_command_reaches_each_addressee_once(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 2, 2);
  struct rig_node *scheduler = rig_launch(rig, "scheduler", NULL);
  struct rig_node *joint = rig_launch(rig, "joint", NULL);
  struct rig_node *server = rig_launch(rig, "server", NULL);
  struct rig_node *worker = rig_launch(rig, "worker", NULL);
  rig_expect_all(rig, PSLITE_OK, NULL);

  rig_send(joint, 1, RIG_EVERYONE, PSLITE_EVERY_RANK, 5, "all");
  rig_await_count(&joint->last_replies, 1);
  assert_int_equal(joint->replied_bytes, 4 * strlen("all"));
  assert_true(rig_has_noted(joint, "reply 1 from worker 0, OK: all"));
  assert_true(rig_has_noted(joint, "reply 1 from scheduler 0, OK: all"));
  assert_true(rig_has_noted(server, "command 5 from worker 0"));

  rig_send(scheduler, 2, PSLITE_SERVER, 0, 6, "");
  rig_await_note(scheduler, "reply 2 from server 0, OK");
  rig_await_count(&joint->commands, 2);
  assert_false(rig_has_noted(server, "command 6"));
  assert_false(rig_has_noted(worker, "command 6"));

  rig_send(worker, 3, PSLITE_SERVER, 1, RIG_REJECT, "no\x1b[2J");
  rig_await_note(worker, "REJECTED: server 1 at 127.0.0.1 answered: no\\x1b[2J");
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void a_command_to_a_role_with_no_nodes_completes(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 0, 1);
  rig_send(rig->nodes[1], 1, PSLITE_SERVER, PSLITE_EVERY_RANK, 1, "anyone");
  rig_await_count(&rig->nodes[1]->last_replies, 1);
  assert_true(rig_has_noted(rig->nodes[1], "reply 1 from nobody -1, OK"));
}

static void the_largest_command_and_many_small_ones_arrive(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_TOKEN=correct horse battery staple");
  rig_start_job(rig, 1, 1);
  struct rig_node *worker = rig->nodes[2];
  char *body = calloc(1, PSLITE_MAX_COMMAND_SIZE + 1);
  assert_non_null(body);
  memset(body, 'x', PSLITE_MAX_COMMAND_SIZE);
  rig_send(worker, 1, PSLITE_SERVER, 0, 1, body);
  free(body);
  const int count = 5000;
  for (int index = 0; index < count; index++)
    rig_send(worker, 2, PSLITE_SERVER, 0, 2, "y");
  rig_await_count(&worker->last_replies, count + 1);
  assert_int_equal(worker->replied_bytes, PSLITE_MAX_COMMAND_SIZE + count);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void many_jobs_in_a_row_finish_cleanly(void **state) {
  struct rig *rig = *state;
  int count = getenv("PSLITE_TEST_FULL") ? 500 : 50; // NOLINT(concurrency-mt-unsafe): one thread
  for (int job = 0; job < count; job++) {
    rig_set(rig, "PSLITE_TOKEN=%s", job % 2 ? "correct horse battery staple" : "");
    rig_start_job(rig, 2, 2);
    for (size_t index = 1; index < rig->node_count; index++)
      rig_finish(rig->nodes[index]);
    assert_int_equal(control_finish(rig->nodes[0]->control, NEVER, &thread_error), PSLITE_OK);
    rig_close(rig->nodes[0]);
    rig_expect_all(rig, PSLITE_OK, NULL);
    for (size_t index = 0; index < rig->node_count; index++)
      assert_false(rig_has_noted(rig->nodes[index], "lost"));
    rig_close_all(rig);
  }
}

static void a_job_of_144_nodes_starts_meets_and_finishes(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_TOKEN=correct horse battery staple");
  rig_start_job(rig, 16, 128);
  for (size_t index = 0; index < rig->node_count; index++)
    rig_barrier(&rig->nodes[index]->call, rig->nodes[index], RIG_EVERYONE);
  rig_expect_all(rig, PSLITE_OK, NULL);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(a_barrier_waits_for_exactly_its_roles),
      RIG_TEST(barriers_with_different_roles_are_independent),
      RIG_TEST(two_threads_of_a_node_make_two_barriers),
      RIG_TEST(a_barrier_fails_for_a_node_that_is_finishing),
      RIG_TEST(a_finishing_node_answers_until_the_last_has_finished),
      RIG_TEST(a_command_reaches_each_addressee_once),
      RIG_TEST(a_command_to_a_role_with_no_nodes_completes),
      RIG_TEST(the_largest_command_and_many_small_ones_arrive),
      RIG_TEST(many_jobs_in_a_row_finish_cleanly),
      RIG_TEST(a_job_of_144_nodes_starts_meets_and_finishes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
