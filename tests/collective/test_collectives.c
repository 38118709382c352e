/* All-reduce, dense and block-sparse, and broadcast. */
#include "collective/rig.h"
#include "node/node.h"
#include "transport/link/shared.h"

static void every_type_is_summed_and_averaged(void) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  const size_t counts[] = {0, 1, 1001, 70001};
  for (pslite_type type = 0; type < TYPES; type++)
    for (size_t i = 0; i < COUNT(counts); i++)
      check_all_reduce(&rig, type, (type + i) % 2 ? PSLITE_AVERAGE : PSLITE_ADD, counts[i]);
}

static void joint_nodes_with_several_threads_reduce_together(void) {
  struct job *job = job_start(PLAN(.joints = 3, .settings = {"PSLITE_THREADS=2"}, .van = ""));
  struct rig rig = rig_open(job, SUMMING());
  check_all_reduce(&rig, PSLITE_FLOAT32, PSLITE_AVERAGE, 500003);
  check_all_reduce(&rig, PSLITE_INT32, PSLITE_AVERAGE, 1000);
  job_finish(job);
}

static void assert_same(const void *a, const void *b, size_t size) {
  assert_true(memcmp(a, b, size) == 0);
}

static void a_tensor_beyond_the_window_is_spread_over_the_servers(void) {
  const size_t size = 20 * MIB;
  struct rig rig = rig_open(job_shared(), SUMMING());
  uint64_t before = member_stats(rig.job->servers[0]).received_bytes;
  char *values = patterned(size, 1), *zeros = test_memory(size);
  pslite_ticket *tickets[] = {
      start_reduce(&rig, 0, COLLECTIVE(IN_PLACE(values, size), .type = PSLITE_INT32)),
      start_reduce(&rig, 1, COLLECTIVE(IN_PLACE(zeros, size), .type = PSLITE_INT32))};
  assert_all_succeed(tickets, 2);
  assert_same(values, patterned(size, 1), size);
  assert_same(values, zeros, size);
  assert_in_range(member_stats(rig.job->servers[0]).received_bytes - before, size, size + MIB);
}

/* No piece is answered before the second worker calls, so the first sends just one window. */
static void more_pieces_are_in_flight_on_a_long_path(void) {
  const size_t size = 20 * MIB, window = 16 * MIB;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  job->workers[0]->node->worker->largest_window = window;
  char *values = patterned(size, 1), *zeros = test_memory(size);
  pslite_ticket *tickets[2];
  tickets[0] = start_reduce(&rig, 0, COLLECTIVE(IN_PLACE(values, size), .type = PSLITE_INT32));
  await(member_stats(job->servers[0]).received_bytes >= window - MIB);
  rig_flush(&rig, 0);
  assert_in_range(member_stats(job->servers[0]).received_bytes, window - MIB, window + KIB);
  tickets[1] = start_reduce(&rig, 1, COLLECTIVE(IN_PLACE(zeros, size), .type = PSLITE_INT32));
  assert_all_succeed(tickets, 2);
  assert_same(zeros, patterned(size, 1), size);
  job_finish(job);
}

/* One worker starts them all before the other starts any. */
static void many_are_in_flight_and_each_calls_back_once(void) {
  enum { CALLS = 40 };
  struct rig rig = {.job = job_shared()};
  rig.app = ++rig.job->last_app;
  for (int rank = 0; rank < 2; rank++) {
    assert_ok(pslite_aggregate(rig.job->servers[rank]->node, &SUMMING(.app = rig.app)));
    rig.groups[rank] =
        rig_open_group(&rig, rig.job->workers[rank]->node, rank ? PSLITE_CALLBACK_THREAD : 0);
  }
  struct outcome *outcome = test_memory(sizeof *outcome);
  int32_t *tensors[2][CALLS];
  for (int rank = 0; rank < 2; rank++)
    for (size_t call = 0; call < CALLS; call++) {
      size_t size = call % 8 ? 8 : 3 * MIB;
      int32_t *tensor = tensors[rank][call] = test_memory(size);
      tensor[1] = (int32_t)call << 8 * rank;
      assert_ok(pslite_all_reduce(
          rig.groups[rank], COLLECTIVE(IN_PLACE(tensor, size), .type = PSLITE_INT32, NOTE(outcome)),
          NULL));
    }
  await(outcome->calls == 2 * CALLS);
  assert_int_equal(outcome->failures, 0);
  for (size_t call = 0; call < CALLS; call++)
    assert_true(tensors[0][call][1] == (int32_t)call * 257 &&
                tensors[1][call][1] == (int32_t)call * 257);
}

