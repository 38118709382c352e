/* Tensors on a GPU: the mock driver, whose memory the host can't touch, or with
 * PSLITE_TEST_GPU=real the host's own. */
#include "collective/rig.h"
#include "collective/worker_gpu_tensors.h"
#include "gpu/depot.h"

/* More pieces than a window holds. */
#define SIZE (7 * MIB + 4)

enum { STALE = 1, FRESH = 2 };

/* Worker 0's tensor is filled by a stalled stream, and worker 1 adds zeros from the host. */
static void reduce_after_stream(bool on_default) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  char *tensor = job_gpu_memory(rig.job, GPU_PLAIN, SIZE), *zeros = test_memory(SIZE);
  char *unrelated = job_gpu_memory(rig.job, GPU_PLAIN, KIB);
  gpu_fill(tensor, SIZE, STALE);
  struct gpu_stall earlier = gpu_fill_later(tensor, SIZE, FRESH, on_default);
  pslite_ticket *tickets[] = {
      start_reduce(&rig, 0,
                   COLLECTIVE(IN_PLACE(tensor, SIZE), .type = PSLITE_INT32, .block_size = KIB,
                              .stream = earlier.stream)),
      start_reduce(&rig, 1,
                   COLLECTIVE(IN_PLACE(zeros, SIZE), .type = PSLITE_INT32, .block_size = KIB))};
  struct gpu_stall later = gpu_fill_later(unrelated, KIB, STALE, true);
  expect(pslite_wait(tickets[1], A_MOMENT) == PSLITE_PENDING);
  gpu_resume(&earlier);
  for (size_t i = 0; i < COUNT(tickets); i++)
    expect_ok(settle(tickets[i]));
  gpu_end_stall(&later);
  gpu_end_stall(&earlier);
  assert_true(gpu_matches(tensor, SIZE, FRESH) && pattern_matches(zeros, SIZE, FRESH));
}

static void an_all_reduce_waits_for_earlier_work_on_its_stream_only(void) {
  reduce_after_stream(false);
  reduce_after_stream(true);
}

static void a_broadcast_goes_from_gpu_to_gpu(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  char *tensors[2];
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++) {
    tensors[rank] = job_gpu_memory(rig.job, GPU_PLAIN, SIZE);
    gpu_fill(tensors[rank], SIZE, rank ? FRESH : STALE);
  }
  for (int rank = 0; rank < 2; rank++)
    tickets[rank] =
        start_broadcast(&rig, rank, COLLECTIVE(IN_PLACE(tensors[rank], SIZE), .root = 1));
  assert_all_succeed(tickets, 2);
  assert_true(gpu_matches(tensors[0], SIZE, FRESH));
}

/* ---- Several hosts ---- */

/* Each host has two joint nodes. Each worker leads some pieces, and more than a window are sent. */
#define HOST_WORKERS 4
#define HOSTS_SIZE (9 * MIB + 4)

/* Large enough that the hosts try to sum on their GPUs, with a short last piece. */
#define PARTIAL_SIZE (16 * MIB + 1000)

static struct job *start_two_hosts(void) {
  return job_start_on_hosts(PLAN(.joints = HOST_WORKERS, .van = ""), "abab");
}

/* Asserts that the calls wait for `earlier`, and not for the work that is queued after them. */
static void finish_after_stream(struct job *job, pslite_ticket **tickets,
                                struct gpu_stall *earlier) {
  struct gpu_stall later = gpu_fill_later(job_gpu_memory(job, GPU_PLAIN, KIB), KIB, STALE, true);
  expect(pslite_wait(tickets[0], A_MOMENT) == PSLITE_PENDING);
  gpu_resume(earlier);
  for (int rank = 0; rank < HOST_WORKERS; rank++)
    expect_ok(settle(tickets[rank]));
  gpu_end_stall(&later);
  gpu_end_stall(earlier);
}

