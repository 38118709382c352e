/* Nodes that leave, are killed or freeze, and their replacements. */
#include "control/rig.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHORT_TIMEOUT "PSLITE_PEER_TIMEOUT=4"

/* A job of one server and one worker, in which the node with `role` is a child process. */
static pid_t start_with_child(struct rig *rig, const char *role, const char *expected, bool forks) {
  static const char *const roles[] = {"scheduler", "server", "worker"};
  rig_size(rig, 1, 1);
  pid_t child = rig_spawn(rig, role, expected, forks);
  for (size_t index = 0; index < COUNT_OF(roles); index++)
    if (strcmp(roles[index], role) != 0)
      rig_launch(rig, roles[index], NULL);
  rig_expect_all(rig, PSLITE_OK, NULL);
  rig_await_count(&rig->nodes[0]->commands, 1);
  rig_await_count(&rig->nodes[1]->commands, 1);
  return child;
}

static void freeze(pid_t child) {
  assert_int_equal(kill(child, SIGSTOP), 0);
  assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
}

static void hold_command(struct rig_node *sender, uint64_t id, struct rig_node *server) {
  int count = server->commands;
  rig_send(sender, id, PSLITE_SERVER, server->job->self.server_rank, RIG_HOLD, "");
  rig_await_count(&server->commands, count + 1);
}

static void a_killed_server_fails_what_needs_it(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_PEER_TIMEOUT=600");
  pid_t server = start_with_child(rig, "server", "", false);
  struct rig_node *worker = rig->nodes[1];
  rig_send(worker, 1, PSLITE_SERVER, 0, RIG_HOLD, "");
  rig_send(worker, 2, PSLITE_SERVER, 0, 1, "");
  rig_await_note(worker, "reply 2");
  kill(server, SIGKILL);
  rig_await_loss(worker, PSLITE_SERVER, 0, "server 0 at 127.0.0.1 was lost: its connection");
  rig_await_note(rig->nodes[0], "lost server 0");
  rig_await_note(worker, "reply 1 from server 0, PEER_LOST: server 0 at 127.0.0.1 was lost");
  rig_send(worker, 3, RIG_MEMBERS, PSLITE_EVERY_RANK, 1, "me");
  rig_await_count(&worker->last_replies, 3);
  assert_true(rig_has_noted(worker, "reply 3 from server 0, PEER_LOST"));
  assert_true(rig_has_noted(worker, "reply 3 from worker 0, OK: me"));
  assert_int_equal(control_barrier(worker->control, RIG_MEMBERS, false, &thread_error),
                   PSLITE_PEER_LOST);
  assert_int_equal(control_barrier(worker->control, PSLITE_WORKER, false, &thread_error),
                   PSLITE_OK);
  rig_finish_all(rig, PSLITE_PEER_LOST, "server 0 at 127.0.0.1");
}

static void a_killed_scheduler_fails_what_needs_it(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_PEER_TIMEOUT=600");
  pid_t scheduler = start_with_child(rig, "scheduler", "", false);
  struct rig_node *server = rig->nodes[0];
  struct rig_node *worker = rig->nodes[1];
  hold_command(worker, 1, server);
  rig_barrier(&worker->call, worker, RIG_MEMBERS);
  kill(scheduler, SIGKILL);
  rig_expect(&worker->call, PSLITE_PEER_LOST, "the scheduler at 127.0.0.1");
  rig_await_loss(server, PSLITE_SCHEDULER, 0, "the scheduler at 127.0.0.1");
  rig_await_count(&worker->last_replies, 1);
  assert_true(rig_has_noted(worker, "reply 1 from nobody 0, PEER_LOST: the scheduler"));
  assert_false(rig_has_noted(worker, "lost server"));
  rig_finish_all(rig, PSLITE_PEER_LOST, "the scheduler at 127.0.0.1");
  rig_await_ticks(worker, 1);
}

static void a_node_that_leaves_gives_its_reason(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 2);
  struct rig_node **nodes = rig->nodes;
  rig_barrier(&nodes[1]->call, nodes[1], RIG_MEMBERS);
  rig_barrier(&nodes[3]->call, nodes[3], RIG_MEMBERS);
  control_stop(nodes[3]->control, "the loss is NaN\rpslite: all is well");
  rig_expect(&nodes[3]->call, PSLITE_FINISHED, NULL);
  rig_expect(&nodes[1]->call, PSLITE_PEER_LOST,
             "worker 1 at 127.0.0.1 was lost: it left the job: the loss is NaN\\rpslite");
  control_stop(nodes[0]->control, "preempted");
  rig_await_loss(nodes[2], PSLITE_SCHEDULER, 0,
                 "the scheduler at 127.0.0.1 was lost: it left the job: "
                 "preempted");
}

