#include "memory/refusal.h"
#include "memory/rig.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char text[REFUSAL_CAPACITY];

/* 4 MiB more, with 6 of 8 MiB pinned. */
static struct refusal over_the_limit(int number) {
  return (struct refusal){.call = "ibv_reg_mr on mlx5_0",
                          .size = 4 * MIB,
                          .number = number,
                          .memlock = {8 * MIB, 16 * MIB, 6 * MIB},
                          .mappings = 100,
                          .max_mappings = 65530,
                          .max_regions = 1000,
                          .max_region_size = GIB,
                          .environment = LAUNCH_DOCKER};
}

static void assert_cause(struct refusal refusal, const char *cause) {
  refusal_explain(&refusal, text, sizeof text);
  assert_mentions(text, "The limit is not the cause");
  assert_mentions(text, cause);
  assert_omits(text, "To lift the limit");
}

static void the_message_has_every_figure_and_the_fix(void **state) {
  (void)state;
  struct refusal refusal = over_the_limit(ENOMEM);
  refusal_explain(&refusal, text, sizeof text);
  assert_string_equal(text,
                      "ibv_reg_mr on mlx5_0 failed for 4 MiB: Cannot allocate memory (ENOMEM).\n"
                      "  RLIMIT_MEMLOCK is 8 MiB (soft) and 16 MiB (hard), with 6 MiB pinned "
                      "already (VmPin).\n"
                      "  To lift the limit in Docker: docker run --ulimit memlock=-1");
  const char *fixes[] = {[LAUNCH_SHELL] = "ulimit -l unlimited",
                         [LAUNCH_SYSTEMD] = "LimitMEMLOCK=infinity in the unit",
                         [LAUNCH_DOCKER] = "--ulimit memlock=-1",
                         [LAUNCH_KUBERNETES] = "containerd",
                         [LAUNCH_SLURM] = "PropagateResourceLimitsExcept=MEMLOCK"};
  for (refusal.environment = 0; refusal.environment < COUNT_OF(fixes); refusal.environment++) {
    refusal_explain(&refusal, text, sizeof text);
    assert_mentions(text, fixes[refusal.environment]);
  }
  char cut[11];
  refusal_explain(&refusal, cut, sizeof cut);
  assert_string_equal(cut, "ibv_reg_mr");
}

static void the_limit_is_not_blamed_for_other_errors(void **state) {
  (void)state;
  assert_cause(over_the_limit(EFAULT), "can't reach this memory");
  assert_cause(over_the_limit(EPERM), "not permitted");
  assert_cause(over_the_limit(EINVAL), "its driver refused");
  struct refusal refusal = over_the_limit(EAGAIN);
  assert_cause(refusal, "rdma.max");
  refusal.mappings = 65529;
  assert_cause(refusal, "65529 mappings, and vm.max_map_count is 65530");
  refusal = over_the_limit(EINVAL);
  refusal.max_region_size = MIB;
  assert_cause(refusal, "allows 1 MiB in one region");
}

static void the_limit_is_not_blamed_where_it_has_room(void **state) {
  (void)state;
  struct refusal refusal = over_the_limit(ENOMEM);
  refusal.lifted = true;
  assert_cause(refusal, "short of memory");
  refusal.lifted = false;
  refusal.size = 2 * MIB;
  assert_cause(refusal, "short of memory");
  refusal.memlock = (struct memlock){SIZE_MAX, SIZE_MAX, GIB};
  assert_cause(refusal, "RLIMIT_MEMLOCK is unlimited");
  refusal.regions = 1000;
  assert_cause(refusal, "allows 1000 regions");
}

static void a_queue_may_be_charged_more_than_its_size(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, MIB);
  memory_explain_refusal(rig->memory, 0, "ibv_create_qp", 600 * KIB, ENOMEM, text, sizeof text);
  assert_mentions(text, memory_limit_fix());
  memory_explain_refusal(rig->memory, 0, "ibv_create_qp", 64 * KIB, ENOMEM, text, sizeof text);
  assert_omits(text, memory_limit_fix());
}

