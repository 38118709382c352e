/* Joining: order, ranks, refusals, and starts that fail. */
#include "control/rig.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static struct rig_node *launch_at(struct rig *rig, const char *role, const char *host) {
  struct rig_node *node = rig_make(rig, role, NULL);
  /* Control only passes the advertised address on; it connects to the scheduler's. */
  (void)snprintf(node->hosts.advertised, sizeof node->hosts.advertised, "%s", host);
  return rig_start(node);
}

static struct member member_of(struct rig_node *node, unsigned role, int rank) {
  return cluster_member(node->cluster, role, rank);
}

static void nodes_that_start_before_the_scheduler_join_it(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 1, 1);
  struct rig_node *worker = rig_launch(rig, "worker", NULL);
  struct rig_node *server = launch_at(rig, "server", "127.0.0.9");
  rig_await_ticks(worker, 1);
  struct rig_node *scheduler = rig_launch(rig, "scheduler", NULL);
  rig_expect_all(rig, PSLITE_OK, NULL);

  assert_string_equal(member_of(worker, PSLITE_SERVER, 0).host, "127.0.0.9");
  assert_true(member_of(worker, PSLITE_SERVER, 0).is_on_this_machine);
  assert_int_equal(cluster_lane_count(worker->cluster, 0), 1);
  assert_int_equal(cluster_lane_count(server->cluster, 0), 1);
  assert_string_equal(member_of(server, PSLITE_WORKER, 0).host, "127.0.0.1");
  assert_string_equal(member_of(server, PSLITE_SCHEDULER, 0).host, "127.0.0.1");
  assert_int_equal(cluster_epoch(server->cluster), 0);
  assert_memory_equal(worker->job->secret, server->job->secret, JOB_SECRET_SIZE);
  assert_memory_equal(worker->job->secret, scheduler->job->secret, JOB_SECRET_SIZE);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void each_job_has_its_own_secret(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_TOKEN=correct horse battery staple");
  rig_start_job(rig, 1, 1);
  struct control_job first = *rig->nodes[1]->job;
  rig_close_all(rig);
  rig_start_job(rig, 1, 1);
  assert_memory_not_equal(first.secret, rig->nodes[1]->job->secret, JOB_SECRET_SIZE);
}

static void ranks_follow_hosts_whatever_the_order_of_arrival(void **state) {
  static const char *const hosts[] = {"127.0.0.2", "127.0.0.9", "127.0.0.10"};
  struct rig *rig = *state;
  rig_size(rig, 0, 3);
  for (int first = 0; first < 3; first++) {
    rig_launch(rig, "scheduler", NULL);
    for (int index = 0; index < 3; index++)
      rig_await_ticks(launch_at(rig, "worker", hosts[(first + index) % 3]), index < 2);
    rig_expect_all(rig, PSLITE_OK, NULL);
    for (int index = 0; index < 3; index++)
      assert_int_equal(rig->nodes[1 + index]->job->self.worker_rank, (first + index) % 3);
    rig_close_all(rig);
  }
}

static void ordered_hosts_decide_the_ranks_that_nobody_chose(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 0, 4);
  struct rig_node *scheduler =
      rig_launch(rig, "scheduler", "BYTEPS_ORDERED_HOSTS=127.0.0.7:80,127.0.0.1,127.0.0.3");
  struct rig_node *unlisted = launch_at(rig, "worker", "127.0.0.2");
  struct rig_node *second = launch_at(rig, "worker", "127.0.0.3");
  struct rig_node *first = launch_at(rig, "worker", "127.0.0.7");
  struct rig_node *chosen = rig_launch(rig, "worker", "PSLITE_RANK=3");
  rig_expect_all(rig, PSLITE_OK, NULL);
  assert_int_equal(first->job->self.worker_rank, 0);
  assert_int_equal(second->job->self.worker_rank, 1);
  assert_int_equal(unlisted->job->self.worker_rank, 2);
  assert_int_equal(chosen->job->self.worker_rank, 3);
  assert_true(rig_has_noted(scheduler, "127.0.0.2 is not in BYTEPS_ORDERED_HOSTS"));
}

static void ordered_hosts_hold_when_only_the_nodes_have_them(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 0, 2);
  rig_launch(rig, "scheduler", NULL);
  rig_set(rig, "BYTEPS_ORDERED_HOSTS=127.0.0.3,127.0.0.2");
  struct rig_node *second = launch_at(rig, "worker", "127.0.0.2");
  launch_at(rig, "worker", "127.0.0.3");
  rig_expect_all(rig, PSLITE_OK, NULL);
  assert_int_equal(second->job->self.worker_rank, 1);
}

static void mixed_mode_ranks_the_servers_without_workers_first(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 3, 1);
  rig_launch(rig, "scheduler", "BYTEPS_ENABLE_MIXED_MODE=1");
  struct rig_node *beside_worker = launch_at(rig, "server", "127.0.0.2");
  launch_at(rig, "worker", "127.0.0.2");
  launch_at(rig, "server", "127.0.0.3");
  launch_at(rig, "server", "127.0.0.4");
  rig_expect_all(rig, PSLITE_OK, NULL);
  assert_int_equal(beside_worker->job->self.server_rank, 2);
}

