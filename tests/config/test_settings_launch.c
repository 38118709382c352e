/* Roles, ranks and the scheduler's address, from the variables that launchers set. */
#include "base/fixture.h"

#include <stdio.h>

#define JOINT (PSLITE_SERVER | PSLITE_WORKER)
#define TORCHRUN "RANK=3", "WORLD_SIZE=4", "MASTER_ADDR=head", "MASTER_PORT=29500"
#define SRUN "SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS=4", "SLURM_JOB_ID=77", "SLURM_STEP_ID=0"
#define MPIRUN "OMPI_COMM_WORLD_RANK=2", "OMPI_COMM_WORLD_SIZE=3"
#define LAUNCH(...) read_lists(NULL, LIST(__VA_ARGS__))

static void assert_place(unsigned roles, int rank, int servers, int workers) {
  assert_int_equal(parsed.roles, roles);
  assert_int_equal(parsed.rank, rank);
  assert_int_equal(parsed.server_count, servers);
  assert_int_equal(parsed.worker_count, workers);
}

static void under_torchrun_a_joint_program_needs_no_setting(void **state) {
  (void)state;
  assert_success(read_lists(LIST("DMLC_ROLE=joint"), LIST(TORCHRUN)));
  assert_place(JOINT, 3, 4, 4);
  assert_true(parsed.embed_scheduler);
  assert_string_equal(parsed.scheduler_host, "head");
  assert_int_equal(parsed.scheduler_port, 22500);
  assert_int_equal(described("DMLC_NUM_WORKER")->origin.source, SETTING_FROM_LAUNCHER);
  assert_string_equal(described("DMLC_NUM_WORKER")->origin.alias, "torchrun");
}

static void the_port_is_never_the_masters_or_its_neighbours(void **state) {
  (void)state;
  for (int port = 1; port <= 65535; port += 250) {
    char entry[32];
    snprintf(entry, sizeof entry, "MASTER_PORT=%d", port);
    assert_success(LAUNCH(entry, TORCHRUN));
    assert_true(parsed.scheduler_port < port - 100 || parsed.scheduler_port > port + 100);
    assert_in_range(parsed.scheduler_port, 20000, 28999);
  }
}

/* Each task as its roles and rank: "j0 w1 s1". */
static const char *deal(int tasks, const char *servers, const char *workers) {
  static char dealt[256];
  char task[32];
  char count[32];
  size_t size = 0;
  snprintf(count, sizeof count, "WORLD_SIZE=%d", tasks);
  for (int i = 0; i < tasks; i++) {
    snprintf(task, sizeof task, "RANK=%d", i);
    assert_success(LAUNCH(task, count, servers, workers, TORCHRUN));
    assert_true(parsed.embed_scheduler);
    const char *role = parsed.roles == JOINT ? "j" : parsed.roles == PSLITE_WORKER ? "w" : "s";
    size += (size_t)snprintf(dealt + size, sizeof dealt - size, " %s%d", role, parsed.rank);
  }
  return dealt + 1;
}

static void roles_follow_from_the_counts(void **state) {
  (void)state;
  assert_string_equal(deal(1, "A=", "B="), "j0");
  assert_string_equal(deal(3, "A=", "B="), "j0 j1 j2");
  assert_string_equal(deal(5, "DMLC_NUM_SERVER=2", "B="), "w0 w1 w2 s0 s1");
  assert_string_equal(deal(3, "A=", "DMLC_NUM_WORKER=1"), "w0 s0 s1");
  assert_string_equal(deal(2, "DMLC_NUM_SERVER=2", "B="), "j0 j1");
  assert_string_equal(deal(2, "DMLC_NUM_SERVER=0", "B="), "w0 w1");
  assert_string_equal(deal(3, "DMLC_NUM_SERVER=1", "DMLC_NUM_WORKER=3"), "j0 w1 w2");
  assert_string_equal(deal(4, "DMLC_NUM_SERVER=3", "DMLC_NUM_WORKER=2"), "j0 w1 s1 s2");
}

static void counts_that_do_not_fit_the_tasks_are_explained(void **state) {
  (void)state;
  assert_int_equal(LAUNCH("DMLC_NUM_SERVER=1", "DMLC_NUM_WORKER=2", TORCHRUN), PSLITE_BAD_SETTING);
  assert_error_says("torchrun started 4 tasks");
  assert_error_says("the scheduler needs none");
  assert_int_equal(LAUNCH("DMLC_NUM_SERVER=5", TORCHRUN), PSLITE_BAD_SETTING);
  assert_int_equal(LAUNCH("DMLC_ROLE=joint", "DMLC_NUM_SERVER=2", TORCHRUN), PSLITE_BAD_SETTING);
  assert_error_says("makes each a server, but DMLC_NUM_SERVER is 2");
  assert_int_equal(LAUNCH("RANK=4", TORCHRUN), PSLITE_BAD_SETTING);
  assert_error_says("RANK is \"4\" and WORLD_SIZE is \"4\"");
}