static void finishing_waits_for_an_all_reduce(void) {
  const size_t size = 12 * MIB;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  struct outcome *outcome = test_memory(sizeof *outcome);
  float *tensors[] = {test_memory(size), test_memory(size)};
  tensors[0][size / 4 - 1] = 7;
  for (int rank = 0; rank < 2; rank++)
    start_reduce(&rig, rank, COLLECTIVE(IN_PLACE(tensors[rank], size), NOTE(outcome)));
  job_finish(job);
  assert_true(outcome->calls == 2 && outcome->failures == 0 && tensors[1][size / 4 - 1] == 7);
}

static void a_broadcast_copies_the_roots_bytes(void) {
  struct rig rig = rig_open(job_shared(), SUMMING(.flags = PSLITE_FIXED_ORDER));
  const size_t sizes[] = {0, 3, 2 * MIB + 1, 70001};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    int root = (int)i % 2;
    size_t size = sizes[i];
    char *values = patterned(size + 1, i), *out = test_memory(size + 1);
    char *own = i < 2 ? NULL : test_memory(size);
    pslite_ticket *tickets[] = {
        start_broadcast(&rig, !root, COLLECTIVE(.out = out, .size = size, .root = root)),
        start_broadcast(&rig, root,
                        COLLECTIVE(.values = values, .out = own, .size = size, .root = root))};
    assert_all_succeed(tickets, 2);
    assert_same(out, values, size);
    assert_same(own ? own : out, values, size);
    assert_int_equal(out[size], 0);
  }
}

/* ---- Three workers ---- */

static const int orders[][3] = {{0, 1, 2}, {2, 1, 0}, {1, 2, 0}, {0, 2, 1}};

/* The workers' shares reach the server in `order`. */
static void reduce_in_order(const struct rig *rig, const int *order, pslite_collective *calls) {
  pslite_ticket *tickets[3];
  for (size_t i = 0; i < 3; i++) {
    tickets[i] = start_reduce(rig, order[i], &calls[order[i]]);
    rig_flush(rig, order[i]);
  }
  assert_all_succeed(tickets, 3);
}

/* 1e8 + 1 - 1e8 is 0 in float32, and 1 where the large ones meet first. */
static float sum_in_order(const struct rig *rig, const int *order, uint32_t block_size) {
  const size_t size = 400 * KIB, last = size / 4 - 1;
  const float numbers[] = {1e8F, 1, -1e8F};
  pslite_collective calls[3];
  for (size_t rank = 0; rank < 3; rank++) {
    float *tensor = test_memory(size);
    tensor[last] = numbers[rank];
    calls[rank] = *COLLECTIVE(IN_PLACE(tensor, size), .block_size = block_size);
  }
  reduce_in_order(rig, order, calls);
  return ((float *)calls[0].out)[last];
}

static void a_fixed_order_gives_the_same_bits_whoever_comes_first(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 3));
  struct rig loose = rig_open(job, SUMMING());
  struct rig fixed = rig_open(job, SUMMING(.flags = PSLITE_FIXED_ORDER));
  assert_true(sum_in_order(&loose, orders[3], 0) == 1);
  for (size_t i = 0; i < COUNT(orders); i++)
    assert_true(sum_in_order(&fixed, orders[i], 0) == 0 &&
                sum_in_order(&fixed, orders[i], 256) == 0);
  job_finish(job);
}

