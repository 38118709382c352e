/* Ids, gradients and rows in GPU memory. */
#include "embedding/rig.h"
#include "support/gpu.h"

enum { FRESH = 2 };

static void arrays_of_every_kind_work_in_pieces(void) {
  const size_t count = 40000;
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", 1)));
  int32_t *narrow = test_memory(4 * count);
  uint64_t *wide = id_range((uint64_t)-5, count);
  float *gradients = same_numbers(0, count), *rows = same_numbers(0, count);
  for (size_t i = 0; i < count; i++)
    gradients[i] = (float)(narrow[i] = (int32_t)i - 5);
  for (enum gpu_kind kind = 0; kind < GPU_KIND_COUNT; kind += 3) {
    struct gpu_memory ids = gpu_allocate(kind, 8 * count), values = gpu_allocate(kind, 4 * count);
    gpu_copy(ids.address, narrow, 4 * count);
    gpu_copy(values.address, gradients, 4 * count);
    assert_ok(make_call(pslite_table_push, table,
                        CALL(IDS(ids.address, count), VALUES(values.address, 4 * count),
                             .flags = PSLITE_INT32_IDS)));
    gpu_copy(ids.address, wide, 8 * count);
    assert_ok(make_call(pslite_table_pull, table,
                        CALL(IDS(ids.address, count), OUT(values.address, 4 * count))));
    gpu_copy(rows, values.address, 4 * count);
    for (size_t i = 0; i < count; i++)
      assert_true(rows[i] == -gradients[i]);
    assert_ok(make_call(pslite_table_delete, table, CALL(IDS(ids.address, count))));
    assert_int_equal(count_rows(table), 0);
    gpu_free(ids);
    gpu_free(values);
  }
  job_finish(job);
}

static void a_call_waits_for_its_stream_and_later_calls_for_it(void) {
  const size_t count = 100, size = 4 * count;
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", 1)));
  struct gpu_memory values = gpu_allocate(GPU_PLAIN, size);
  char *out = test_memory(size);
  struct gpu_stall stall = gpu_fill_later(values.address, size, FRESH, false);
  const pslite_table_call *call =
      CALL(IDS(NULL, count), VALUES(values.address, size), .stream = stall.stream);
  pslite_ticket *cancelled = start_call(pslite_table_fill, table, call);
  pslite_ticket *fill = start_call(pslite_table_fill, table, call);
  pslite_ticket *pull =
      start_call(pslite_table_pull, table, CALL(IDS(id_range(0, count), count), OUT(out, size)));
  expect_ok(pslite_cancel(cancelled));
  expect_fails(settle(cancelled), PSLITE_CANCELLED, "");
  pslite_status early = pslite_wait(pull, A_MOMENT);
  gpu_resume(&stall);
  assert_ok(settle(fill));
  assert_ok(settle(pull));
  gpu_end_stall(&stall);
  assert_int_equal(early, PSLITE_PENDING);
  assert_true(pattern_matches(out, size, FRESH));
  gpu_free(values);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(arrays_of_every_kind_work_in_pieces),
      TEST(a_call_waits_for_its_stream_and_later_calls_for_it),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
