/* A job that stays on the host leaves the GPU driver alone. The tests run in this order. */
#include "gpu/depot.h"

#include <dlfcn.h>

static void use_the_host(pslite_worker *worker) {
  char *out = test_memory(MIB);
  assert_ok(perform(pslite_push_pull, worker,
                    TRANSFER(KEY(0), VALUES(patterned(MIB, 1), MIB), OUT(out, MIB))));
  assert_true(pattern_matches(out, MIB, 1));
}

static void the_library_does_not_load_the_driver(void) {
  pslite_worker *worker = store_open(job_shared(), STORE_PLACED);
  use_the_host(worker);
  assert_null(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD));
  assert_null(dlopen("libamdhip64.so.7", RTLD_NOW | RTLD_NOLOAD));
  char byte = 0;
  assert_fails(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(&byte, 1), .stream = &byte)),
               PSLITE_INVALID, "no working CUDA driver");
  assert_ok(
      perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(&byte, 1), .stream = PSLITE_NO_STREAM)));
}

static void the_library_does_not_initialise_a_loaded_driver(void) {
  gpu_load();
  sleep_for(A_MOMENT);
  use_the_host(store_open(job_shared(), STORE_PLACED));
  assert_true(gpu_is_real() || gpu_calls("cuInit") == 0);
}

static void host_buffers_take_no_context_from_a_driver_in_use(void) {
  gpu_count();
  /* HIP has no contexts, but must not be asked about a stream. */
  const char *call = BY_VENDOR("cuCtxPushCurrent_v2", "cuStreamIsCapturing");
  unsigned pushes = gpu_is_real() ? 0 : gpu_calls(call);
  use_the_host(store_open(job_shared(), STORE_PLACED));
  assert_true(gpu_is_real() || gpu_calls(call) == pushes);
}

static void a_driver_that_came_after_the_start_is_noticed(void) {
  struct job *job = job_shared();
  assert_round_trip(store_open(job, STORE_WHOLE), job_gpu_memory(job, GPU_PLAIN, MIB), MIB, 1);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(the_library_does_not_load_the_driver),
                                      TEST(the_library_does_not_initialise_a_loaded_driver),
                                      TEST(host_buffers_take_no_context_from_a_driver_in_use),
                                      TEST(a_driver_that_came_after_the_start_is_noticed)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
