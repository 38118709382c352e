/* The workers of one host sum an all-reduce on their GPUs. */
#include "collective/gpu_rig.h"
#include "collective/worker_gpu_tensors.h"

/* Reduces random bits on the host and on the GPU. Returns whether the servers summed the latter. */
static bool compare_with_host(const struct rig *rig, pslite_type type, pslite_rule rule) {
  struct job *job = rig->job;
  size_t size = summed_size(job);
  char *host[JOB_MAX_RANKS], *values[JOB_MAX_RANKS], *outs[JOB_MAX_RANKS],
      *found = test_memory(size);
  for (int rank = 0; rank < job->worker_count; rank++) {
    host[rank] = patterned(size, (uint64_t)rank);
    values[rank] = copy_to_gpu(job, host[rank], size);
    outs[rank] = rank % 2 ? copy_to_gpu(job, found, size) : values[rank];
  }
  uint64_t before = bytes_served(job);
  reduce_all(rig, values, outs, type, rule);
  bool used_servers = bytes_served(job) - before >= size;
  reduce_all(rig, host, host, type, rule);
  for (int rank = 0; rank < job->worker_count; rank++) {
    gpu_copy(found, outs[rank], size);
    if (memcmp(found, host[rank], size) != 0)
      assert_same_numbers(type, found, host[rank], size / size_of(type));
    assert_true(outs[rank] == values[rank] || gpu_matches(values[rank], size, (uint64_t)rank));
  }
  return used_servers;
}

static void every_type_is_summed_on_the_gpu_with_the_bits_of_a_fixed_order(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  struct rig rig = rig_open(job, SUMMING(.flags = PSLITE_FIXED_ORDER));
  for (pslite_type type = 0; type < TYPES; type++)
    assert_false(compare_with_host(&rig, type, type % 2 ? PSLITE_ADD : PSLITE_AVERAGE));
  assert_int_equal(member_logged(job->workers[0], "warning: "), 0);
  job_finish(job);
}

static void one_worker_alone_gets_its_own_tensor(void) {
  struct job *job = job_start(PLAN(.joints = 1));
  struct rig rig = rig_open(job, SUMMING());
  assert_false(compare_with_host(&rig, PSLITE_FLOAT16, PSLITE_AVERAGE));
  job_finish(job);
}

/* Worker 0's tensor is filled by a stalled stream, and worker 1 adds zeros. */
static void sum_after_stream(const struct rig *rig, enum gpu_kind kind, bool on_default) {
  char *tensor = job_gpu_memory(rig->job, kind, SIZE);
  char *zeros = copy_to_gpu(rig->job, test_memory(SIZE), SIZE);
  gpu_fill(tensor, SIZE, STALE);
  struct gpu_stall earlier = gpu_fill_later(tensor, SIZE, FRESH, on_default);
  pslite_ticket *tickets[2];
  tickets[1] = start_reduce(
      rig, 1, COLLECTIVE(IN_PLACE(zeros, SIZE), .type = PSLITE_INT32, .stream = PSLITE_NO_STREAM));
  tickets[0] = start_reduce(
      rig, 0, COLLECTIVE(IN_PLACE(tensor, SIZE), .type = PSLITE_INT32, .stream = earlier.stream));
  finish_after_stream(rig->job, tickets, &earlier);
  assert_true(gpu_matches(tensor, SIZE, FRESH) && gpu_matches(zeros, SIZE, FRESH));
}

/* The first sum loads the kernel, which waits for all of the GPU's work. */
static void a_sum_on_the_gpu_waits_for_earlier_work_on_its_stream_only(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  assert_false(compare_with_host(&rig, PSLITE_INT32, PSLITE_ADD));
  sum_after_stream(&rig, GPU_PLAIN, false);
  sum_after_stream(&rig, GPU_PLAIN, true);
}

static void memory_that_cannot_be_shared_is_summed_by_the_servers_with_one_warning(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct rig rig = rig_open(job, SUMMING());
  sum_after_stream(&rig, GPU_UNSHARED, false);
  sum_after_stream(&rig, GPU_MAPPED, true);
  assert_int_equal(member_logged(job->workers[0], "can't be summed on the GPU"), 1);
  assert_contains(pslite_get_step(job->workers[0]->node, PSLITE_STEP_GPU_STAGING),
                  USE_PLAIN_MEMORY);
  job_finish(job);
}

/* No other test has loaded the kernel for float64 yet. */
static void a_refused_kernel_leaves_the_sum_to_the_servers_with_one_warning(void) {
  if (gpu_is_real())
    return;
  struct job *job = job_start(PLAN(.joints = 2));
  struct rig rig = rig_open(job, SUMMING());
  gpu_load();
  gpu_fail("cuModuleLoadData", 221);
  for (int i = 0; i < 2; i++)
    assert_true(compare_with_host(&rig, PSLITE_FLOAT64, PSLITE_ADD));
  gpu_fail("cuModuleLoadData", 0);
  assert_int_equal(member_logged(job->workers[1], "warning: "), 1);
  assert_int_equal(member_logged(job->workers[1], "ModuleLoadData failed"), 1);
  job_finish(job);
}