static void a_joint_node_gets_one_number_for_both_roles(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 2, 3);
  rig_launch(rig, "scheduler", NULL);
  rig_launch(rig, "worker", "PSLITE_RANK=0");
  rig_launch(rig, "worker", NULL);
  rig_launch(rig, "server", NULL);
  struct rig_node *joint = launch_at(rig, "joint", "127.0.0.2");
  rig_expect_all(rig, PSLITE_OK, NULL);
  assert_int_equal(joint->job->self.roles, RIG_MEMBERS);
  assert_int_equal(joint->job->self.server_rank, 1);
  assert_int_equal(joint->job->self.worker_rank, 1);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void a_link_given_up_before_the_start_is_reported_after_it(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 1, 1);
  rig_launch(rig, "scheduler", NULL);
  struct rig_node *server = rig_launch(rig, "server", NULL);
  struct rig_node *worker = rig_make(rig, "worker", NULL);
  worker->early_cut = &(struct cut){.role = PSLITE_SERVER, .reason = "no route"};
  rig_start(worker);
  rig_expect_all(rig, PSLITE_OK, NULL);
  rig_await_note(server, "cut by worker 0: no route");
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void expect_refusal(struct rig *rig, const char *role, const char *setting,
                           const char *reason) {
  struct rig_node *node = rig_launch(rig, role, setting);
  rig_expect(&node->call, PSLITE_REFUSED, reason);
  assert_null(strstr(node->call.message, "horse"));
  assert_false(rig_has_noted(node, "horse"));
  rig_close(node);
}

static void a_node_that_does_not_fit_is_refused_and_the_job_goes_on(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_JOB_ID=tuesday");
  rig_set(rig, "PSLITE_TOKEN=correct horse battery staple");
  rig_start_job(rig, 1, 2);
  expect_refusal(rig, "worker", NULL, "one worker too many");
  expect_refusal(rig, "joint", NULL, "one server too many");
  expect_refusal(rig, "worker", "PSLITE_RANK=1", "already taken by worker 1 at 127.0.0.1");
  expect_refusal(rig, "worker", "DMLC_NUM_WORKER=3", "DMLC_NUM_WORKER=3, and the scheduler has");
  expect_refusal(rig, "worker", "DMLC_NUM_SERVER=2", "DMLC_NUM_SERVER=2, and the scheduler has");
  expect_refusal(rig, "worker", "PSLITE_JOB_ID=monday", "its job id is \"monday\"");
  expect_refusal(rig, "worker", "PSLITE_JOB_ID=", "its job id is \"\"");
  expect_refusal(rig, "worker", "PSLITE_ENCRYPT=1", "PSLITE_ENCRYPT=1, and the scheduler has");
  expect_refusal(rig, "worker", "PSLITE_TOKEN=wrong horse battery staple", "token is not the");
  rig_set(rig, "PSLITE_TOKEN=");
  expect_refusal(rig, "worker", NULL, ".pslite-token. Replace that file with a copy");
  expect_refusal(rig, "worker", "PSLITE_ALLOW_ANYONE=1", "the job needs a token");
  assert_true(rig_has_noted(rig->nodes[0], "refused a node at 127.0.0.1: it is one worker too"));
  assert_false(rig_has_noted(rig->nodes[0], "horse"));
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void a_token_is_refused_by_a_job_that_has_none(void **state) {
  struct rig *rig = *state;
  rig_set(rig, "PSLITE_ALLOW_ANYONE=1");
  rig_start_job(rig, 1, 1);
  expect_refusal(rig, "worker", "PSLITE_TOKEN=correct horse battery staple", "open to anyone");
  expect_refusal(rig, "worker", "PSLITE_ALLOW_ANYONE=0", "open to anyone");
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void waiting_nodes_say_for_what_and_a_place_is_held_once(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 1, 2);
  struct rig_node *scheduler = rig_launch(rig, "scheduler", NULL);
  struct rig_node *server = rig_launch(rig, "server", NULL);
  struct rig_node *leaver = rig_launch(rig, "worker", "PSLITE_RANK=1");
  rig_await_note(server, "waiting for the job to start: 1 of 2 workers have joined");
  rig_await_note(scheduler, "waiting for the job to start: 1 of 2 workers have joined");
  expect_refusal(rig, "worker", "PSLITE_RANK=1", "already taken");
  expect_refusal(rig, "server", NULL, "one server too many");

  control_stop(leaver->control, "changed its mind");
  rig_expect(&leaver->call, PSLITE_FINISHED, NULL);
  rig_close(leaver);
  rig_await_note(scheduler, "Its place is free again");
  struct rig_node *replacement = rig_launch(rig, "worker", "PSLITE_RANK=1");
  rig_launch(rig, "worker", NULL);
  rig_expect_all(rig, PSLITE_OK, NULL);
  assert_int_equal(replacement->job->self.incarnation, 0);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static void the_first_start_timeout_fails_all_with_the_counts(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 0, 2);
  rig_launch(rig, "scheduler", NULL);
  rig_launch(rig, "worker", "PSLITE_START_TIMEOUT=3");
  rig_expect_all(rig, PSLITE_TIMED_OUT, "within 3 s: 1 of 2 workers have joined");
}

static void a_node_with_no_scheduler_times_out(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 1, 1);
  rig_expect(&rig_launch(rig, "worker", "PSLITE_START_TIMEOUT=0.3")->call, PSLITE_TIMED_OUT,
             "does not answer");
}

