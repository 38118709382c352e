/* All-reduce and broadcast on several hosts, each of which first sums its own workers' pieces. */
#include "collective/protocol.h"
#include "collective/rig.h"

#define LARGE (3 * MIB)

/* Hosts with three, two and one joint nodes. */
static struct job *start_unequal_hosts(void) {
  return job_start_on_hosts(PLAN(.joints = 6, .van = ""), "abacab");
}

/* Host a has a server and three workers, and host b has a server and one worker. */
static struct job *start_two_hosts(void) {
  return job_start_on_hosts(PLAN(.servers = 2, .workers = 4), "abaaab");
}

static int worker_rank(const struct job *job, int index) {
  return pslite_rank(job->members[3 + index].node, PSLITE_WORKER);
}

static uint64_t received_on_host_b(struct job *job) {
  return member_stats(&job->members[2]).received_bytes;
}

static void start_all(const struct rig *rig, const pslite_collective *calls,
                      pslite_ticket **tickets) {
  for (int rank = 0; rank < rig->job->worker_count; rank++)
    tickets[rank] = start_reduce(rig, rank, &calls[rank]);
}

static void reduce_all(const struct rig *rig, const pslite_collective *calls) {
  pslite_ticket *tickets[JOB_MAX_RANKS];
  start_all(rig, calls, tickets);
  assert_all_succeed(tickets, rig->job->worker_count);
}

static void every_type_is_summed_on_hosts_of_unequal_size(void) {
  struct job *job = start_unequal_hosts();
  struct rig rig = rig_open(job, SUMMING());
  const size_t counts[] = {0, 1, 1001, 200001};
  for (pslite_type type = 0; type < TYPES; type++)
    for (size_t i = 0; i < COUNT(counts); i++)
      check_all_reduce(&rig, type, (type + i) % 2 ? PSLITE_AVERAGE : PSLITE_ADD, counts[i]);
  check_all_reduce(&rig, PSLITE_INT32, PSLITE_AVERAGE, 4 * MIB);
  job_finish(job);
}

/* The server of host b sums half of the pieces. It gets each from its own worker and from host a.
 */
static void a_host_sends_each_byte_once(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  uint64_t before = received_on_host_b(job);
  check_all_reduce(&rig, PSLITE_FLOAT32, PSLITE_ADD, LARGE / 4);
  assert_in_range(received_on_host_b(job) - before, LARGE, LARGE + KIB);
  job_finish(job);
}

static void check_broadcast(const struct rig *rig, int root, size_t size) {
  pslite_ticket *tickets[JOB_MAX_RANKS];
  char *values = patterned(size + 1, (uint64_t)root), *outs[JOB_MAX_RANKS];
  for (int rank = 0; rank < rig->job->worker_count; rank++) {
    outs[rank] = rank == root && size % 2 ? NULL : test_memory(size + 1);
    tickets[rank] = start_broadcast(rig, rank,
                                    COLLECTIVE(.values = rank == root ? values : NULL,
                                               .out = outs[rank], .size = size, .root = root));
  }
  assert_all_succeed(tickets, rig->job->worker_count);
  for (int rank = 0; rank < rig->job->worker_count; rank++)
    assert_true(!outs[rank] || (memcmp(outs[rank], values, size) == 0 && !outs[rank][size]));
}

static void a_broadcast_reaches_every_host_from_every_root(void) {
  struct job *job = start_unequal_hosts();
  struct rig rig = rig_open(job, SUMMING());
  const size_t sizes[] = {0, 3, 2 * MIB, 2 * MIB + 1};
  for (int root = 0; root < job->worker_count; root++)
    for (size_t i = 0; i < COUNT(sizes); i++)
      check_broadcast(&rig, root, sizes[i]);
  job_finish(job);
}

static void a_broadcast_enters_a_host_once(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  uint64_t before = member_stats(&job->members[2]).sent_bytes;
  check_broadcast(&rig, worker_rank(job, 3), LARGE + 1);
  assert_in_range(member_stats(&job->members[2]).sent_bytes - before, LARGE / 2,
                  LARGE / 2 + 4 * KIB);
  job_finish(job);
}