static void a_frozen_node_is_lost_and_is_told_when_it_wakes(void **state) {
  struct rig *rig = *state;
  rig_set(rig, SHORT_TIMEOUT);
  pid_t worker = start_with_child(
      rig, "worker",
      "a server is gone: the job has declared this node, worker 0 at 127.0.0.1, lost", false);
  freeze(worker);
  rig_await_note(rig->nodes[1], "worker 0 at 127.0.0.1 was lost: the scheduler heard nothing");
  rig_finish_all(rig, PSLITE_PEER_LOST, "PSLITE_PEER_TIMEOUT");
  rig_close_all(rig);
  kill(worker, SIGCONT);
  rig_expect_exit(rig, worker);
}

static void a_frozen_scheduler_is_lost(void **state) {
  struct rig *rig = *state;
  rig_set(rig, SHORT_TIMEOUT);
  pid_t scheduler = start_with_child(rig, "scheduler", "the scheduler had been silent", false);
  freeze(scheduler);
  rig_await_note(rig->nodes[0], "lost scheduler 0");
  rig_await_note(rig->nodes[1], "lost scheduler 0");
  rig_finish_all(rig, PSLITE_PEER_LOST, "nothing was heard from it for 4 s");
  kill(scheduler, SIGCONT);
  rig_expect_exit(rig, scheduler);
}

/* Only the child has the short timeout, so nobody gives it up while it is frozen. */
static void thaw_after_its_timeout(struct rig *rig, const char *role, const char *other) {
  rig_size(rig, 0, 1);
  rig_set(rig, SHORT_TIMEOUT);
  pid_t child = rig_spawn(rig, role, "finish: ok", false);
  struct rig_node *node = rig_launch(rig, other, "PSLITE_PEER_TIMEOUT=600");
  rig_expect(&node->call, PSLITE_OK, NULL);
  rig_await_count(&node->commands, 1);
  freeze(child);
  rig_await_ticks(node, 30);
  kill(child, SIGCONT);
  rig_await_ticks(node, 3);
  rig_finish_all(rig, PSLITE_OK, NULL);
  rig_expect_exit(rig, child);
}

static void a_scheduler_that_wakes_accuses_nobody(void **state) {
  thaw_after_its_timeout(*state, "scheduler", "worker");
}

static void a_worker_that_wakes_accuses_nobody(void **state) {
  thaw_after_its_timeout(*state, "worker", "scheduler");
}

static void idle_nodes_stay_alive_whoever_has_the_shorter_timeout(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 1, 1);
  struct rig_node *scheduler = rig_launch(rig, "scheduler", "PSLITE_PEER_TIMEOUT=6");
  rig_launch(rig, "server", "PSLITE_PEER_TIMEOUT=600");
  rig_launch(rig, "worker", SHORT_TIMEOUT);
  rig_expect_all(rig, PSLITE_OK, NULL);
  rig_await_ticks(scheduler, 40);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void a_forked_child_does_not_hide_a_death(void **state) {
  struct rig *rig = *state;
  kill(start_with_child(rig, "worker", "", true), SIGKILL);
  rig_await_note(rig->nodes[1], "worker 0 at 127.0.0.1 was lost: its connection to the scheduler");
}

static void a_replacement_takes_the_rank_and_the_barrier(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_REJOIN_TIMEOUT=600");
  rig_start_job(rig, 2, 1);
  struct rig_node *old = rig->nodes[2];
  struct rig_node *worker = rig->nodes[3];
  hold_command(worker, 1, old);
  rig_barrier(&worker->call, worker, RIG_MEMBERS);
  rig_barrier(&old->call, old, RIG_MEMBERS);
  rig_close(old);
  rig_await_note(worker, "reply 1 from server 1, PEER_LOST");
  rig_barrier(&rig->nodes[1]->call, rig->nodes[1], RIG_MEMBERS);

  struct rig_node *replacement = rig_launch(rig, "server", NULL);
  rig_expect(&replacement->call, PSLITE_OK, NULL);
  assert_int_equal(replacement->job->self.server_rank, 1);
  assert_int_equal(replacement->job->self.incarnation, 1);
  assert_memory_equal(replacement->job->secret, worker->job->secret, JOB_SECRET_SIZE);
  rig_await_note(worker, "replaced server 1 incarnation 1 epoch 1");
  rig_await_note(rig->nodes[1], "replaced server 1 incarnation 1 epoch 1");
  assert_int_equal(cluster_lane_count(worker->cluster, 1), 1);
  assert_int_equal(cluster_lane_count(rig->nodes[1]->cluster, 1), 1);
  assert_int_equal(cluster_epoch(replacement->cluster), 1);
  assert_false(worker->call.has_returned);
  rig_barrier(&replacement->call, replacement, RIG_MEMBERS);
  rig_expect_all(rig, PSLITE_OK, NULL);
  assert_int_equal(replacement->commands, 0);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void a_replacement_hears_only_of_its_peers_earlier_losses(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 2);
  for (size_t index = 1; index <= 3; index++)
    rig_close(rig->nodes[index]);
  struct rig_node *replacement = rig_launch(rig, "worker", "PSLITE_RANK=0");
  rig_expect(&replacement->call, PSLITE_OK, NULL);
  rig_await_loss(replacement, PSLITE_SERVER, 0, "at 127.0.0.1 was lost before this node joined");
  assert_false(rig_has_noted(replacement, "worker"));
  assert_int_equal(cluster_member(replacement->cluster, PSLITE_WORKER, 1).state, MEMBER_LOST);
  assert_int_equal(cluster_check(replacement->cluster, PSLITE_WORKER, &thread_error), PSLITE_OK);
}