static void a_node_that_cannot_run_fails_the_start_for_latecomers_too(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 1, 1);
  struct rig_node *scheduler = rig_launch(rig, "scheduler", NULL);
  struct rig_node *server = rig_make(rig, "server", NULL);
  server->join_failure = "no van works";
  rig_expect(&rig_start(server)->call, PSLITE_REFUSED, "no van works");
  rig_close(server);
  rig_expect(&scheduler->call, PSLITE_PEER_LOST, NULL);
  rig_launch(rig, "worker", NULL);
  rig_expect_all(rig, PSLITE_PEER_LOST, "a server at 127.0.0.1 could not start: no van works");
}

static void a_node_that_cannot_link_fails_the_start(void **state) {
  struct rig *rig = *state;
  rig_size(rig, 1, 1);
  rig_launch(rig, "scheduler", NULL);
  struct rig_node *server = rig_launch(rig, "server", NULL);
  struct rig_node *worker = rig_make(rig, "worker", NULL);
  worker->ready_failure = "no link";
  rig_expect(&rig_start(worker)->call, PSLITE_REFUSED, "no link");
  rig_close(worker);
  rig_expect_all(rig, PSLITE_PEER_LOST, "worker 0 at 127.0.0.1 could not start: no link");
  assert_int_equal(control_start_failure(server->control, &thread_error), PSLITE_PEER_LOST);
}

static void a_busy_port_says_so(void **state) {
  struct rig *rig = *state;
  rig_start_job(rig, 1, 1);
  assert_int_equal(rig_open(rig_make(rig, "scheduler", NULL)), PSLITE_SYSTEM);
  assert_non_null(strstr(pslite_last_error(), "EADDRINUSE"));
  assert_non_null(strstr(pslite_last_error(), "DMLC_PS_ROOT_PORT"));
  rig_finish_all(rig, PSLITE_OK, NULL);
}

static bool has_ipv6(void) {
  const struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
  int descriptor = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0)
    return false;
  bool is_bound = bind(descriptor, (const struct sockaddr *)&address, sizeof address) == 0;
  close(descriptor);
  return is_bound;
}

static void a_job_runs_over_ipv6(void **state) {
  struct rig *rig = *state;
  if (!has_ipv6())
    skip();
  rig_set(rig, "DMLC_PS_ROOT_URI=::1");
  rig_start_job(rig, 1, 1);
  assert_string_equal(member_of(rig->nodes[2], PSLITE_SERVER, 0).host, "::1");
  rig_finish_all(rig, PSLITE_OK, NULL);
}

/* It runs last, because a hard limit can't be raised again. */
static void too_few_descriptors_say_so(void **state) {
  struct rig *rig = *state;
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){100, 100}), 0);
  rig_size(rig, 1, 100);
  assert_int_not_equal(rig_open(rig_make(rig, "scheduler", NULL)), PSLITE_OK);
  assert_non_null(strstr(pslite_last_error(), "RLIMIT_NOFILE"));
  rig_start_job(rig, 1, 1);
  rig_finish_all(rig, PSLITE_OK, NULL);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(a_link_given_up_before_the_start_is_reported_after_it),
      RIG_TEST(nodes_that_start_before_the_scheduler_join_it),
      RIG_TEST(each_job_has_its_own_secret),
      RIG_TEST(ranks_follow_hosts_whatever_the_order_of_arrival),
      RIG_TEST(ordered_hosts_decide_the_ranks_that_nobody_chose),
      RIG_TEST(ordered_hosts_hold_when_only_the_nodes_have_them),
      RIG_TEST(mixed_mode_ranks_the_servers_without_workers_first),
      RIG_TEST(a_joint_node_gets_one_number_for_both_roles),
      RIG_TEST(a_node_that_does_not_fit_is_refused_and_the_job_goes_on),
      RIG_TEST(a_token_is_refused_by_a_job_that_has_none),
      RIG_TEST(waiting_nodes_say_for_what_and_a_place_is_held_once),
      RIG_TEST(the_first_start_timeout_fails_all_with_the_counts),
      RIG_TEST(a_node_with_no_scheduler_times_out),
      RIG_TEST(a_node_that_cannot_run_fails_the_start_for_latecomers_too),
      RIG_TEST(a_node_that_cannot_link_fails_the_start),
      RIG_TEST(a_busy_port_says_so),
      RIG_TEST(a_job_runs_over_ipv6),
      RIG_TEST(too_few_descriptors_say_so),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
