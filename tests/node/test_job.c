/* A healthy job: starting, ranks, barriers, joint nodes and finishing. */
#include "support/probe.h"

#include <dirent.h>
#include <sched.h>

#define EVERY_ROLE (PSLITE_SCHEDULER | PSLITE_SERVER | PSLITE_WORKER)

static void nodes_start_in_any_order_and_only_together(void) {
  const int orders[][3] = {{2, 1, 0}, {1, 0, 2}, {0, 2, 1}};
  for (size_t n = 0; n < COUNT(orders); n++) {
    struct job *job = job_create(PLAN(.servers = 1, .workers = 1));
    for (size_t i = 0; i < 3; i++) {
      for (int other = 0; other < 3; other++)
        assert_false(job->members[other].returned);
      member_begin_start(&job->members[orders[n][i]]);
      sleep_for(A_MOMENT);
    }
    job_gather(job);
    assert_usable(probe_open(job));
    job_finish(job);
  }
}

static void every_node_knows_its_roles_ranks_and_the_counts(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2, .joints = 1));
  for (int i = 0; i < job->member_count; i++) {
    const struct job_member *member = &job->members[i];
    assert_int_equal(pslite_roles(member->node), member->roles);
    assert_int_equal(pslite_count(member->node, PSLITE_SCHEDULER), 1);
    assert_int_equal(pslite_count(member->node, PSLITE_SERVER), 2);
    assert_int_equal(pslite_count(member->node, PSLITE_WORKER), 3);
    for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role *= 2)
      assert_int_equal(pslite_rank(member->node, role) == -1, !(member->roles & role));
  }
  assert_int_equal(pslite_rank(job->members[0].node, PSLITE_SCHEDULER), 0);
  job_finish(job);
}

static void a_node_may_choose_its_rank(void) {
  struct job *job = job_create(PLAN(.servers = 2, .workers = 3));
  job->members[1].setting = "PSLITE_RANK=1";
  job->members[3].setting = "PSLITE_RANK=2";
  job->members[5].setting = "PSLITE_RANK=0";
  job_gather(job_begin(job));
  assert_ptr_equal(job->servers[1], &job->members[1]);
  assert_ptr_equal(job->workers[2], &job->members[3]);
  assert_ptr_equal(job->workers[0], &job->members[5]);
  job_finish(job);
}

static void any_node_describes_any_other(void) {
  struct job *job = job_shared();
  for (int i = 0; i < job->member_count; i++) {
    struct job_member *member = &job->members[i];
    for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role *= 2)
      for (int rank = 0; rank < pslite_count(member->node, role); rank++) {
        pslite_peer_info info = member_peer(member, role, rank);
        assert_true(info.state == PSLITE_PEER_STATE_ALIVE && info.incarnation == 0);
        assert_true(strlen(info.address) > 0);
        if ((member->roles | role) == JOINT)
          assert_contains(info.van, test_van());
        else
          assert_null(info.van);
      }
  }
}

static void a_healthy_job_gives_no_warning(void) {
  struct job *job = job_shared();
  assert_usable(probe_open(job));
  for (int i = 0; i < job->member_count; i++) {
    struct job_member *member = &job->members[i];
    bool pins_little = pslite_get_step(member->node, PSLITE_STEP_SMALLER_POOL) != NULL;
    assert_true(!pins_little || test_van_pins());
    assert_int_equal(member_logged(member, "error: "), 0);
    assert_true(pins_little || member_logged(member, "warning: ") == 0);
    assert_null(pslite_get_step(member->node, PSLITE_STEP_NEXT_VAN));
    assert_true(member->losses == 0 && member->replacements == 0);
  }
}

static void assert_barrier(struct job *job, unsigned roles) {
  struct job_member *meeting[COUNT(job->members)];
  size_t count = 0;
  for (int i = 0; i < job->member_count; i++)
    if (job->members[i].roles & roles)
      meeting[count++] = &job->members[i];
  for (size_t i = 0; i < count; i++) {
    if (i == count - 1)
      sleep_for(A_MOMENT / 2);
    for (size_t earlier = 0; earlier < i; earlier++)
      assert_false(meeting[(earlier + roles) % count]->returned);
    member_begin_barrier(meeting[(i + roles) % count], roles);
  }
  for (size_t i = 0; i < count; i++)
    assert_ok(member_join(meeting[i]));
}