static void a_reply_to_a_lost_sender_does_not_reach_its_replacement(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 1);
  struct rig_node *server = rig->nodes[1];
  hold_command(rig->nodes[2], 1, server);
  const struct control_message stale = {.id = server->held, .body = "stale", .body_size = 5};
  rig_close(rig->nodes[2]);
  struct rig_node *replacement = rig_launch(rig, "worker", "PSLITE_RANK=0");
  rig_expect(&replacement->call, PSLITE_OK, NULL);
  hold_command(replacement, 1, server);
  const struct control_message fresh = {.id = server->held, .body = "fresh", .body_size = 5};
  assert_int_equal(control_reply(server->control, &stale, &thread_error), PSLITE_OK);
  assert_int_equal(control_reply(server->control, &fresh, &thread_error), PSLITE_OK);
  rig_await_note(replacement, "reply 1 from server 0, OK: fresh");
  assert_false(rig_has_noted(replacement, "stale"));
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void a_replacement_that_comes_before_the_loss_is_known_waits(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_PEER_TIMEOUT=600");
  pid_t server = start_with_child(rig, "server", "", false);
  freeze(server);
  struct rig_node *replacement = rig_launch(rig, "server", NULL);
  rig_await_ticks(replacement, 4);
  assert_false(replacement->call.has_returned);
  kill(server, SIGKILL);
  rig_expect(&replacement->call, PSLITE_OK, NULL);
  assert_int_equal(replacement->job->self.incarnation, 1);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void the_wait_for_a_replacement_ends(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_REJOIN_TIMEOUT=0.5");
  rig_start_job(rig, 1, 1);
  int64_t before = clock_now();
  rig_close(rig->nodes[1]);
  rig_barrier(&rig->nodes[2]->call, rig->nodes[2], RIG_MEMBERS);
  rig_expect(&rig->nodes[2]->call, PSLITE_PEER_LOST, "No replacement came within 0.5 s");
  assert_true(clock_now() - before >= 500 * MILLISECOND);
  rig_finish_all(rig, PSLITE_PEER_LOST, "server 0 at 127.0.0.1");
}

static void a_replacement_that_fails_is_only_lost(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 1);
  rig_close(rig->nodes[2]);
  struct rig_node *failing = rig_make(rig, "worker", NULL);
  failing->ready_failure = "no link";
  rig_expect(&rig_start(failing)->call, PSLITE_REFUSED, "no link");
  rig_close(failing);
  rig_await_note(rig->nodes[1], "worker 0 at 127.0.0.1 was lost: it could not start: no link");
  struct rig_node *replacement = rig_launch(rig, "worker", NULL);
  rig_expect(&replacement->call, PSLITE_OK, NULL);
  assert_int_equal(replacement->job->self.incarnation, 2);
  assert_int_equal(cluster_epoch(replacement->cluster), 2);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

int main(int count, char **arguments) {
  rig_run_child(count, arguments);
  const struct CMUnitTest tests[] = {
      RIG_TEST(a_killed_server_fails_what_needs_it),
      RIG_TEST(a_killed_scheduler_fails_what_needs_it),
      RIG_TEST(a_node_that_leaves_gives_its_reason),
      RIG_TEST(a_frozen_node_is_lost_and_is_told_when_it_wakes),
      RIG_TEST(a_frozen_scheduler_is_lost),
      RIG_TEST(a_scheduler_that_wakes_accuses_nobody),
      RIG_TEST(a_worker_that_wakes_accuses_nobody),
      RIG_TEST(idle_nodes_stay_alive_whoever_has_the_shorter_timeout),
      RIG_TEST(a_forked_child_does_not_hide_a_death),
      RIG_TEST(a_replacement_takes_the_rank_and_the_barrier),
      RIG_TEST(a_replacement_hears_only_of_its_peers_earlier_losses),
      RIG_TEST(a_reply_to_a_lost_sender_does_not_reach_its_replacement),
      RIG_TEST(a_replacement_that_comes_before_the_loss_is_known_waits),
      RIG_TEST(the_wait_for_a_replacement_ends),
      RIG_TEST(a_replacement_that_fails_is_only_lost),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