static void the_setting_turns_sums_on_the_gpu_off(void) {
  struct job *job = job_start(PLAN(.joints = 2, .settings = {"PSLITE_GPU_DIRECT=off"}));
  struct rig rig = rig_open(job, SUMMING());
  assert_true(compare_with_host(&rig, PSLITE_FLOAT32, PSLITE_ADD));
  assert_int_equal(member_logged(job->workers[0], "warning: "), 0);
  job_finish(job);
}

/* Worker 1's call differs from those of the others. */
static void make_calls_that_differ(struct job *job) {
  struct rig rig = rig_open(job, SUMMING());
  char *ours = job_gpu_memory(job, GPU_PLAIN, PARTIAL_SIZE),
       *theirs = job_gpu_memory(job, GPU_PLAIN, PARTIAL_SIZE);
  const pslite_collective *others[] = {
      COLLECTIVE(IN_PLACE(theirs, KIB)),
      COLLECTIVE(IN_PLACE(theirs, KIB)),
      COLLECTIVE(IN_PLACE(theirs, KIB)),
      COLLECTIVE(IN_PLACE(theirs, PARTIAL_SIZE - 4)),
      COLLECTIVE(IN_PLACE(theirs, PARTIAL_SIZE), .type = PSLITE_FLOAT16),
      COLLECTIVE(IN_PLACE(theirs, PARTIAL_SIZE), .rule = PSLITE_AVERAGE)};
  const char *const differences[] = {"in size", "in size", "in size",
                                     "in size", "in type", "in rule"};
  for (size_t i = 0; i < COUNT(others); i++) {
    pslite_ticket *tickets[JOB_MAX_RANKS];
    for (int rank = 0; rank < job->worker_count; rank++)
      tickets[rank] = start_reduce(
          &rig, rank, rank == 1 ? others[i] : COLLECTIVE(IN_PLACE(ours, PARTIAL_SIZE)));
    for (int rank = 0; rank < job->worker_count; rank++)
      assert_fails(settle(tickets[rank]), PSLITE_REJECTED, differences[i]);
  }
}

/* On two hosts, the small calls have their piece on the servers of both. */
static void calls_that_differ_fail_on_every_worker(void) {
  make_calls_that_differ(job_shared());
  struct job *job = start_two_hosts();
  make_calls_that_differ(job);
  job_finish(job);
}

static void a_cancelled_worker_never_gives_another_a_wrong_sum(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  cancel_at_many_moments(&rig, 1);
  assert_false(compare_with_host(&rig, PSLITE_INT32, PSLITE_ADD));
}

/* Worker 0's call has ended, so the program may free its tensor at any moment. */
static void no_worker_of_the_process_reads_a_tensor_after_its_call_has_ended(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  struct gpu_tensors tensors[2] = {0};
  struct gpu_description descriptions[2];
  pslite_collective calls[2];
  struct error error;
  for (int rank = 0; rank < 2; rank++) {
    char *tensor = job_gpu_memory(rig.job, GPU_PLAIN, SIZE);
    calls[rank] = *COLLECTIVE(IN_PLACE(tensor, SIZE));
    assert_ok(gpu_tensors_open(&tensors[rank], rig.groups[rank], &calls[rank], KIB,
                               &descriptions[rank], &error));
  }
  for (int rank = 0; rank < 2; rank++)
    expect_ok(gpu_tensors_prepare(&tensors[rank], descriptions, &error));
  expect_ok(gpu_tensors_sum(&tensors[1], &error));
  gpu_tensors_close(&tensors[0]);
  expect(gpu_tensors_sum(&tensors[1], &error) == PSLITE_REJECTED);
  expect(gpu_tensors_gather(&tensors[1], &error) == PSLITE_REJECTED);
  gpu_tensors_close(&tensors[1]);
}

static void a_deadline_or_a_lost_worker_ends_the_wait(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  char *tensor = job_gpu_memory(job, GPU_PLAIN, SIZE);
  assert_int_equal(
      settle(start_reduce(&rig, 0, COLLECTIVE(IN_PLACE(tensor, SIZE), .deadline = 0.01))),
      PSLITE_TIMED_OUT);
  pslite_ticket *ticket = start_reduce(&rig, 0, COLLECTIVE(IN_PLACE(tensor, SIZE)));
  member_leave(job->workers[1], "a test");
  assert_fails(settle(ticket), PSLITE_PEER_LOST, "worker 1");
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  const struct test tests[] = {
      TEST(a_refused_kernel_leaves_the_sum_to_the_servers_with_one_warning),
      TEST(every_type_is_summed_on_the_gpu_with_the_bits_of_a_fixed_order),
      TEST(one_worker_alone_gets_its_own_tensor),
      TEST(a_sum_on_the_gpu_waits_for_earlier_work_on_its_stream_only),
      TEST(memory_that_cannot_be_shared_is_summed_by_the_servers_with_one_warning),
      TEST(the_setting_turns_sums_on_the_gpu_off),
      TEST(calls_that_differ_fail_on_every_worker),
      TEST(a_cancelled_worker_never_gives_another_a_wrong_sum),
      TEST(no_worker_of_the_process_reads_a_tensor_after_its_call_has_ended),
      TEST(a_deadline_or_a_lost_worker_ends_the_wait)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