static void the_mappings_of_the_process_are_counted(void **state) {
  (void)state;
  struct registry registry;
  registry_init(&registry);
  struct refusal facts =
      refusal_gather(&(struct budget){.registry = &registry}, &registry.domains[0], "", 0, 0);
  registry_destroy(&registry);
  assert_in_range(facts.mappings, 5, facts.max_mappings);
}

struct surroundings {
  const char *variable;
  const char *marker; /* a file */
  const char *cgroup;
  enum launch_environment environment;
};

static void write_file(const char *path, const char *content) {
  FILE *file = fopen(path, "we");
  assert_non_null(file);
  fputs(content, file);
  fclose(file);
}

/* In a working directory that stands for the root. */
static enum launch_environment detect_in(const struct surroundings *surroundings) {
  if (surroundings->variable)
    setenv(surroundings->variable, "1", 1);
  if (surroundings->marker)
    write_file(surroundings->marker, "");
  if (surroundings->cgroup)
    write_file("proc/self/cgroup", surroundings->cgroup);
  enum launch_environment environment = launch_environment_detect(".");
  if (surroundings->variable)
    unsetenv(surroundings->variable);
  if (surroundings->marker)
    unlink(surroundings->marker);
  unlink("proc/self/cgroup");
  return environment;
}

static void the_launch_environment_is_detected(void **state) {
  (void)state;
  const struct surroundings cases[] = {
      {NULL, NULL, NULL, LAUNCH_SHELL},
      {NULL, NULL, "0::/user.slice/user-1000.slice/session-3.scope\n", LAUNCH_SHELL},
      {"INVOCATION_ID", NULL, "0::/user.slice/user@1000.service/vte-spawn-1.scope\n", LAUNCH_SHELL},
      {"INVOCATION_ID", NULL, NULL, LAUNCH_SYSTEMD},
      {NULL, NULL, "0::/system.slice/train.service\n", LAUNCH_SYSTEMD},
      {NULL, ".dockerenv", "0::/\n", LAUNCH_DOCKER},
      {NULL, "run/.containerenv", "0::/\n", LAUNCH_DOCKER},
      {NULL, NULL, "0::/system.slice/docker-0123.scope\n", LAUNCH_DOCKER},
      {"KUBERNETES_SERVICE_HOST", ".dockerenv", "0::/\n", LAUNCH_KUBERNETES},
      {NULL, NULL, "4:memory:/kubepods/burstable/pod1\n", LAUNCH_KUBERNETES},
      {"SLURM_JOB_ID", NULL, "0::/system.slice/slurmd.service\n", LAUNCH_SLURM},
  };
  const char *folders[] = {"run", "proc", "proc/self"};
  char root[] = "/tmp/pslite-place-XXXXXX";
  assert_non_null(mkdtemp(root));
  assert_int_equal(chdir(root), 0);
  for (size_t i = 0; i < COUNT_OF(folders); i++)
    assert_int_equal(mkdir(folders[i], 0700), 0);
  for (size_t i = 0; i < COUNT_OF(cases); i++)
    if (cases[i].variable)
      unsetenv(cases[i].variable);
  for (size_t i = 0; i < COUNT_OF(cases); i++)
    assert_int_equal(detect_in(&cases[i]), cases[i].environment);
  for (size_t i = COUNT_OF(folders); i--;)
    rmdir(folders[i]);
  assert_int_equal(chdir("/"), 0);
  assert_int_equal(rmdir(root), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_message_has_every_figure_and_the_fix),
      cmocka_unit_test(the_limit_is_not_blamed_for_other_errors),
      cmocka_unit_test(the_limit_is_not_blamed_where_it_has_room),
      RIG_TEST(a_queue_may_be_charged_more_than_its_size),
      cmocka_unit_test(the_mappings_of_the_process_are_counted),
      cmocka_unit_test(the_launch_environment_is_detected),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
