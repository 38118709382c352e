/* Communicators on GPU memory. The GPU is a mock, whose memory the host can't touch, or with
 * PSLITE_TEST_GPU=real the host's own. */
#include "collective/gpu_rig.h"
#include "communicator/model.h"
#include "snapshot/server/sources.h"

static struct gpu_memory allocations[4 * 2 * JOB_MAX_RANKS * JOB_MAX_RANKS];
static size_t allocation_count;

static void *allocate_plain(size_t size, uint64_t choice) {
  (void)choice;
  return (allocations[allocation_count++] = gpu_allocate(GPU_PLAIN, size)).address;
}

/* Pinned memory is on the host. */
static void *allocate_any(size_t size, uint64_t choice) {
  const enum gpu_kind kinds[] = {GPU_PLAIN, GPU_PLAIN, GPU_POOLED, GPU_PINNED};
  return (allocations[allocation_count++] = gpu_allocate(kinds[choice % COUNT(kinds)], size))
      .address;
}

static void free_allocations(void) {
  while (allocation_count)
    gpu_free(allocations[--allocation_count]);
}

static const struct model_memory plain_memory = {allocate_plain, gpu_copy, free_allocations};
static const struct model_memory any_memory = {allocate_any, gpu_copy, free_allocations};

static void random_collectives_work_on_any_mix_of_memory(void) {
  allow_seconds(300);
  struct job *job = start_two_hosts();
  model_run(&(struct model){.random = test_seed(), .memory = &any_memory, .large_size = MIB}, job,
            gpu_is_real() ? 300 : rounds(40));
  job_finish(job);
}

static void run_sums(struct job *job, const char *type) {
  const pslite_operation_kind kinds[] = {PSLITE_ALL_REDUCE, PSLITE_REDUCE, PSLITE_REDUCE_SCATTER};
  for (size_t i = 0; i < COUNT(kinds); i++)
    model_run(&(struct model){.random = test_seed() + i,
                              .memory = &plain_memory,
                              .large_size = gpu_is_real() ? 50 * MIB : 300 * KIB,
                              .kind = kinds[i],
                              .type = type},
              job, 2);
}

static uint64_t copied_bytes(struct job *job) {
  uint64_t bytes = 0;
  for (int rank = 0; rank < job->worker_count; rank++)
    bytes += member_stats(job->workers[rank]).copied_bytes;
  return bytes;
}

static void sums_of_floats_stay_on_the_gpu(void) {
  allow_seconds(300);
  struct job *job = job_start(PLAN(.joints = 3));
  run_sums(job, "bfloat16");
  run_sums(job, "complex128");
  assert_int_equal(copied_bytes(job), 0);
  job_finish(job);
  job = start_two_hosts();
  run_sums(job, "float32");
  if (!gpu_is_real()) /* there the all-reduce is large enough for the summing servers */
    assert_int_equal(copied_bytes(job), 0);
  run_sums(job, "float16");
  job_finish(job);
}

static pslite_ticket *start_sum(const struct team *team, int rank, char *tensor, size_t size) {
  return start(team, rank, OPERATION(PSLITE_ALL_REDUCE, BOTH(tensor, size), .type = "float32"));
}

/* The workers call the two communicators in different orders. In the last pass one tensor is on the
 * host, so the group can't be used. */
static void large_sums_of_the_whole_job_need_no_pieces(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team teams[] = {team_open(job, "01", 0), team_open(job, "10", 0)};
  size_t size = summed_size(job);
  char *zeros = test_memory(size), *found = test_memory(size);
  char *numbers[] = {small_numbers(PSLITE_FLOAT32, size / 4, 1),
                     small_numbers(PSLITE_FLOAT32, size / 4, 2)};
  for (int is_mixed = 0; is_mixed < 2; is_mixed++) {
    char *tensors[4];
    pslite_ticket *tickets[4];
    for (int i = 0; i < 4; i++) {
      int team = i % 2, rank = i / 2;
      tensors[i] = is_mixed && i == 2 ? test_memory(size)
                                      : copy_to_gpu(job, rank ? zeros : numbers[team], size);
      tickets[i] = start_sum(&teams[team], rank, tensors[i], size);
    }
    assert_all_succeed(tickets, 4);
    for (int i = 0; i < 4; i++) {
      gpu_copy(found, tensors[i], size);
      assert_true(memcmp(found, numbers[i % 2], size) == 0);
    }
    assert_int_equal(bytes_served(job) > MIB, is_mixed);
  }
  /* A snapshot of everything would otherwise have an application that no other job serves. */
  assert_null(sources_first(job->workers[0]->node));
  job_finish(job);
}