static void a_barrier_waits_for_any_mix_of_roles(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2, .joints = 1));
  for (unsigned roles = 1; roles <= EVERY_ROLE; roles++)
    assert_barrier(job, roles);
  job_finish(job);
}

static void barriers_of_different_roles_are_separate(void) {
  struct job *job = job_shared();
  member_begin_barrier(job->workers[0], JOINT);
  assert_barrier(job, PSLITE_SERVER);
  assert_false(job->workers[0]->returned);
  member_begin_barrier(job->workers[1], JOINT);
  for (int rank = 0; rank < 2; rank++)
    member_begin_barrier(job->servers[rank], JOINT);
  for (int i = 1; i < job->member_count; i++)
    assert_ok(member_join(&job->members[i]));
}

struct runner {
  pslite_node *node;
  atomic_size_t *arrivals;
};

static void *meet_repeatedly(void *argument) {
  const struct runner *runner = argument;
  for (size_t round = 1; round <= rounds(100); round++) {
    ++*runner->arrivals;
    if (!expect_ok(pslite_barrier(runner->node, EVERY_ROLE)))
      break;
    expect(*runner->arrivals >= 5 * round);
  }
  return NULL;
}

static void nobody_runs_ahead_through_repeated_barriers(void) {
  struct job *job = job_shared();
  atomic_size_t arrivals = 0;
  struct runner runners[5];
  for (size_t i = 0; i < COUNT(runners); i++)
    runners[i] = (struct runner){job->members[i].node, &arrivals};
  run_threads(meet_repeatedly, runners, sizeof *runners, COUNT(runners));
}

static void a_barrier_must_include_its_caller(void) {
  pslite_node *node = job_shared()->workers[0]->node;
  assert_invalid(pslite_barrier(node, PSLITE_SERVER));
  assert_invalid(pslite_barrier(node, 0));
  assert_invalid(pslite_barrier(node, PSLITE_WORKER | 8));
  assert_barrier(job_shared(), PSLITE_WORKER);
}

static void a_barrier_fails_if_a_node_has_gone_on_to_finish(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  member_begin_finish(job->workers[1]);
  assert_fails(pslite_barrier(job->workers[0]->node, PSLITE_WORKER), PSLITE_DEADLOCK, "worker 1");
  job_finish(job);
}

static void joint_nodes_serve_themselves_and_each_other(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct probe *probe = probe_open(job);
  for (int rank = 0; rank < 2; rank++) {
    pslite_worker *worker = job_open_worker(job, rank, probe->app, 0);
    for (size_t size = 16; size <= MIB; size *= 256) {
      char *buffer = test_memory(2 * size);
      assert_ok(perform(pslite_push_pull, worker,
                        TRANSFER(KEYS(0, 2), VALUES(buffer, 2 * size), OUT(buffer, 2 * size))));
      assert_true(pattern_matches(buffer, size, 0) && pattern_matches(buffer + size, size, 1));
      assert_int_equal(probe_sighting(probe, probe->seen - 1)->fields.worker, rank);
    }
  }
  /* A worker's wait never runs a server's handler. */
  for (size_t i = 0; i < probe->seen; i++)
    assert_false(pthread_equal(probe_sighting(probe, i)->thread, pthread_self()));
  job_finish(job);
}

static void a_finishing_server_serves_until_the_last_worker_is_done(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2));
  struct probe *probe = probe_open(job);
  for (int i = 0; i < job->member_count; i++)
    if (&job->members[i] != job->workers[0])
      member_begin_finish(&job->members[i]);
  sleep_for(2 * A_MOMENT);
  assert_usable(probe);
  for (int i = 0; i < job->member_count; i++)
    assert_true(&job->members[i] == job->workers[0] || !job->members[i].returned);
  job_finish(job);
}

static void finishing_waits_for_requests_and_frees_what_is_left(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct probe *probe = probe_open(job);
  char *out = test_memory(MIB);
  void *allocated = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, MIB, &allocated));
  assert_ok(pslite_register(job->workers[0]->node, out, MIB));
  issue(pslite_pull, probe->worker, TRANSFER(KEY(4), OUT(out, MIB), .command = PROBE_HOLD));
  issue(pslite_pull, probe->worker, TRANSFER(KEY(5)));
  for (int i = 0; i < job->member_count; i++)
    member_begin_finish(&job->members[i]);
  sleep_for(2 * A_MOMENT);
  assert_false(job->workers[0]->returned || job->servers[0]->returned);
  probe_answer(probe, 0);
  job_finish(job);
  assert_true(pattern_matches(out, MIB, 4));
}