/* Makes a tensor of zeros for each worker but the last, on a GPU for the even ranks. */
static void make_other_tensors(struct job *job, char **tensors, size_t size) {
  for (int rank = 0; rank < HOST_WORKERS - 1; rank++) {
    char *zeros = test_memory(size);
    tensors[rank] = rank % 2 ? zeros : job_gpu_memory(job, GPU_PLAIN, size);
    if (tensors[rank] != zeros)
      gpu_copy(tensors[rank], zeros, size);
  }
}

static void assert_all_fresh(char **tensors, size_t size) {
  for (int rank = 0; rank < HOST_WORKERS; rank++)
    assert_true(rank == 1 ? pattern_matches(tensors[rank], size, FRESH)
                          : gpu_matches(tensors[rank], size, FRESH));
}

/* The last worker's stream writes the pattern of `later_seed` to `out`. Its `values` must then be
 * FRESH, and the others add zeros. */
static void reduce_on_hosts(const struct rig *rig, const char *values, char *out, size_t size,
                            uint64_t later_seed, bool on_default) {
  char *tensors[HOST_WORKERS] = {[HOST_WORKERS - 1] = out};
  pslite_ticket *tickets[HOST_WORKERS];
  make_other_tensors(rig->job, tensors, size);
  struct gpu_stall earlier = gpu_fill_later(out, size, later_seed, on_default);
  for (int rank = 0; rank < HOST_WORKERS; rank++) {
    bool is_last = rank == HOST_WORKERS - 1;
    tickets[rank] = start_reduce(
        rig, rank,
        COLLECTIVE(.values = is_last ? values : tensors[rank], .out = tensors[rank], .size = size,
                   .type = PSLITE_INT32, .stream = is_last ? earlier.stream : PSLITE_NO_STREAM));
  }
  finish_after_stream(rig->job, tickets, &earlier);
  assert_all_fresh(tensors, size);
}

static void an_all_reduce_on_several_hosts_waits_for_earlier_work_on_its_stream_only(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  char *tensor = job_gpu_memory(job, GPU_PLAIN, PARTIAL_SIZE);
  for (int call = 0; call < 3; call++) {
    size_t size = call < 2 ? HOSTS_SIZE : PARTIAL_SIZE;
    gpu_fill(tensor, size, STALE);
    reduce_on_hosts(&rig, tensor, tensor, size, FRESH, call % 2);
  }
  job_finish(job);
}

/* The stream writes to `out`, and would spoil a sum that came before it. A tensor of one piece has
 * another server and another leader in each call. */
static void a_leader_waits_for_the_default_stream_of_out(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  char *out = job_gpu_memory(job, GPU_PLAIN, KIB);
  for (int call = 0; call < HOST_WORKERS; call++)
    reduce_on_hosts(&rig, patterned(KIB, FRESH), out, KIB, STALE, true);
  job_finish(job);
}

static void a_leader_waits_for_out_on_another_gpu_than_its_values(void) {
  if (gpu_count() < 2)
    return;
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  char *out = job_gpu_memory(job, GPU_PLAIN, KIB), *tensors[HOST_WORKERS];
  gpu_use(1);
  char *values = job_gpu_memory(job, GPU_PLAIN, KIB);
  gpu_fill(values, KIB, FRESH);
  gpu_use(0);
  for (int call = 0; call < HOST_WORKERS; call++) {
    pslite_ticket *tickets[HOST_WORKERS];
    struct gpu_stall earlier = gpu_fill_later(out, KIB, STALE, true);
    for (int rank = 0; rank < HOST_WORKERS; rank++) {
      tensors[rank] = rank ? test_memory(KIB) : out;
      tickets[rank] =
          start_reduce(&rig, rank,
                       COLLECTIVE(.values = rank ? tensors[rank] : values, .out = tensors[rank],
                                  .size = KIB, .type = PSLITE_INT32));
    }
    expect(pslite_wait(tickets[0], A_MOMENT) == PSLITE_PENDING);
    gpu_resume(&earlier);
    assert_all_succeed(tickets, HOST_WORKERS);
    gpu_end_stall(&earlier);
    assert_true(gpu_matches(out, KIB, FRESH));
  }
  job_finish(job);
}

