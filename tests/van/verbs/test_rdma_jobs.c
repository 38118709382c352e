/* Whole jobs on RDMA, under memlock limits and with every kind of buffer. Needs a device:
 * test_rdma_jobs [TEST_PATTERN]. */
#include "van/verbs/cluster.h"

#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define RUN(...) run(&(struct cluster_plan){__VA_ARGS__})
#define TWO_BY_TWO .servers = 2, .workers = 2
#define ONE_BY_ONE .servers = 1, .workers = 1
#define AS_HARDWARE .device = {.profile = &mlx5_profile}

/* Every node but the scheduler. */
#define EACH_NODE                                                                                  \
  for (const struct node_report *node = job->nodes + 1; node < job->nodes + job->node_count; node++)

static struct cluster *job; /* the latest */

static void check(bool holds, const char *text, int line) {
  if (holds)
    return;
  cluster_print(job);
  fail_msg("line %d: %s", line, text);
}
#define CHECK(condition) check(condition, #condition, __LINE__)

static void run(const struct cluster_plan *plan) {
  if (job)
    cluster_free(job);
  job = cluster_start(plan);
  const char *trouble = cluster_wait(job);
  check(!trouble, trouble, __LINE__);
  CHECK(job->nodes[0].kernel_pinned == 0 && job->nodes[0].calls[CALL_ibv_get_device_list] == 0);
}

static void check_worked_on(const char *van) {
  CHECK(cluster_succeeded(job));
  EACH_NODE {
    CHECK(strcmp(node->van, van) == 0);
    CHECK(node->kernel_pinned <= job->plan.memlock);
    CHECK((node->kernel_pinned > 0) == (strcmp(van, "rdma") == 0));
  }
}

static int count_in(const char *text, const char *part) {
  int count = 0;
  for (; (text = strstr(text, part)); text++)
    count++;
  return count;
}

/* ---- The doctor's forecast of the latest job ---- */

static const char *forecast;