static void finishing_reports_a_failure_that_nobody_watched(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  assert_ok(pslite_push(probe_open(job)->worker, TRANSFER(KEY(0), .command = PROBE_REJECT), NULL));
  for (int i = 0; i < job->member_count; i++)
    member_begin_finish(&job->members[i]);
  assert_fails(member_join(job->workers[0]), PSLITE_REJECTED, PROBE_REJECTION);
  job_finish(job);
}

static void requests_fail_if_the_server_finishes_without_a_handler(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct probe *probe = probe_create(job);
  pslite_ticket *early = issue(pslite_push, probe->worker, TRANSFER(KEY(0)));
  assert_pending(pslite_wait(early, A_MOMENT));
  member_begin_finish(job->servers[0]);
  assert_fails(pslite_wait(early, patience()), PSLITE_FINISHED, "server 0");
  assert_int_equal(fate_at(early, 0), PSLITE_FATE_NOT_HANDLED);
  assert_fails(perform(pslite_push, probe->worker, TRANSFER(KEY(0), VALUES(test_memory(MIB), MIB))),
               PSLITE_FINISHED, "handler");
  job_finish(job);
}

static void settings_in_code_override_the_environment(void) {
  struct job *job = job_create(PLAN(.servers = 1, .workers = 1));
  setenv("DMLC_ROLE", "scheduler", 1);
  setenv("PSLITE_THREADS", "many", 1);
  job->members[1].flags = 0;
  member_begin_start(&job->members[1]);
  assert_fails(member_join(&job->members[1]), PSLITE_BAD_SETTING, "PSLITE_THREADS");
  assert_null(job->members[1].node);
  job->members[1].setting = "PSLITE_THREADS=1";
  job_gather(job_begin(job));
  job_finish(job);
  unsetenv("DMLC_ROLE");
  unsetenv("PSLITE_THREADS");
}

static void note_cpus(void *cpus, pslite_request *request) {
  expect(sched_getaffinity(0, sizeof(cpu_set_t), cpus) == 0);
  expect_ok(pslite_reply(request, NULL));
}

static void a_servers_thread_stays_on_the_cpu_that_it_is_given(void) {
  int cpu = sched_getcpu();
  char setting[32];
  (void)snprintf(setting, sizeof setting, "PSLITE_CPUS=%d", cpu);
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .server_settings = {setting}));
  cpu_set_t cpus;
  pslite_worker *worker =
      job_serve(job, (pslite_server_options){.handle = note_cpus, .context = &cpus});
  assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0))));
  job_finish(job);
  assert_true(CPU_COUNT(&cpus) == 1 && CPU_ISSET(cpu, &cpus));
}

static int count_entries(const char *path) {
  int count = 0;
  DIR *folder = opendir(path);
  assert_non_null(folder);
  while (readdir(folder))
    count++;
  closedir(folder);
  return count;
}

static void run_short_job(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2));
  assert_usable(probe_open(job));
  job_finish(job);
}

static void a_finished_job_leaves_no_descriptor_or_thread(void) {
  run_short_job();
  int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
  for (size_t i = 0; i < rounds(3); i++)
    run_short_job();
  await(count_entries("/proc/self/fd") <= descriptors);
  await(count_entries("/proc/self/task") <= threads);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(nodes_start_in_any_order_and_only_together),
      TEST(every_node_knows_its_roles_ranks_and_the_counts),
      TEST(a_node_may_choose_its_rank),
      TEST(any_node_describes_any_other),
      TEST(a_healthy_job_gives_no_warning),
      TEST(a_barrier_waits_for_any_mix_of_roles),
      TEST(barriers_of_different_roles_are_separate),
      TEST(nobody_runs_ahead_through_repeated_barriers),
      TEST(a_barrier_must_include_its_caller),
      TEST(a_barrier_fails_if_a_node_has_gone_on_to_finish),
      TEST(joint_nodes_serve_themselves_and_each_other),
      TEST(a_finishing_server_serves_until_the_last_worker_is_done),
      TEST(finishing_waits_for_requests_and_frees_what_is_left),
      TEST(finishing_reports_a_failure_that_nobody_watched),
      TEST(requests_fail_if_the_server_finishes_without_a_handler),
      TEST(settings_in_code_override_the_environment),
      TEST(a_servers_thread_stays_on_the_cpu_that_it_is_given),
      TEST(a_finished_job_leaves_no_descriptor_or_thread),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