/* The last worker's stream fills the tensor if it is the root, and otherwise would spoil it. */
static void broadcast_on_hosts(const struct rig *rig, int root, bool on_default) {
  const int last = HOST_WORKERS - 1;
  char *tensors[HOST_WORKERS];
  pslite_ticket *tickets[HOST_WORKERS];
  make_other_tensors(rig->job, tensors, HOSTS_SIZE);
  tensors[last] = job_gpu_memory(rig->job, GPU_PLAIN, HOSTS_SIZE);
  gpu_fill(tensors[root], HOSTS_SIZE, root == last ? STALE : FRESH);
  struct gpu_stall earlier =
      gpu_fill_later(tensors[last], HOSTS_SIZE, root == last ? FRESH : STALE, on_default);
  for (int rank = 0; rank < HOST_WORKERS; rank++)
    tickets[rank] =
        start_broadcast(rig, rank,
                        COLLECTIVE(IN_PLACE(tensors[rank], HOSTS_SIZE), .root = root,
                                   .stream = rank == last ? earlier.stream : PSLITE_NO_STREAM));
  finish_after_stream(rig->job, tickets, &earlier);
  assert_all_fresh(tensors, HOSTS_SIZE);
}

static void a_broadcast_on_several_hosts_waits_for_earlier_work_on_its_stream_only(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  for (int root = 0; root < HOST_WORKERS; root++)
    broadcast_on_hosts(&rig, root, root % 2);
  job_finish(job);
}

/* ---- Sums on the GPU ---- */

/* Just large enough to be summed there, with parts of unequal size. */
static size_t summed_size(const struct job *job) {
  bool is_on_hosts = job->workers[0]->setting;
  return is_on_hosts ? PARTIAL_SIZE : 2 * MIB * (size_t)job->worker_count + 1000;
}

static char *copy_to_gpu(struct job *job, const void *numbers, size_t size) {
  char *tensor = job_gpu_memory(job, GPU_PLAIN, size + 8) + 8;
  gpu_copy(tensor, numbers, size);
  return tensor;
}

static uint64_t bytes_served(struct job *job) {
  uint64_t bytes = 0;
  for (int rank = 0; rank < job->server_count; rank++)
    bytes += member_stats(job->servers[rank]).served_bytes;
  return bytes;
}

static void reduce_all(const struct rig *rig, char **values, char **outs, pslite_type type,
                       pslite_rule rule) {
  pslite_ticket *tickets[JOB_MAX_RANKS];
  size_t size = summed_size(rig->job);
  for (int rank = 0; rank < rig->job->worker_count; rank++)
    tickets[rank] = start_reduce(rig, rank,
                                 COLLECTIVE(.values = values[rank], .out = outs[rank], .size = size,
                                            .type = type, .rule = rule));
  assert_all_succeed(tickets, rig->job->worker_count);
}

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
  char *unrelated = job_gpu_memory(rig->job, GPU_PLAIN, KIB);
  gpu_fill(tensor, SIZE, STALE);
  struct gpu_stall earlier = gpu_fill_later(tensor, SIZE, FRESH, on_default);
  pslite_ticket *tickets[2];
  tickets[1] = start_reduce(
      rig, 1, COLLECTIVE(IN_PLACE(zeros, SIZE), .type = PSLITE_INT32, .stream = PSLITE_NO_STREAM));
  tickets[0] = start_reduce(
      rig, 0, COLLECTIVE(IN_PLACE(tensor, SIZE), .type = PSLITE_INT32, .stream = earlier.stream));
  struct gpu_stall later = gpu_fill_later(unrelated, KIB, STALE, true);
  expect(pslite_wait(tickets[1], A_MOMENT) == PSLITE_PENDING);
  gpu_resume(&earlier);
  for (size_t i = 0; i < COUNT(tickets); i++)
    expect_ok(settle(tickets[i]));
  gpu_end_stall(&later);
  gpu_end_stall(&earlier);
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
  sum_after_stream(&rig, GPU_POOLED, false);
  sum_after_stream(&rig, GPU_MAPPED, true);
  assert_int_equal(member_logged(job->workers[0], "can't be summed on the GPU"), 1);
  assert_contains(pslite_get_step(job->workers[0]->node, PSLITE_STEP_GPU_STAGING),
                  "Use cudaMalloc");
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
  assert_int_equal(member_logged(job->workers[1], "cuModuleLoadData failed"), 1);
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