/* Bit r of `dense` makes worker r send densely. */
static void check_sparse(const struct rig *rig, pslite_type type, size_t count, uint32_t block_size,
                         unsigned dense) {
  size_t size = count * size_of(type);
  int workers = rig->job->worker_count;
  pslite_collective calls[JOB_MAX_RANKS];
  for (int rank = 0; rank < workers; rank++)
    calls[rank] =
        *COLLECTIVE(.values = patchy_numbers(type, count, test_seed() + 7 * (size_t)rank + count),
                    .out = test_memory(size), .size = size, .type = type,
                    .rule = count % 2 ? PSLITE_AVERAGE : PSLITE_ADD);
  reduce_all(rig, calls);
  const void *expected = calls[0].out;
  for (int rank = 0; rank < workers; rank++) {
    calls[rank].block_size = dense >> rank & 1 ? 0 : block_size;
    calls[rank].out = rank ? (void *)calls[rank].values : patterned(size, 1);
  }
  reduce_all(rig, calls);
  for (int rank = 0; rank < workers; rank++)
    assert_same_numbers(type, calls[rank].out, expected, count);
}

static void the_sparse_result_has_the_bits_of_the_dense_one(void) {
  struct job *job = start_unequal_hosts();
  struct rig rig = rig_open(job, SUMMING());
  for (pslite_type type = 0; type < TYPES; type++)
    for (unsigned i = 0; i < 4; i++)
      check_sparse(&rig, type, 100000 + type + 3 * i, 64U << 2 * i, i ? 1U << (type + i) % 6 : 0);
  job_finish(job);
}

static void blocks_that_cancel_out_are_written_and_other_zeros_do_not_travel(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  uint64_t before = received_on_host_b(job);
  const float numbers[] = {1, 2, 4, -7};
  pslite_collective calls[4];
  for (int index = 0; index < 4; index++) {
    float *tensor = test_memory(LARGE);
    for (size_t i = 0; i < LARGE / 4; i += 100 * KIB / 4)
      tensor[i] = numbers[index];
    calls[worker_rank(job, index)] = *COLLECTIVE(IN_PLACE(tensor, LARGE), .block_size = KIB);
  }
  reduce_all(&rig, calls);
  for (int rank = 0; rank < 4; rank++)
    assert_memory_equal(calls[rank].out, test_memory(LARGE), LARGE);
  assert_in_range(received_on_host_b(job) - before, 1, LARGE / 50);
  job_finish(job);
}

/* Worker `index` has numbers[index] at both ends of a tensor of two pieces, one for each server. */
static void check_result(const struct rig *rig, pslite_type type, pslite_rule rule,
                         const double *numbers, double expected) {
  const size_t size = MIB, last = size / size_of(type) - 1;
  pslite_collective calls[4];
  for (int index = 0; index < 4; index++) {
    void *tensor = test_memory(size);
    set_number(type, tensor, 0, numbers[index]);
    set_number(type, tensor, last, numbers[index]);
    calls[worker_rank(rig->job, index)] =
        *COLLECTIVE(IN_PLACE(tensor, size), .type = type, .rule = rule);
  }
  reduce_all(rig, calls);
  for (int rank = 0; rank < 4; rank++)
    assert_true(number_at(type, calls[rank].out, 0) == expected &&
                number_at(type, calls[rank].out, last) == expected);
}

