/* Tensors in GPU memory. */
#include "publishing/rig.h"
#include "support/gpu.h"

enum { OLD = 1, FRESH = 2 };

static pslite_tensor tensor_in(const char *name, struct gpu_memory memory, void *stream) {
  return (pslite_tensor){name, "bytes", NULL, 0, memory.address, memory.size, stream};
}

#define ONE(tensor) .name = "policy", .tensors = &(tensor), .tensor_count = 1
#define INTO_ONE(tensor) .name = "policy", .out = &(tensor), .out_count = 1

static void tensors_move_between_all_kinds_of_memory(void) {
  static const size_t sizes[GPU_KIND_COUNT] = {MIB + 3, 1, 70 * KIB, 5000, 300 * KIB};
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  struct gpu_memory from[GPU_KIND_COUNT], to[GPU_KIND_COUNT];
  pslite_tensor tensors[GPU_KIND_COUNT], out[GPU_KIND_COUNT];
  for (enum gpu_kind kind = 0; kind < GPU_KIND_COUNT; kind++) {
    from[kind] = gpu_allocate(kind, sizes[kind]);
    to[kind] = gpu_allocate((kind + 1) % GPU_KIND_COUNT, sizes[kind]);
    gpu_fill(from[kind].address, sizes[kind], kind);
    tensors[kind] = tensor_in(gpu_kind_names[kind], from[kind], NULL);
    out[kind] = tensor_in(gpu_kind_names[kind], to[kind], NULL);
  }
  assert_ok(
      publish(node, PUBLISH(.name = "policy", .tensors = tensors, .tensor_count = COUNT(tensors))));
  assert_ok(fetch(node, FETCH(.name = "policy", .out = out, .out_count = COUNT(out))));
  for (enum gpu_kind kind = 0; kind < GPU_KIND_COUNT; kind++) {
    assert_true(gpu_matches(to[kind].address, sizes[kind], kind));
    gpu_free(from[kind]);
    gpu_free(to[kind]);
  }
  job_finish(job);
}

static void a_publish_waits_for_its_stream_and_delays_no_other_name(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  struct gpu_memory memory = gpu_allocate(GPU_PLAIN, 200 * KIB);
  pslite_tensor out = {"w", "bytes", NULL, 0, test_memory(memory.size), memory.size, NULL};
  for (int on_default = 0; on_default <= 1; on_default++) {
    gpu_fill(memory.address, memory.size, OLD);
    struct gpu_stall stall = gpu_fill_later(memory.address, memory.size, FRESH, on_default);
    pslite_tensor tensor = tensor_in("w", memory, on_default ? NULL : stall.stream);
    pslite_ticket *cancelled = start_publish(node, PUBLISH(ONE(tensor)));
    pslite_ticket *ticket = start_publish(node, PUBLISH(ONE(tensor)));
    expect_ok(pslite_cancel(cancelled));
    expect_fails(settle(cancelled), PSLITE_CANCELLED, "");
    expect_ok(publish(node, PUBLISH(.name = "other")));
    pslite_status early = pslite_wait(ticket, A_MOMENT);
    gpu_resume(&stall);
    assert_ok(settle(ticket));
    gpu_end_stall(&stall);
    assert_int_equal(early, PSLITE_PENDING);
    assert_ok(fetch(node, FETCH(INTO_ONE(out))));
    assert_true(pattern_matches(out.address, out.size, FRESH));
  }
  gpu_free(memory);
  job_finish(job);
}

static void a_fetch_lets_its_stream_read_the_old_values(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  struct gpu_memory memory = gpu_allocate(GPU_PLAIN, 200 * KIB);
  pslite_tensor tensor = {"w", "bytes", NULL, 0, patterned(memory.size, FRESH), memory.size, NULL};
  assert_ok(publish(node, PUBLISH(ONE(tensor))));
  gpu_fill(memory.address, memory.size, OLD);
  struct gpu_stall stall = gpu_read_later(memory.address, memory.size);
  pslite_tensor out = tensor_in("w", memory, stall.stream);
  expect_fails(fetch(node, FETCH(INTO_ONE(out), .deadline = A_MOMENT)), PSLITE_TIMED_OUT, "");
  pslite_ticket *ticket = start_fetch(node, FETCH(INTO_ONE(out)));
  gpu_resume(&stall);
  assert_ok(settle(ticket));
  assert_true(gpu_matches(stall.bytes.address, memory.size, OLD));
  assert_true(gpu_matches(memory.address, memory.size, FRESH));
  gpu_end_stall(&stall);

  struct outcome outcome = {0};
  stall = gpu_read_later(memory.address, memory.size);
  out.stream = stall.stream;
  assert_ok(pslite_fetch(node, FETCH(INTO_ONE(out), NOTE(&outcome)), NULL));
  member_leave(job->workers[0], "a test");
  gpu_resume(&stall);
  gpu_end_stall(&stall);
  assert_int_equal(outcome.status, PSLITE_FINISHED);
  gpu_free(memory);
  job_finish_with(job, PSLITE_PEER_LOST);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(tensors_move_between_all_kinds_of_memory),
      TEST(a_publish_waits_for_its_stream_and_delays_no_other_name),
      TEST(a_fetch_lets_its_stream_read_the_old_values),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
