/* IPC, between this process's worker and a node that is a process of its own. */
#include "gpu/depot.h"
#include "pslite/aggregate.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

struct pair {
  struct job *job;
  struct job_member *member;
  pslite_worker *worker;
  pid_t server;
};

static int serve(void) {
  static struct depot depot;
  depot.memory = gpu_allocate(GPU_PLAIN, DEPOT_SLOTS * DEPOT_SLOT_SIZE);
  pslite_server_options options = depot_options(&depot);
  pslite_node *node = NULL;
  if (expect_ok(pslite_start(NULL, &node)) && expect_ok(pslite_serve(node, &options)) &&
      expect_ok(pslite_finish(node)))
    return gpu_is_real() ? 0 : gpu_live_objects();
  return 1;
}

/* Starts a server, or with `is_joint` the second of two workers. `variable` is one more for it. */
static pid_t spawn_server(const struct job *job, bool is_joint, const char *variable) {
  char port[32], van[32];
  snprintf(port, sizeof port, "DMLC_PS_ROOT_PORT=%d", job->port);
  snprintf(van, sizeof van, "PSLITE_VAN=%s", test_van());
  char program[4096] = "";
  assert_true(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
  const char *arguments[] = {"env",
                             is_joint ? "DMLC_ROLE=joint" : "DMLC_ROLE=server",
                             "PSLITE_JOB_ID=suite",
                             "DMLC_NUM_SERVER=1",
                             is_joint ? "DMLC_NUM_WORKER=2" : "DMLC_NUM_WORKER=1",
                             "DMLC_PS_ROOT_URI=127.0.0.1",
                             "PSLITE_PEER_TIMEOUT=90",
                             port,
                             van,
                             variable,
                             program,
                             is_joint ? "--reduce" : "--serve",
                             NULL};
  pid_t server = 0;
  assert_int_equal(posix_spawnp(&server, "env", NULL, NULL, (char **)arguments, environ), 0);
  return server;
}

static struct pair join_job(struct job *job, pid_t server) {
  struct pair pair = {job, &job->members[2], NULL, server};
  member_begin_start(&job->members[0]);
  member_begin_start(pair.member);
  assert_ok(member_join(&job->members[0]));
  assert_ok(member_join(pair.member));
  job->workers[0] = pair.member;
  pair.worker = job_open_worker(job, 0, 0, 0);
  return pair;
}

static struct pair start_pair(const char *worker_setting, const char *server_variable) {
  struct job *job = job_create(PLAN(.servers = 1, .workers = 1, .settings = {worker_setting}));
  return join_job(job, spawn_server(job, false, server_variable));
}

static void finish_pair(struct pair pair) {
  job_finish(pair.job);
  int status = -1;
  assert_int_equal(waitpid(pair.server, &status, 0), pair.server);
  assert_int_equal(status, 0);
  assert_true(gpu_is_real() || gpu_live_objects() == 0);
}

#define AUTO "PSLITE_GPU_DIRECT=auto"
#define REQUIRE "PSLITE_GPU_DIRECT=require"
#define OTHER_VENDOR BY_VENDOR("PSLITE_TEST_VENDOR=hip", "PSLITE_TEST_VENDOR=cuda")

static void values_go_from_gpu_to_gpu(void) {
  struct pair pair = start_pair(REQUIRE, REQUIRE);
  char *buffer = job_gpu_memory(pair.job, GPU_PLAIN, LARGE + 1001) + 1001;
  assert_int_equal(path_to_server(pair.member, buffer, LARGE).path, PSLITE_PATH_IPC);
  unsigned opened = gpu_is_real() ? 0 : gpu_calls("cuIpcOpenMemHandle_v2");
  for (uint64_t seed = 0; seed < 3; seed++)
    assert_round_trip(pair.worker, buffer, LARGE >> seed, seed);
  assert_int_equal(member_stats(pair.member).copied_bytes, 0);
  assert_true(gpu_is_real() || gpu_calls("cuIpcOpenMemHandle_v2") == opened + 1);
  finish_pair(pair);
}

/* The predecessor's bytes stay alive in the server's mapping of it. */
static void a_buffer_at_a_freed_address_is_a_new_one(void) {
  struct pair pair = start_pair(REQUIRE, REQUIRE);
  const char *previous = NULL;
  int returns = 0;
  for (uint64_t seed = 0; seed < 8; seed++) {
    struct gpu_memory memory = gpu_allocate(GPU_PLAIN, 4 * MIB);
    returns += memory.address == previous;
    previous = memory.address;
    assert_round_trip(pair.worker, memory.address, memory.size, seed);
    gpu_free(memory);
  }
  assert_true(returns > 0);
  assert_int_equal(member_stats(pair.member).copied_bytes, 0);
  finish_pair(pair);
}

static void memory_that_cannot_be_shared_is_staged_with_one_warning(void) {
  struct pair pair = start_pair(AUTO, AUTO);
  for (enum gpu_kind kind = GPU_UNSHARED; kind < GPU_PINNED; kind++) {
    char *buffer = job_gpu_memory(pair.job, kind, LARGE);
    pslite_path_info info = path_to_server(pair.member, buffer, LARGE);
    assert_int_equal(info.path, PSLITE_PATH_STAGED);
    assert_contains(info.reason, USE_PLAIN_MEMORY);
    uint64_t copied = member_stats(pair.member).copied_bytes;
    assert_round_trip(pair.worker, buffer, LARGE, kind);
    /* The pull is still direct, since it is the server's memory that is shared. */
    assert_int_equal(member_stats(pair.member).copied_bytes - copied, LARGE);
  }
  assert_int_equal(member_logged(pair.member, "warning: "), 1);
  assert_contains(pslite_get_step(pair.member->node, PSLITE_STEP_GPU_STAGING),
                  BY_VENDOR("cudaMallocAsync", "hipMemMap"));
  finish_pair(pair);
}

static void a_demand_for_a_direct_path_refuses_such_memory(void) {
  struct pair pair = start_pair(REQUIRE, AUTO);
  char *buffer = job_gpu_memory(pair.job, GPU_UNSHARED, LARGE);
  assert_fails(perform(pslite_push, pair.worker, TRANSFER(KEY(0), VALUES(buffer, LARGE))),
               PSLITE_UNAVAILABLE, USE_PLAIN_MEMORY);
  assert_round_trip(pair.worker, job_gpu_memory(pair.job, GPU_PLAIN, LARGE), LARGE, 1);
  finish_pair(pair);
}

static void a_peer_that_cannot_map_gets_the_values_staged(void) {
  if (gpu_is_real())
    return;
  struct pair pair = start_pair(AUTO, "CUDA_MOCK_FAIL=cuIpcOpenMemHandle_v2");
  char *buffer = job_gpu_memory(pair.job, GPU_PLAIN, LARGE);
  assert_round_trip(pair.worker, buffer, LARGE, 1);
  assert_round_trip(pair.worker, buffer, LARGE, 2);
  assert_int_equal(member_logged(pair.member, "could not map"), 1);
  assert_int_equal(path_to_server(pair.member, buffer, LARGE).path, PSLITE_PATH_STAGED);
  finish_pair(pair);
}

static void an_answer_that_cannot_be_mapped_is_staged(void) {
  if (gpu_is_real())
    return;
  struct pair pair = start_pair(AUTO, AUTO);
  gpu_fail("cuIpcOpenMemHandle_v2", 217);
  assert_round_trip(pair.worker, job_gpu_memory(pair.job, GPU_PLAIN, LARGE), LARGE, 1);
  gpu_fail("cuIpcOpenMemHandle_v2", 0);
  const char *warning = pslite_get_step(pair.member->node, PSLITE_STEP_GPU_STAGING);
  assert_contains(warning, "IpcOpenMemHandle failed");
  assert_contains(warning, "peer access");
  finish_pair(pair);
}

/* The mocks of both vendors would accept each other's handles. */
static void a_peer_with_a_gpu_of_another_vendor_gets_the_values_staged(void) {
  if (gpu_is_real())
    return;
  struct pair pair = start_pair(AUTO, OTHER_VENDOR);
  assert_round_trip(pair.worker, job_gpu_memory(pair.job, GPU_PLAIN, LARGE), LARGE, 1);
  assert_int_equal(member_logged(pair.member, "could not map"), 1);
  assert_true(member_stats(pair.member).copied_bytes >= LARGE);
  finish_pair(pair);
}

/* A cancel meets the offer, the verdict or the confirmation, as it happens. */
static void cancelled_offers_leave_the_link_usable(void) {
  struct pair pair = start_pair(AUTO, AUTO);
  char *buffer = job_gpu_memory(pair.job, GPU_PLAIN, MIB);
  assert_round_trip(pair.worker, buffer, MIB, 1);
  for (size_t i = 0; i < rounds(60); i++) {
    pslite_ticket *ticket = issue(pslite_push_pull, pair.worker,
                                  TRANSFER(KEY(1), VALUES(buffer, MIB), OUT(buffer, MIB)));
    pslite_wait(ticket, (double)(i % 12) * 40e-6);
    assert_ok(pslite_cancel(ticket));
    pslite_status status = settle(ticket);
    assert_true(status == PSLITE_OK || status == PSLITE_CANCELLED);
  }
  assert_round_trip(pair.worker, buffer, MIB, 2);
  finish_pair(pair);
}

/* ---- An all-reduce between this process and one other ---- */

#define TENSOR_SIZE (4 * MIB)

/* One worker has a pattern, and the other has zeros. */
static bool reduce_twice(pslite_node *node) {
  static char zeros[TENSOR_SIZE];
  pslite_group *group = NULL;
  struct gpu_memory memory = gpu_allocate(GPU_PLAIN, TENSOR_SIZE + KIB);
  char *tensor = memory.address + KIB;
  pslite_collective call = {.struct_size = sizeof call,
                            .values = tensor,
                            .out = tensor,
                            .size = TENSOR_SIZE,
                            .type = PSLITE_INT32};
  bool is_right = expect_ok(pslite_group_open(node, NULL, &group));
  for (int turn = 0; turn < 2 && is_right; turn++) {
    gpu_copy(tensor, zeros, TENSOR_SIZE);
    if (turn == pslite_rank(node, PSLITE_WORKER))
      gpu_fill(tensor, TENSOR_SIZE, (uint64_t)turn);
    pslite_ticket *ticket = NULL;
    is_right = expect_ok(pslite_all_reduce(group, &call, &ticket)) &&
               expect_ok(pslite_wait(ticket, PSLITE_FOREVER)) &&
               gpu_matches(tensor, TENSOR_SIZE, (uint64_t)turn);
    pslite_release(ticket);
  }
  gpu_free(memory);
  return is_right;
}

static int serve_and_reduce(void) {
  pslite_node *node = NULL;
  if (expect_ok(pslite_start(NULL, &node)) && expect_ok(pslite_aggregate(node, NULL)) &&
      reduce_twice(node) && expect_ok(pslite_finish(node)))
    return gpu_is_real() ? 0 : gpu_live_objects();
  return 1;
}

static struct pair reduce_with_process(const char *variable) {
  struct job *job = job_create(PLAN(.servers = 1, .workers = 2));
  struct pair pair = join_job(job, spawn_server(job, true, variable));
  assert_true(reduce_twice(pair.member->node));
  return pair;
}

static void workers_sum_each_others_tensors_and_unmap_them_at_the_end(void) {
  struct pair pair = reduce_with_process(AUTO);
  assert_true(member_stats(pair.member).sent_bytes < 4 * KIB);
  finish_pair(pair);
}

static void a_worker_that_cannot_map_leaves_the_sum_to_the_servers(void) {
  if (gpu_is_real())
    return;
  struct pair pair = reduce_with_process("CUDA_MOCK_FAIL=cuIpcOpenMemHandle_v2");
  assert_true(member_stats(pair.member).sent_bytes >= 2 * TENSOR_SIZE);
  assert_int_equal(member_logged(pair.member, "was refused. Its log says why"), 1);
  finish_pair(pair);
}

static void workers_with_gpus_of_two_vendors_leave_the_sum_to_the_servers(void) {
  if (gpu_is_real())
    return;
  struct pair pair = reduce_with_process(OTHER_VENDOR);
  assert_int_equal(member_logged(pair.member, "a GPU of another vendor"), 1);
  finish_pair(pair);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(values_go_from_gpu_to_gpu),
      TEST(a_buffer_at_a_freed_address_is_a_new_one),
      TEST(memory_that_cannot_be_shared_is_staged_with_one_warning),
      TEST(a_demand_for_a_direct_path_refuses_such_memory),
      TEST(a_peer_that_cannot_map_gets_the_values_staged),
      TEST(an_answer_that_cannot_be_mapped_is_staged),
      TEST(a_peer_with_a_gpu_of_another_vendor_gets_the_values_staged),
      TEST(cancelled_offers_leave_the_link_usable),
      TEST(workers_sum_each_others_tensors_and_unmap_them_at_the_end),
      TEST(workers_with_gpus_of_two_vendors_leave_the_sum_to_the_servers),
      TEST(a_worker_that_cannot_map_leaves_the_sum_to_the_servers)};
  if (argc == 2 && strcmp(argv[1], "--serve") == 0)
    return serve();
  if (argc == 2 && strcmp(argv[1], "--reduce") == 0)
    return serve_and_reduce();
  return run_suite(argc, argv, tests, COUNT(tests));
}