static void a_partial_sum_is_neither_rounded_nor_lets_an_average_overflow(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  const double large = 0x1p127, huge = 0x1p1023;
  check_result(&rig, PSLITE_FLOAT16, PSLITE_ADD, (double[]){2048, 1, 0, 1}, 2050);
  check_result(&rig, PSLITE_FLOAT16, PSLITE_ADD, (double[]){60000, 60000, 0, -60000}, 60000);
  check_result(&rig, PSLITE_BFLOAT16, PSLITE_ADD, (double[]){256, 1, 0, 1}, 258);
  check_result(&rig, PSLITE_INT32, PSLITE_AVERAGE, (double[]){2e9, 2e9, 2e9, 2e9}, 2e9);
  for (int i = 0; i < 2; i++) {
    pslite_type type = i ? PSLITE_BFLOAT16 : PSLITE_FLOAT32;
    check_result(&rig, type, PSLITE_AVERAGE, (double[]){large, large, large, large}, large);
    check_result(&rig, type, PSLITE_AVERAGE, (double[]){large, 0, 0, large}, large / 2);
  }
  check_result(&rig, PSLITE_FLOAT64, PSLITE_AVERAGE, (double[]){huge, huge, huge, huge}, huge);
  job_finish(job);
}

static void a_fixed_order_is_that_of_the_ranks_on_any_hosts(void) {
  struct job *job = start_unequal_hosts();
  struct rig rig = rig_open(job, SUMMING(.flags = PSLITE_FIXED_ORDER));
  const size_t count = 100000;
  uint64_t seed = test_seed();
  for (int repeat = 0; repeat < 2; repeat++) {
    float *expected = test_memory(4 * count);
    pslite_collective calls[JOB_MAX_RANKS];
    for (int rank = 0; rank < job->worker_count; rank++) {
      float *tensor = test_memory(4 * count);
      for (size_t i = 0; i < count; i++)
        expected[i] += tensor[i] = 1 / (float)(1 + next_random(&seed) % 1000);
      calls[rank] = *COLLECTIVE(IN_PLACE(tensor, 4 * count));
    }
    reduce_all(&rig, calls);
    for (int rank = 0; rank < job->worker_count; rank++)
      assert_memory_equal(calls[rank].out, expected, 4 * count);
    check_broadcast(&rig, repeat, MIB);
  }
  job_finish(job);
}

/* ---- Failures ---- */

static void describe_zeros(pslite_collective *calls, size_t size) {
  for (int rank = 0; rank < 4; rank++) {
    void *tensor = test_memory(LARGE);
    calls[rank] = *COLLECTIVE(IN_PLACE(tensor, size));
  }
}

static void a_call_that_differs_on_any_worker_fails_on_all(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  pslite_collective calls[4];
  pslite_ticket *tickets[4];
  /* Successive calls start at different servers, so each worker errs once on either route. */
  for (int i = 0; i < 8; i++) {
    describe_zeros(calls, 8);
    calls[i / 2].size = i % 4 ? LARGE : 0;
    start_all(&rig, calls, tickets);
    for (int rank = 0; rank < 4; rank++)
      assert_fails(settle(tickets[rank]), PSLITE_REJECTED, "differ in size");
  }
  check_all_reduce(&rig, PSLITE_FLOAT32, PSLITE_ADD, 100000);
  job_finish(job);
}

/* The worker of host b makes no call, so host a's leaders wait for its server. */
static void start_on_host_a(const struct rig *rig, pslite_ticket **tickets) {
  pslite_collective calls[4];
  describe_zeros(calls, LARGE);
  uint64_t before = received_on_host_b(rig->job);
  for (int index = 0; index < 3; index++)
    tickets[index] = start_reduce(rig, worker_rank(rig->job, index), &calls[index]);
  await(received_on_host_b(rig->job) - before >= LARGE / 2);
}

static void a_cancel_while_the_partial_sums_are_away_fails_every_worker(void) {
  struct job *job = start_two_hosts();
  struct rig rig = rig_open(job, SUMMING());
  pslite_ticket *tickets[3];
  start_on_host_a(&rig, tickets);
  assert_ok(pslite_cancel(tickets[1]));
  assert_fails(settle(tickets[1]), PSLITE_CANCELLED, "cancelled");
  for (int index = 0; index < 3; index += 2)
    assert_fails(settle(tickets[index]), PSLITE_REJECTED, "gave up");
  void *tensor = test_memory(LARGE);
  assert_fails(settle(start_reduce(&rig, worker_rank(job, 3), COLLECTIVE(IN_PLACE(tensor, LARGE)))),
               PSLITE_REJECTED, "gave up");
  check_all_reduce(&rig, PSLITE_FLOAT32, PSLITE_ADD, 100000);
  job_finish(job);
}

