/* A collective that the servers sum or carry follows the stream of its tensor on a GPU. */
#include "collective/gpu_rig.h"

/* Worker 0's tensor is filled by a stalled stream, and worker 1 adds zeros from the host. */
static void reduce_after_stream(bool on_default) {
  struct rig rig = rig_open(job_shared(), SUMMING());
  char *tensor = job_gpu_memory(rig.job, GPU_PLAIN, SIZE), *zeros = test_memory(SIZE);
  gpu_fill(tensor, SIZE, STALE);
  struct gpu_stall earlier = gpu_fill_later(tensor, SIZE, FRESH, on_default);
  pslite_ticket *tickets[] = {
      start_reduce(&rig, 0,
                   COLLECTIVE(IN_PLACE(tensor, SIZE), .type = PSLITE_INT32, .block_size = KIB,
                              .stream = earlier.stream)),
      start_reduce(&rig, 1,
                   COLLECTIVE(IN_PLACE(zeros, SIZE), .type = PSLITE_INT32, .block_size = KIB))};
  finish_after_stream(rig.job, tickets, &earlier);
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

/* Each worker leads some pieces, and more than a window are sent. */
#define HOSTS_SIZE (9 * MIB + 4)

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

int main(int argc, char **argv) {
  const struct test tests[] = {
      TEST(an_all_reduce_waits_for_earlier_work_on_its_stream_only),
      TEST(a_broadcast_goes_from_gpu_to_gpu),
      TEST(an_all_reduce_on_several_hosts_waits_for_earlier_work_on_its_stream_only),
      TEST(a_leader_waits_for_the_default_stream_of_out),
      TEST(a_leader_waits_for_out_on_another_gpu_than_its_values),
      TEST(a_broadcast_on_several_hosts_waits_for_earlier_work_on_its_stream_only)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