static void a_job_that_is_fully_given_ignores_the_launcher(void **state) {
  (void)state;
  assert_accepted("RANK=nonsense", TORCHRUN);
  assert_place(PSLITE_WORKER, -1, 2, 4);
  assert_false(parsed.embed_scheduler);
}

static void a_launch_of_one_role_has_its_scheduler_elsewhere(void **state) {
  (void)state;
  assert_int_equal(LAUNCH("DMLC_ROLE=worker", "DMLC_NUM_SERVER=2", TORCHRUN), PSLITE_BAD_SETTING);
  assert_error_says("DMLC_PS_ROOT_URI is not set");
  assert_success(LAUNCH("DMLC_ROLE=worker", "DMLC_NUM_SERVER=2", "DMLC_PS_ROOT_URI=ps",
                        "DMLC_PS_ROOT_PORT=9000", TORCHRUN));
  assert_place(PSLITE_WORKER, 3, 2, 4);
  assert_false(parsed.embed_scheduler);
}

static void what_the_user_sets_comes_first(void **state) {
  (void)state;
  assert_success(LAUNCH("DMLC_PS_ROOT_URI=ib0.head", "DMLC_PS_ROOT_PORT=9000", "PSLITE_RANK=1",
                        "PSLITE_EMBED_SCHEDULER=0", TORCHRUN));
  assert_place(JOINT, 1, 4, 4);
  assert_string_equal(parsed.scheduler_host, "ib0.head");
  assert_int_equal(parsed.scheduler_port, 9000);
  assert_false(parsed.embed_scheduler);
  assert_int_equal(READ("PSLITE_EMBED_SCHEDULER=1"), PSLITE_BAD_SETTING);
  assert_error_says("give each its PSLITE_RANK");
}

static void under_srun_the_scheduler_is_on_the_first_host_of_the_step(void **state) {
  (void)state;
  static const char *const lists[][2] = {
      {"SLURM_STEP_NODELIST=gpu[007-009,012]", "gpu007"},
      {"SLURM_STEP_NODELIST=a-1,b[1-2]", "a-1"},
      {"SLURM_STEP_NODELIST=rack[2-3]-gpu[07,09].ib,login", "rack2-gpu07.ib"},
      {"SLURM_STEP_NODELIST=cut[4", "cut4"},
      {"SLURM_STEP_NUM_NODES=1", "127.0.0.1"}};
  for (size_t i = 0; i < COUNT_OF(lists); i++) {
    assert_success(LAUNCH(lists[i][0], SRUN, "PMI_RANK=1", "PMI_SIZE=4"));
    assert_string_equal(parsed.scheduler_host, lists[i][1]);
  }
  int port = parsed.scheduler_port;
  assert_success(LAUNCH("SLURM_PROCID=0", "SLURM_STEP_NUM_NODES=1", SRUN));
  assert_int_equal(parsed.scheduler_port, port);
  assert_success(LAUNCH("SLURM_STEP_ID=1", "SLURM_STEP_NUM_NODES=1", SRUN));
  assert_int_not_equal(parsed.scheduler_port, port);
}

static void a_batch_script_is_not_a_launch(void **state) {
  (void)state;
  assert_int_equal(LAUNCH("SLURM_PROCID=0", "SLURM_NTASKS=4"), PSLITE_BAD_SETTING);
  assert_error_says("DMLC_ROLE is not set");
}

static void the_innermost_launcher_counts(void **state) {
  (void)state;
  assert_success(LAUNCH(SRUN, MPIRUN, TORCHRUN));
  assert_place(JOINT, 3, 4, 4);
  assert_success(LAUNCH(SRUN, MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE=3"));
  assert_place(JOINT, 2, 3, 3);
  assert_success(LAUNCH(SRUN, "PMI_RANK=0", "PMI_SIZE=4", "MPI_LOCALNRANKS=4"));
  assert_place(JOINT, 0, 4, 4);
}

static void mpirun_across_hosts_asks_for_the_first(void **state) {
  (void)state;
  assert_int_equal(LAUNCH(MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE=1"), PSLITE_BAD_SETTING);
  assert_error_says("mpirun -x DMLC_PS_ROOT_URI=HOST");
  assert_success(LAUNCH(MPIRUN, "OMPI_COMM_WORLD_LOCAL_SIZE=1", "DMLC_PS_ROOT_URI=head"));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(under_torchrun_a_joint_program_needs_no_setting),
      cmocka_unit_test(the_port_is_never_the_masters_or_its_neighbours),
      cmocka_unit_test(roles_follow_from_the_counts),
      cmocka_unit_test(counts_that_do_not_fit_the_tasks_are_explained),
      cmocka_unit_test(a_job_that_is_fully_given_ignores_the_launcher),
      cmocka_unit_test(a_launch_of_one_role_has_its_scheduler_elsewhere),
      cmocka_unit_test(what_the_user_sets_comes_first),
      cmocka_unit_test(under_srun_the_scheduler_is_on_the_first_host_of_the_step),
      cmocka_unit_test(a_batch_script_is_not_a_launch),
      cmocka_unit_test(the_innermost_launcher_counts),
      cmocka_unit_test(mpirun_across_hosts_asks_for_the_first),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