/* The cancel meets one exchange or another, as it happens. The worker then overwrites its tensor.
 */
static void cancel_at_many_moments(const struct rig *rig, size_t step) {
  int count = rig->job->worker_count;
  size_t size = summed_size(rig->job);
  char *zeros = test_memory(size), *tensors[JOB_MAX_RANKS];
  for (int rank = 0; rank < count; rank++)
    tensors[rank] = job_gpu_memory(rig->job, GPU_PLAIN, size);
  for (size_t i = 0; i < rounds(20); i += step) {
    gpu_fill(tensors[0], size, FRESH);
    for (int rank = 1; rank < count; rank++)
      gpu_copy(tensors[rank], zeros, size);
    pslite_ticket *tickets[JOB_MAX_RANKS];
    for (int rank = 0; rank < count; rank++)
      tickets[rank] =
          start_reduce(rig, rank, COLLECTIVE(IN_PLACE(tensors[rank], size), .type = PSLITE_INT32));
    pslite_wait(tickets[0],
                (double)(i % 20 * (i % 20)) * (gpu_is_real() ? 1e-6 : 1e-4) * (count > 2 ? 10 : 1));
    assert_ok(pslite_cancel(tickets[0]));
    pslite_status status = settle(tickets[0]);
    assert_true(status == PSLITE_OK || status == PSLITE_CANCELLED);
    gpu_copy(tensors[0], zeros, size);
    for (int rank = 1; rank < count; rank++) {
      status = settle(tickets[rank]);
      assert_true(status == PSLITE_OK ? gpu_matches(tensors[rank], size, FRESH)
                                      : status == PSLITE_REJECTED);
    }
  }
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

/* ---- Sums on the GPUs of several hosts ---- */

/* The numbers repeat after this many, which divides no part and no piece. */
#define PERIOD 1009

static char *repeated(const char *period, size_t period_size, size_t size) {
  char *numbers = test_memory(size);
  for (size_t offset = 0; offset < size; offset += period_size)
    memcpy(numbers + offset, period, min_size(period_size, size - offset));
  return numbers;
}

/* Each worker has `base` plus small numbers, so that no order of additions rounds. Checks the
 * result, and returns how many times the servers received and sent the tensor's size. */
static uint64_t reduce_exactly(const struct rig *rig, pslite_type type, pslite_rule rule,
                               double base) {
  struct job *job = rig->job;
  size_t size = summed_size(job), period_size = PERIOD * size_of(type);
  char *values[JOB_MAX_RANKS], *outs[JOB_MAX_RANKS], *period = test_memory(period_size),
                                                     *found = test_memory(size);
  double sums[PERIOD] = {0};
  for (int rank = 0; rank < job->worker_count; rank++) {
    for (size_t i = 0; i < PERIOD; i++) {
      set_number(type, period, i, base + (double)(i * (size_t)(rank + 1) % 251));
      sums[i] += number_at(type, period, i);
    }
    values[rank] = copy_to_gpu(job, repeated(period, period_size, size), size);
    outs[rank] = rank % 3 ? values[rank] : copy_to_gpu(job, found, size);
  }
  for (size_t i = 0; i < PERIOD; i++)
    set_number(type, period, i, rule == PSLITE_AVERAGE ? sums[i] / job->worker_count : sums[i]);
  const char *expected = repeated(period, period_size, size);
  uint64_t before = bytes_served(job);
  reduce_all(rig, values, outs, type, rule);
  for (int rank = 0; rank < job->worker_count; rank++) {
    gpu_copy(found, outs[rank], size);
    assert_true(memcmp(found, expected, size) == 0);
  }
  return (bytes_served(job) - before + size / 2) / size;
}

static void each_host_sends_one_partial_sum_from_its_gpus(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  assert_int_equal(reduce_exactly(&rig, PSLITE_FLOAT32, PSLITE_AVERAGE, 0), 4);
  assert_int_equal(reduce_exactly(&rig, PSLITE_FLOAT64, PSLITE_ADD, 0), 4);
  assert_int_equal(reduce_exactly(&rig, PSLITE_INT32, PSLITE_ADD, -100), 4);
  /* These partial sums are twice as wide as the numbers. */
  assert_int_equal(reduce_exactly(&rig, PSLITE_INT32, PSLITE_AVERAGE, 2e9), 6);
  assert_int_equal(reduce_exactly(&rig, PSLITE_FLOAT16, PSLITE_AVERAGE, 40000), 6);
  assert_int_equal(reduce_exactly(&rig, PSLITE_BFLOAT16, PSLITE_ADD, 0), 6);
  assert_int_equal(member_logged(job->workers[0], "warning: "), 0);
  job_finish(job);
}

static void hosts_may_have_different_numbers_of_workers(void) {
  struct job *job = job_start_on_hosts(PLAN(.joints = 4, .van = ""), "abaa");
  struct rig rig = rig_open(job, SUMMING());
  assert_int_equal(reduce_exactly(&rig, PSLITE_BFLOAT16, PSLITE_AVERAGE, 0), 5);
  job_finish(job);
}

/* First no worker has a server on its host. Then all share a host, with one of two servers. */
static void the_servers_may_be_on_any_hosts(void) {
  struct job *job = job_start_on_hosts(PLAN(.servers = 1, .workers = 3, .van = ""), "cabb");
  struct rig rig = rig_open(job, SUMMING());
  assert_int_equal(reduce_exactly(&rig, PSLITE_FLOAT32, PSLITE_ADD, 0), 4);
  job_finish(job);
  job = job_start_on_hosts(PLAN(.servers = 2, .workers = 2, .van = ""), "abaa");
  rig = rig_open(job, SUMMING());
  for (int call = 0; call < 2; call++)
    assert_int_equal(reduce_exactly(&rig, PSLITE_FLOAT32, PSLITE_ADD, 0), 0);
  job_finish(job);
}

/* The first call loads the kernel and allocates the arena, which may wait for all work. */
static void a_partial_sum_waits_for_earlier_work_on_its_stream_only(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  assert_int_equal(reduce_exactly(&rig, PSLITE_INT32, PSLITE_ADD, 0), 4);
  char *tensors[HOST_WORKERS];
  pslite_ticket *tickets[HOST_WORKERS];
  for (int rank = 0; rank < HOST_WORKERS; rank++)
    tensors[rank] = copy_to_gpu(job, test_memory(PARTIAL_SIZE), PARTIAL_SIZE);
  struct gpu_stall earlier = gpu_fill_later(tensors[0], PARTIAL_SIZE, FRESH, false);
  for (int rank = 0; rank < HOST_WORKERS; rank++)
    tickets[rank] =
        start_reduce(&rig, rank,
                     COLLECTIVE(IN_PLACE(tensors[rank], PARTIAL_SIZE), .type = PSLITE_INT32,
                                .stream = rank ? PSLITE_NO_STREAM : earlier.stream));
  finish_after_stream(job, tickets, &earlier);
  for (int rank = 0; rank < HOST_WORKERS; rank++)
    assert_true(gpu_matches(tensors[rank], PARTIAL_SIZE, FRESH));
  job_finish(job);
}

static void an_average_whose_partial_sum_overflows_is_left_to_the_servers(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  assert_true(reduce_exactly(&rig, PSLITE_FLOAT32, PSLITE_AVERAGE, 0x1p127) >= 8);
  assert_int_equal(reduce_exactly(&rig, PSLITE_FLOAT32, PSLITE_AVERAGE, 0), 4);
  job_finish(job);
}

static void a_fixed_order_on_several_hosts_is_left_to_the_servers(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING(.flags = PSLITE_FIXED_ORDER));
  for (int call = 0; call < 2; call++)
    assert_true(reduce_exactly(&rig, PSLITE_FLOAT32, PSLITE_ADD, 0) >= 8);
  assert_int_equal(member_logged(job->workers[0], "warning: "), 0);
  job_finish(job);
}

