#include "collective/gpu_rig.h"

struct job *start_two_hosts(void) {
  return job_start_on_hosts(PLAN(.joints = HOST_WORKERS, .van = ""), "abab");
}

void finish_after_stream(struct job *job, pslite_ticket **tickets, struct gpu_stall *earlier) {
  struct gpu_stall later = gpu_fill_later(job_gpu_memory(job, GPU_PLAIN, KIB), KIB, STALE, true);
  expect(pslite_wait(tickets[0], A_MOMENT) == PSLITE_PENDING);
  expect(pslite_test(tickets[1]) == PSLITE_PENDING);
  gpu_resume(earlier);
  for (int rank = 0; rank < job->worker_count; rank++)
    expect_ok(settle(tickets[rank]));
  gpu_end_stall(&later);
  gpu_end_stall(earlier);
}

size_t summed_size(const struct job *job) {
  bool is_on_hosts = job->workers[0]->setting;
  return is_on_hosts ? PARTIAL_SIZE : 2 * MIB * (size_t)job->worker_count + 1000;
}

char *copy_to_gpu(struct job *job, const void *numbers, size_t size) {
  char *tensor = job_gpu_memory(job, GPU_PLAIN, size + 8) + 8;
  gpu_copy(tensor, numbers, size);
  return tensor;
}

uint64_t bytes_served(struct job *job) {
  uint64_t bytes = 0;
  for (int rank = 0; rank < job->server_count; rank++)
    bytes += member_stats(job->servers[rank]).served_bytes;
  return bytes;
}

void reduce_all(const struct rig *rig, char **values, char **outs, pslite_type type,
                pslite_rule rule) {
  pslite_ticket *tickets[JOB_MAX_RANKS];
  size_t size = summed_size(rig->job);
  for (int rank = 0; rank < rig->job->worker_count; rank++)
    tickets[rank] = start_reduce(rig, rank,
                                 COLLECTIVE(.values = values[rank], .out = outs[rank], .size = size,
                                            .type = type, .rule = rule));
  assert_all_succeed(tickets, rig->job->worker_count);
}

void cancel_at_many_moments(const struct rig *rig, size_t step) {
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
