/* Tensors on a GPU: the mock driver, whose memory the host can't touch, or with
 * PSLITE_TEST_GPU=real the host's own. */
#include "collective/rig.h"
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

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(an_all_reduce_waits_for_earlier_work_on_its_stream_only),
                               TEST(a_broadcast_goes_from_gpu_to_gpu)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