/* The cancelled calls must have returned their ranges, or the whole arena could not be taken. */
static void a_full_arena_leaves_the_sum_to_the_servers(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  cancel_at_many_moments(&rig, 3);
  struct gpu_arena *arena = &rig.groups[1]->gpu_arena;
  struct error error;
  char *all = NULL;
  assert_ok(gpu_arena_take(arena, 0, GPU_ARENA_SIZE, &all, &error));
  assert_non_null(all);
  assert_true(reduce_exactly(&rig, PSLITE_INT32, PSLITE_ADD, 0) >= 8);
  gpu_arena_return(arena, all, GPU_ARENA_SIZE);
  assert_int_equal(reduce_exactly(&rig, PSLITE_INT32, PSLITE_ADD, 0), 4);
  job_finish(job);
}

/* The stages in which the other workers of two hosts can be made to wait for worker 1. */
enum stage { BEFORE_CALL, BEFORE_PARTIAL_SUM, AFTER_PIECES, STAGE_COUNT };

static bool has_partial_sum(struct gpu_arena *arena) {
  pthread_mutex_lock(&arena->lock);
  bool is_taken = arena->taken;
  pthread_mutex_unlock(&arena->lock);
  return is_taken;
}

/* Only worker 0 has the deadline. Worker 1 either makes no call, or stops at its arena's lock,
 * which the caller must release. An early deadline ends the call before it has reached `stage`. */