static void a_cancelled_sum_of_the_whole_job_leaves_the_next_one_right(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  size_t size = summed_size(job);
  char *zeros = test_memory(size), *found = test_memory(size);
  char *numbers = small_numbers(PSLITE_FLOAT32, size / 4, 1);
  char *tensors[] = {copy_to_gpu(job, zeros, size), copy_to_gpu(job, zeros, size)};
  for (int pass = 8; pass >= 0; pass--) {
    gpu_copy(tensors[0], numbers, size);
    gpu_copy(tensors[1], zeros, size);
    pslite_ticket *tickets[] = {start_sum(&team, 0, tensors[0], size),
                                start_sum(&team, 1, tensors[1], size)};
    sleep_for(1e-5 * (1 << pass));
    if (pass)
      assert_ok(pslite_cancel(tickets[0]));
    (void)settle(tickets[0]);
    gpu_copy(tensors[0], zeros, size);
    pslite_status status = settle(tickets[1]);
    gpu_copy(found, tensors[1], size);
    assert_true(status == PSLITE_OK ? memcmp(found, numbers, size) == 0
                                    : pass && status != PSLITE_PENDING);
  }
  job_finish(job);
}

static void the_cpu_sums_if_the_gpu_has_no_room(void) {
  if (gpu_is_real())
    return;
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  char *tensors[] = {copy_to_gpu(job, patterned(MIB, FRESH), MIB),
                     copy_to_gpu(job, test_memory(MIB), MIB)};
  gpu_fail("cuMemAlloc_v2", 2);
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++)
    tickets[rank] = start(
        &team, rank, OPERATION(PSLITE_ALL_REDUCE, BOTH(tensors[rank], MIB), .type = "float64"));
  assert_all_succeed(tickets, 2);
  gpu_fail("cuMemAlloc_v2", 0);
  char *found = test_memory(MIB);
  gpu_copy(found, tensors[1], MIB);
  assert_same_numbers(PSLITE_FLOAT64, found, patterned(MIB, FRESH), MIB / 8);
  assert_int_equal(member_logged(job->workers[0], "can't sum on the GPU"), 1);
  job_finish(job);
}

static void operations_wait_for_the_work_before_them_only(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  for (int pass = 0; pass < 4; pass++) {
    bool on_default = pass & 1, is_message = pass & 2;
    size_t size = on_default ? LARGE_SIZE : 1000;
    char *values = job_gpu_memory(job, GPU_PLAIN, size),
         *out = job_gpu_memory(job, GPU_PLAIN, size);
    gpu_fill(values, size, STALE);
    pslite_ticket *tickets[2];
    tickets[1] = start(&team, 1,
                       OPERATION(is_message ? PSLITE_RECEIVE : PSLITE_BROADCAST, OUTPUT(out, size),
                                 .stream = PSLITE_NO_STREAM));
    struct gpu_stall stall = gpu_fill_later(values, size, FRESH, on_default);
    tickets[0] = start(&team, 0,
                       OPERATION(is_message ? PSLITE_SEND : PSLITE_BROADCAST, INPUT(values, size),
                                 .peer = is_message, .stream = on_default ? NULL : stall.stream));
    finish_after_stream(job, tickets, &stall);
    assert_true(gpu_matches(out, size, FRESH));
  }
  job_finish(job);
}

static void an_output_is_not_written_while_its_stream_reads_it(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  char *out = copy_to_gpu(job, patterned(MIB, STALE), MIB);
  struct gpu_stall stall = gpu_read_later(out, MIB);
  pslite_ticket *tickets[] = {
      start(&team, 0, OPERATION(PSLITE_BROADCAST, INPUT(patterned(MIB, FRESH), MIB))),
      start(&team, 1,
            OPERATION(PSLITE_BROADCAST, OUTPUT(out, MIB), .stream = stall.stream,
                      .deadline = A_MOMENT))};
  for (int rank = 0; rank < 2; rank++)
    assert_fails(settle(tickets[rank]), PSLITE_TIMED_OUT, "the GPU stream of rank 1");
  assert_true(gpu_matches(out, MIB, STALE));
  assert_team_works(&team);
  gpu_end_stall(&stall);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(random_collectives_work_on_any_mix_of_memory),
      TEST(sums_of_floats_stay_on_the_gpu),
      TEST(large_sums_of_the_whole_job_need_no_pieces),
      TEST(a_cancelled_sum_of_the_whole_job_leaves_the_next_one_right),
      TEST(the_cpu_sums_if_the_gpu_has_no_room),
      TEST(operations_wait_for_the_work_before_them_only),
      TEST(an_output_is_not_written_while_its_stream_reads_it)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