__attribute__((format(printf, 1, 2))) static void check_foretold(const char *format, ...) {
  char words[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(words, sizeof words, format, arguments);
  va_end(arguments);
  if (!strstr(forecast, words))
    printf("The doctor said:%s\n", forecast);
  check(strstr(forecast, words), words, __LINE__);
}

static void check_forecast(void) {
  forecast = cluster_forecast(&job->plan);
  size_t doorbells = job->plan.device.profile == &mlx5_profile ? (size_t)sysconf(_SC_PAGESIZE) : 0;
  if (job->plan.memlock == RLIM_INFINITY)
    check_foretold("refused_more=0");
  else if (job->plan.memlock > 0)
    check_foretold("registered_bytes=%zu refused_more=1", (size_t)job->plan.memlock - doorbells);
  check_foretold("name=rdma listed=1 outcome=%s", job->plan.memlock ? "works" : "fails");
  check_foretold("job: runs=%d", cluster_succeeded(job));
  if (!cluster_succeeded(job))
    return;
  EACH_NODE {
    check_foretold("van_within_host=%s ", node->van);
    char role[32];
    snprintf(role, sizeof role, "role=%s",
             job->plan.joints               ? "joint"
             : node->roles == PSLITE_SERVER ? "server"
                                            : "worker");
    check_foretold("%s pinned_bytes=%" PRIu64 " pinned_regions=%" PRIu64 " pool_bytes=", role,
                   node->started.pinned_bytes, node->started.pinned_regions);
    size_t pool = strtoull(strstr(strstr(forecast, role), "pool_bytes=") + 11, NULL, 10);
    CHECK(node->after.pinned_bytes <= pool);
    CHECK(node->started.pinned_bytes == 0 || pool <= job->plan.memlock);
    check_foretold("pool_bytes=%zu smaller_pool=%d shallower_queues=%d", pool,
                   node->stepped[PSLITE_STEP_SMALLER_POOL],
                   node->stepped[PSLITE_STEP_SHALLOWER_QUEUES]);
  }
}

/* ---- Memlock limits ---- */

static void move_16_mib(rlim_t memlock) {
  RUN(TWO_BY_TWO, AS_HARDWARE, .memlock = memlock, .value_size = 16 * MIB,
      .one_server_each = !getenv("PSLITE_TEST_FULL"));
  check_worked_on("rdma");
}

TEST(large_values_move_within_64_kib) {
  move_16_mib(64 * KIB);
  check_forecast();
  check_foretold("RLIMIT_MEMLOCK is 64 KiB");
  EACH_NODE {
    CHECK(node->stepped[PSLITE_STEP_SMALLER_POOL] && node->stepped[PSLITE_STEP_SHALLOWER_QUEUES]);
    CHECK(count_in(node->log, "the RDMA pool is") == 1);
    CHECK(count_in(node->log, "the RDMA queues hold") == 1);
    CHECK(strstr(node->log, "RLIMIT_MEMLOCK is 64 KiB"));
  }
}

TEST(large_values_move_within_8_mib) {
  move_16_mib(8 * MIB);
  check_forecast();
  EACH_NODE {
    CHECK(node->stepped[PSLITE_STEP_SMALLER_POOL] && !node->stepped[PSLITE_STEP_SHALLOWER_QUEUES]);
  }
}

TEST(large_values_move_within_64_mib) {
  move_16_mib(64 * MIB);
}

TEST(large_values_move_with_no_limit_and_no_warning) {
  move_16_mib(RLIM_INFINITY);
  check_forecast();
  check_foretold("findings:\nnodes:");
  EACH_NODE {
    CHECK(count_in(node->log, "\n") == count_in(node->log, "waiting for the job to start"));
  }
}

TEST(joint_nodes_work_within_64_kib) {
  RUN(.joints = 2, AS_HARDWARE, .memlock = 64 * KIB, .value_size = 300 * KIB, .rounds = 1);
  check_worked_on("rdma");
  check_forecast();
}

/* A queue pair takes 40 KiB on bnxt_re and 24 KiB on irdma, so there is room for only one. */
TEST(each_provider_links_within_64_kib) {
  const struct profile *profiles[] = {&bnxt_re_profile, &irdma_profile, &iwarp_profile};
  for (size_t i = 0; i < COUNT_OF(profiles); i++) {
    RUN(ONE_BY_ONE, .device = {.profile = profiles[i]}, .memlock = 64 * KIB,
        .value_size = 100 * KIB);
    check_worked_on("rdma");
  }
}

static void check_second_link_left_rdma(const struct node_report *short_of_room) {
  CHECK(cluster_succeeded(job));
  CHECK(strstr(short_of_room->log, "ibv_create_qp") &&
        strstr(short_of_room->log, "RLIMIT_MEMLOCK is 64 KiB"));
  int steps = 0;
  EACH_NODE {
    steps += node->stepped[PSLITE_STEP_NEXT_VAN] && strstr(node->log, "ibv_create_qp");
  }
  CHECK(steps == 1);
}

TEST(a_second_link_that_does_not_fit_takes_the_next_van) {
  RUN(.servers = 1, .workers = 2, .device = {.profile = &bnxt_re_profile}, .memlock = 64 * KIB,
      .vans = "rdma,tcp", .value_size = 100 * KIB);
  check_second_link_left_rdma(&job->nodes[1]);
  RUN(.servers = 2, .workers = 1, .device = {.profile = &irdma_profile}, .memlock = 64 * KIB,
      .vans = "rdma,tcp", .value_size = 100 * KIB);
  check_second_link_left_rdma(&job->nodes[3]);
}

TEST(with_nothing_to_pin_the_job_takes_the_next_van) {
  RUN(TWO_BY_TWO, .memlock = 0, .vans = "rdma,zmq", .value_size = MIB);
  check_worked_on("zmq");
  check_forecast();
  EACH_NODE {
    CHECK(node->stepped[PSLITE_STEP_NEXT_VAN] && count_in(node->log, "the job continues") == 1);
    CHECK(strstr(node->log, node->roles == PSLITE_SERVER ? "RLIMIT_MEMLOCK is 0" : "offers only"));
  }
}

TEST(with_nothing_to_pin_rdma_alone_is_a_clear_error) {
  RUN(TWO_BY_TWO, .memlock = 0, .value_size = KIB);
  int explained = 0;
  EACH_NODE {
    CHECK(node->status != PSLITE_OK);
    explained += strstr(node->error, "ibv_reg_mr") && strstr(node->error, "EPERM") &&
                 strstr(node->error, "RLIMIT_MEMLOCK is 0");
  }
  CHECK(explained > 0);
  check_forecast();
}

TEST(sixteen_workers_fit_in_8_mib_with_as_many_regions_as_two) {
  RUN(TWO_BY_TWO, AS_HARDWARE, .memlock = 8 * MIB, .value_size = 256 * KIB);
  check_worked_on("rdma");
  uint64_t of_server = job->nodes[1].after.pinned_regions;
  uint64_t of_worker = job->nodes[3].after.pinned_regions;
  RUN(.servers = 2, .workers = 16, AS_HARDWARE, .memlock = 8 * MIB, .value_size = 256 * KIB);
  check_worked_on("rdma");
  check_forecast();
  EACH_NODE {
    CHECK(node->after.pinned_regions == (node->roles == PSLITE_SERVER ? of_server : of_worker));
  }
}

/* ---- Buffers ---- */

static void check_direct(void) {
  check_worked_on("rdma");
  EACH_NODE {
    CHECK(node->after.received_bytes - node->warm.received_bytes >= job->plan.value_size);
    CHECK(node->after.registrations == node->warm.registrations);
    CHECK(node->after.copied_bytes == node->warm.copied_bytes);
    CHECK(!node->stepped[PSLITE_STEP_STAGING]);
  }
}

TEST(registered_buffers_are_neither_copied_nor_registered_again) {
  RUN(ONE_BY_ONE, .memlock = RLIM_INFINITY, .buffers = BUFFERS_REGISTERED, .value_size = MIB,
      .rounds = 1);
  unsigned few_rounds = job->nodes[2].calls[CALL_ibv_reg_mr];
  RUN(ONE_BY_ONE, .memlock = RLIM_INFINITY, .buffers = BUFFERS_REGISTERED, .value_size = MIB,
      .rounds = 20);
  check_direct();
  CHECK(job->nodes[2].calls[CALL_ibv_reg_mr] == few_rounds);
  /* A push and a pull of each round take a few messages and one READ. */
  EACH_NODE {
    CHECK(node->after.work_requests - node->warm.work_requests <= 20 * 12);
  }
}

TEST(allocated_buffers_are_neither_copied_nor_registered_again) {
  RUN(ONE_BY_ONE, .memlock = RLIM_INFINITY, .buffers = BUFFERS_ALLOCATED, .value_size = 3 * MIB,
      .rounds = 3);
  check_direct();
}

TEST(empty_unaligned_overlapping_and_read_only_ranges_move_directly) {
  RUN(ONE_BY_ONE, .memlock = RLIM_INFINITY, .buffers = BUFFERS_AWKWARD, .value_size = 3 * MIB + 5,
      .rounds = 1);
  check_direct();
}

TEST(on_an_old_kernel_a_child_keeps_the_bytes_beside_a_registered_range) {
  RUN(ONE_BY_ONE, .memlock = RLIM_INFINITY, .buffers = BUFFERS_AWKWARD, .value_size = 2 * MIB + 5,
      .forks = true, .device = {.has_old_kernel = true});
  check_worked_on("rdma");
  EACH_NODE {
    CHECK(node->calls[CALL_ibv_fork_init] == 1 && !node->stepped[PSLITE_STEP_STAGING]);
    CHECK(node->after.copied_bytes < job->plan.value_size);
  }
}

TEST(heap_buffers_are_pinned_for_each_transfer_unless_a_child_would_lack_them) {
  for (int is_old = 0; is_old < 2; is_old++) {
    RUN(ONE_BY_ONE, .memlock = RLIM_INFINITY, .value_size = 3 * MIB + 5, .rounds = 1,
        .settings = {"PSLITE_TRANSIENT_PINS=always"}, .device = {.has_old_kernel = is_old});
    check_worked_on("rdma");
    const struct node_report *worker = &job->nodes[2];
    CHECK(worker->after.registrations - worker->warm.registrations == (is_old ? 0 : 2));
    CHECK((worker->after.copied_bytes > 0) == is_old);
    CHECK(worker->after.pinned_bytes == worker->started.pinned_bytes);
  }
}

TEST(a_range_over_the_devices_limit_moves_directly) {
  RUN(ONE_BY_ONE, .memlock = RLIM_INFINITY, .buffers = BUFFERS_REGISTERED, .value_size = 5 * MIB,
      .rounds = 1, .device = {.max_region = MIB + 64 * KIB, .max_message = 100000});
  check_direct();
}

TEST(a_range_over_the_memlock_limit_is_staged_with_a_warning) {
  RUN(ONE_BY_ONE, AS_HARDWARE, .memlock = MIB, .buffers = BUFFERS_REGISTERED,
      .value_size = 2 * MIB);
  check_worked_on("rdma");
  EACH_NODE {
    CHECK(node->stepped[PSLITE_STEP_STAGING] && node->after.copied_bytes > 0);
  }
}

int main(int count, char **arguments) {
  if (count > 1)
    cmocka_set_test_filter(arguments[1]);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(large_values_move_within_64_kib),
      cmocka_unit_test(large_values_move_within_8_mib),
      cmocka_unit_test(large_values_move_within_64_mib),
      cmocka_unit_test(large_values_move_with_no_limit_and_no_warning),
      cmocka_unit_test(joint_nodes_work_within_64_kib),
      cmocka_unit_test(each_provider_links_within_64_kib),
      cmocka_unit_test(a_second_link_that_does_not_fit_takes_the_next_van),
      cmocka_unit_test(with_nothing_to_pin_the_job_takes_the_next_van),
      cmocka_unit_test(with_nothing_to_pin_rdma_alone_is_a_clear_error),
      cmocka_unit_test(sixteen_workers_fit_in_8_mib_with_as_many_regions_as_two),
      cmocka_unit_test(registered_buffers_are_neither_copied_nor_registered_again),
      cmocka_unit_test(allocated_buffers_are_neither_copied_nor_registered_again),
      cmocka_unit_test(empty_unaligned_overlapping_and_read_only_ranges_move_directly),
      cmocka_unit_test(on_an_old_kernel_a_child_keeps_the_bytes_beside_a_registered_range),
      cmocka_unit_test(heap_buffers_are_pinned_for_each_transfer_unless_a_child_would_lack_them),
      cmocka_unit_test(a_range_over_the_devices_limit_moves_directly),
      cmocka_unit_test(a_range_over_the_memlock_limit_is_staged_with_a_warning),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