static void the_loss_of_any_node_fails_every_worker_that_waits(void) {
  const int lost_members[] = {1, 2, 3, 6};
  for (size_t i = 0; i < COUNT(lost_members); i++) {
    struct job *job = start_two_hosts();
    struct rig rig = rig_open(job, SUMMING());
    pslite_ticket *tickets[3];
    start_on_host_a(&rig, tickets);
    member_leave(&job->members[lost_members[i]], "it was told to");
    for (int index = 1; index < 3; index++)
      assert_fails(settle(tickets[index]), PSLITE_PEER_LOST, "lost");
    job_finish_with(job, PSLITE_PEER_LOST);
  }
}

/* Sends one float to server 0 in one stage of a piece that two workers sum on their host. */
static pslite_ticket *send_stage(const struct rig *rig, int rank, enum piece_stage stage,
                                 float *number) {
  struct piece_command command = {.kind = KIND_REDUCE, .stage = stage, .other_workers = 1};
  return issue(stage == STAGE_RESULT ? pslite_push : pslite_push_pull,
               job_open_worker(rig->job, rank, rig->app | GROUP_APP_BIT, 0),
               TRANSFER(KEY(0), VALUES(number, 4), OUT(number, 4),
                        .command = piece_command_encode(&command), .tag = 4));
}

/* Workers 0 and 1 wait for the result while one worker finishes. */
static pslite_status finish_while_the_sum_is_away(int finisher) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 3));
  struct rig rig = rig_open(job, SUMMING());
  float numbers[] = {1, 2};
  pslite_ticket *member = send_stage(&rig, 0, STAGE_MEMBER, &numbers[0]);
  assert_ok(settle(send_stage(&rig, 1, STAGE_LEADER, &numbers[1])));
  assert_true(numbers[1] == 3);
  member_begin_finish(job->workers[finisher]);
  await(member_peer(job->servers[0], PSLITE_WORKER, finisher).state != PSLITE_PEER_STATE_ALIVE);
  if (finisher != 1) {
    assert_pending(pslite_wait(member, A_MOMENT));
    numbers[1] = 10;
    assert_ok(settle(send_stage(&rig, 1, STAGE_RESULT, &numbers[1])));
  }
  pslite_status status = settle(member);
  assert_true(status != PSLITE_OK || numbers[0] == 10);
  job_finish(job);
  return status;
}

static void only_its_leader_can_fail_a_piece_by_finishing_before_the_result(void) {
  assert_int_equal(finish_while_the_sum_is_away(2), PSLITE_OK);
  assert_int_equal(finish_while_the_sum_is_away(1), PSLITE_REJECTED);
}

int main(int argc, char **argv) {
  const struct test tests[] = {
      TEST(every_type_is_summed_on_hosts_of_unequal_size),
      TEST(a_host_sends_each_byte_once),
      TEST(a_broadcast_reaches_every_host_from_every_root),
      TEST(a_broadcast_enters_a_host_once),
      TEST(the_sparse_result_has_the_bits_of_the_dense_one),
      TEST(blocks_that_cancel_out_are_written_and_other_zeros_do_not_travel),
      TEST(a_partial_sum_is_neither_rounded_nor_lets_an_average_overflow),
      TEST(a_fixed_order_is_that_of_the_ranks_on_any_hosts),
      TEST(a_call_that_differs_on_any_worker_fails_on_all),
      TEST(a_cancel_while_the_partial_sums_are_away_fails_every_worker),
      TEST(the_loss_of_any_node_fails_every_worker_that_waits),
      TEST(only_its_leader_can_fail_a_piece_by_finishing_before_the_result)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