static void reduce_up_to(const struct rig *rig, enum stage stage, double deadline,
                         pslite_ticket **tickets) {
  struct gpu_arena *first = &rig->groups[0]->gpu_arena, *late = &rig->groups[1]->gpu_arena;
  pthread_mutex_t *gate = &rig->groups[2]->gpu_arena.lock;
  char *tensors[HOST_WORKERS];
  for (int rank = 0; rank < HOST_WORKERS; rank++)
    tensors[rank] = job_gpu_memory(rig->job, GPU_PLAIN, PARTIAL_SIZE);
  pthread_mutex_lock(stage == AFTER_PIECES ? gate : &late->lock);
  for (int rank = HOST_WORKERS - 1; rank >= 0; rank--)
    tickets[rank] = rank == 1 && stage == BEFORE_CALL
                        ? NULL
                        : start_reduce(rig, rank,
                                       COLLECTIVE(IN_PLACE(tensors[rank], PARTIAL_SIZE),
                                                  .deadline = rank ? 0 : deadline));
  if (stage != BEFORE_CALL)
    await(has_partial_sum(first) || pslite_test(tickets[0]) != PSLITE_PENDING);
  if (stage != AFTER_PIECES)
    return;
  await(has_partial_sum(late) || pslite_test(tickets[0]) != PSLITE_PENDING);
  pthread_mutex_lock(&late->lock);
  pthread_mutex_unlock(gate);
  await(!has_partial_sum(first));
}

/* Lets worker 1 go on. Asserts that the calls of the first `count` workers but worker 0 fail. */
static void assert_others_fail(const struct rig *rig, pslite_ticket **tickets, int count) {
  pthread_mutex_unlock(&rig->groups[1]->gpu_arena.lock);
  for (int rank = 1; rank < count; rank++)
    assert_true(!tickets[rank] || settle(tickets[rank]) != PSLITE_OK);
  for (int rank = 0; rank < count; rank++)
    assert_false(has_partial_sum(&rig->groups[rank]->gpu_arena));
}

