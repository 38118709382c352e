/* The workers of each of several hosts sum their part of an all-reduce on their GPUs. */
#include "collective/gpu_rig.h"
#include "collective/worker_gpu_tensors.h"
#include "support/resizing.h"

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

static void the_gpus_go_on_summing_after_a_server_has_joined(void) {
  struct job *job = job_start_on_hosts(PLAN(.joints = 3, .van = ""), "aab");
  struct rig rig = {.job = job};
  for (int rank = 0; rank < 3; rank++) {
    assert_ok(pslite_aggregate(job->servers[rank]->node, NULL));
    assert_ok(pslite_group_open(job->workers[rank]->node, NULL, &rig.groups[rank]));
  }
  assert_ok(pslite_aggregate(job_add_server(job)->node, NULL));
  job_await_shards(job);
  assert_int_equal(reduce_exactly(&rig, PSLITE_FLOAT32, PSLITE_ADD, 0), 4);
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
  const struct test tests[] = {TEST(each_host_sends_one_partial_sum_from_its_gpus),
                               TEST(hosts_may_have_different_numbers_of_workers),
                               TEST(the_gpus_go_on_summing_after_a_server_has_joined),
                               TEST(the_servers_may_be_on_any_hosts),
                               TEST(a_partial_sum_waits_for_earlier_work_on_its_stream_only),
                               TEST(an_average_whose_partial_sum_overflows_is_left_to_the_servers),
                               TEST(a_fixed_order_on_several_hosts_is_left_to_the_servers),
                               TEST(a_full_arena_leaves_the_sum_to_the_servers),
                               TEST(a_deadline_ends_a_sum_on_several_hosts_in_each_stage),
                               TEST(a_lost_node_ends_a_sum_on_several_hosts_in_each_stage)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