static void small_floats_accumulate_in_float32(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 3));
  struct rig rig = rig_open(job, SUMMING());
  const double numbers[][2] = {{2048, 60000}, {1, 60000}, {1, -60000}};
  pslite_collective calls[3];
  for (size_t rank = 0; rank < 3; rank++) {
    void *tensor = test_memory(4);
    for (size_t i = 0; i < 2; i++)
      set_number(PSLITE_FLOAT16, tensor, i, numbers[rank][i]);
    calls[rank] = *COLLECTIVE(IN_PLACE(tensor, 4), .type = PSLITE_FLOAT16);
  }
  reduce_in_order(&rig, orders[0], calls);
  assert_true(number_at(PSLITE_FLOAT16, calls[1].out, 0) == 2050);
  assert_true(number_at(PSLITE_FLOAT16, calls[1].out, 1) == 60000);
  job_finish(job);
}

/* Bit r of `dense` makes worker r send densely. */
static void check_sparse(const struct rig *rig, pslite_type type, size_t count, uint32_t block_size,
                         unsigned dense, const int *order) {
  size_t size = count * size_of(type);
  pslite_collective calls[3];
  for (size_t rank = 0; rank < 3; rank++)
    calls[rank] = *COLLECTIVE(.values = patchy_numbers(type, count, test_seed() + 7 * rank + count),
                              .out = test_memory(size), .size = size, .type = type,
                              .rule = count % 2 ? PSLITE_AVERAGE : PSLITE_ADD);
  reduce_in_order(rig, order, calls);
  const void *expected = calls[0].out;
  for (size_t rank = 0; rank < 3; rank++) {
    calls[rank].block_size = dense >> rank & 1 ? 0 : block_size;
    calls[rank].out = rank ? (void *)calls[rank].values : patterned(size, 1);
  }
  reduce_in_order(rig, order, calls);
  for (size_t rank = 0; rank < 3; rank++)
    assert_same_numbers(type, calls[rank].out, expected, count);
}

static void the_sparse_result_has_the_bits_of_the_dense_one(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 3));
  struct rig rig = rig_open(job, SUMMING());
  for (pslite_type type = 0; type < TYPES; type++)
    for (unsigned i = 0; i < 4; i++)
      check_sparse(&rig, type, 20000 + type + 3 * i, 64U << 2 * i, i, orders[(type + i) % 4]);
  check_sparse(&rig, PSLITE_BFLOAT16, 300001, 64, 0, orders[1]);
  check_sparse(&rig, PSLITE_FLOAT32, 150000, 65536, 4, orders[2]);
  job_finish(job);
}

static void blocks_of_zeros_travel_in_neither_direction(void) {
  const size_t size = 8 * MIB, block = KIB;
  struct rig rig = rig_open(job_shared(), SUMMING());
  pslite_stats before = member_stats(rig.job->workers[0]);
  float *tensors[2];
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++) {
    tensors[rank] = test_memory(size);
    for (size_t offset = (size_t)rank * block; offset < size; offset += 100 * block)
      tensors[rank][offset / 4 + 200] = (float)rank + 1;
    tickets[rank] =
        start_reduce(&rig, rank, COLLECTIVE(IN_PLACE(tensors[rank], size), .block_size = KIB));
  }
  assert_all_succeed(tickets, 2);
  pslite_stats after = member_stats(rig.job->workers[0]);
  assert_in_range(after.sent_bytes - before.sent_bytes, size / 100, size * 12 / 1000);
  assert_in_range(after.received_bytes - before.received_bytes, size / 50, size * 22 / 1000);
  assert_same(tensors[0], tensors[1], size);
  assert_true(tensors[0][200] == 1 && tensors[0][456] == 2);
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(every_type_is_summed_and_averaged),
                               TEST(joint_nodes_with_several_threads_reduce_together),
                               TEST(a_tensor_beyond_the_window_is_spread_over_the_servers),
                               TEST(more_pieces_are_in_flight_on_a_long_path),
                               TEST(many_are_in_flight_and_each_calls_back_once),
                               TEST(finishing_waits_for_an_all_reduce),
                               TEST(a_broadcast_copies_the_roots_bytes),
                               TEST(a_fixed_order_gives_the_same_bits_whoever_comes_first),
                               TEST(small_floats_accumulate_in_float32),
                               TEST(the_sparse_result_has_the_bits_of_the_dense_one),
                               TEST(blocks_of_zeros_travel_in_neither_direction)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