static void a_deadline_ends_a_sum_on_several_hosts_in_each_stage(void) {
  struct job *job = start_two_hosts();
  for (enum stage stage = 0; stage < STAGE_COUNT; stage++) {
    struct rig rig = rig_open(job, SUMMING());
    pslite_ticket *tickets[HOST_WORKERS];
    reduce_up_to(&rig, stage, stage == AFTER_PIECES ? 2 : 0.5, tickets);
    expect(settle(tickets[0]) == PSLITE_TIMED_OUT);
    assert_others_fail(&rig, tickets, HOST_WORKERS);
    if (stage != BEFORE_CALL)
      assert_int_equal(reduce_exactly(&rig, PSLITE_INT32, PSLITE_ADD, 0), 4);
  }
  job_finish(job);
}

/* The node that leaves is a worker of worker 1's host, and a server. */
static void a_lost_node_ends_a_sum_on_several_hosts_in_each_stage(void) {
  for (enum stage stage = 0; stage < STAGE_COUNT; stage++) {
    struct job *job = start_two_hosts();
    struct rig rig = rig_open(job, SUMMING());
    pslite_ticket *tickets[HOST_WORKERS];
    reduce_up_to(&rig, stage, 0, tickets);
    member_leave(job->workers[HOST_WORKERS - 1], "a test");
    expect(settle(tickets[0]) == PSLITE_PEER_LOST);
    assert_others_fail(&rig, tickets, HOST_WORKERS - 1);
    job_finish_with(job, PSLITE_PEER_LOST);
  }
}

int main(int argc, char **argv) {
  const struct test tests[] = {
      TEST(an_all_reduce_waits_for_earlier_work_on_its_stream_only),
      TEST(a_refused_kernel_leaves_the_sum_to_the_servers_with_one_warning),
      TEST(every_type_is_summed_on_the_gpu_with_the_bits_of_a_fixed_order),
      TEST(one_worker_alone_gets_its_own_tensor),
      TEST(a_sum_on_the_gpu_waits_for_earlier_work_on_its_stream_only),
      TEST(memory_that_cannot_be_shared_is_summed_by_the_servers_with_one_warning),
      TEST(the_setting_turns_sums_on_the_gpu_off),
      TEST(calls_that_differ_fail_on_every_worker),
      TEST(a_cancelled_worker_never_gives_another_a_wrong_sum),
      TEST(no_worker_of_the_process_reads_a_tensor_after_its_call_has_ended),
      TEST(a_deadline_or_a_lost_worker_ends_the_wait),
      TEST(each_host_sends_one_partial_sum_from_its_gpus),
      TEST(hosts_may_have_different_numbers_of_workers),
      TEST(the_servers_may_be_on_any_hosts),
      TEST(a_partial_sum_waits_for_earlier_work_on_its_stream_only),
      TEST(an_average_whose_partial_sum_overflows_is_left_to_the_servers),
      TEST(a_fixed_order_on_several_hosts_is_left_to_the_servers),
      TEST(a_full_arena_leaves_the_sum_to_the_servers),
      TEST(a_deadline_ends_a_sum_on_several_hosts_in_each_stage),
      TEST(a_lost_node_ends_a_sum_on_several_hosts_in_each_stage),
      TEST(a_broadcast_goes_from_gpu_to_gpu),
      TEST(an_all_reduce_on_several_hosts_waits_for_earlier_work_on_its_stream_only),
      TEST(a_leader_waits_for_the_default_stream_of_out),
      TEST(a_leader_waits_for_out_on_another_gpu_than_its_values),
      TEST(a_broadcast_on_several_hosts_waits_for_earlier_work_on_its_stream_only)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
