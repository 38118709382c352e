/* What differs on HIP, and processes that have the drivers of both vendors. Only with the mocks. A
 * process chooses its vendor once, so ctest runs each test in a process of its own. */
#include "gpu/device.h"
#undef KIB
#undef MIB
#include "gpu/depot.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIZE (4 * MIB)

static void *load(const char *path) {
  void *library = dlopen(path, RTLD_NOW);
  assert_non_null(library);
  return library;
}

#define FIND(library, pointer, symbol)                                                             \
  memcpy((void *)&(pointer), (const void *)&(void *){dlsym(library, symbol)}, sizeof(pointer))

/* The mock of HIP 5 starts at once, and the library may need a tick of the clock to notice. */
static char *allocate_with_hip(void *library) {
  int (*allocate)(char **, size_t) = NULL;
  char *address = NULL;
  FIND(library, allocate, "hipMalloc");
  assert_int_equal(allocate(&address, SIZE), 0);
  sleep_for(A_MOMENT);
  return address;
}

static pslite_status push(pslite_worker *worker, const char *values, void *stream) {
  return perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, SIZE), .stream = stream));
}

static void *create_hip_stream(void *library) {
  int (*create)(void **, unsigned) = NULL;
  void *stream = NULL;
  FIND(library, create, "hipStreamCreateWithFlags");
  assert_int_equal(create(&stream, 1), 0);
  return stream;
}

/* In these three, the support's gpu_ functions use CUDA. */
static void cuda_comes_first_and_hip_is_refused(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *ours = job_gpu_memory(job, GPU_PLAIN, SIZE);
  assert_round_trip(worker, ours, SIZE, 1);
  void *hip = load(HIP_MOCK);
  const char *refusal = "belongs to HIP, but pslite already uses CUDA";
  assert_fails(push(worker, allocate_with_hip(hip), NULL), PSLITE_UNAVAILABLE, refusal);
  assert_fails(push(worker, ours, create_hip_stream(hip)), PSLITE_UNAVAILABLE, refusal);
  struct gpu_stall stall = gpu_fill_later(ours, SIZE, 2, false);
  gpu_resume(&stall);
  assert_ok(push(worker, ours, stall.stream));
  gpu_end_stall(&stall);
  assert_round_trip(worker, test_memory(SIZE), SIZE, 3);
}

static void a_started_cuda_driver_does_not_keep_hip_out(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *other = job_gpu_memory(job, GPU_PLAIN, SIZE), *host = test_memory(SIZE);
  assert_ok(push(worker, patterned(SIZE, 1), NULL));
  char *ours = allocate_with_hip(load(HIP_MOCK));
  assert_fails(push(worker, host, (void *)1), PSLITE_INVALID, "the drivers of two vendors");
  assert_ok(perform(pslite_pull, worker, TRANSFER(KEY(0), OUT(ours, SIZE))));
  assert_ok(push(worker, ours, NULL));
  const char *refusal = "belongs to CUDA, but pslite already uses HIP";
  assert_fails(push(worker, other, NULL), PSLITE_UNAVAILABLE, refusal);
  struct gpu_stall stall = gpu_read_later(other, SIZE);
  expect_fails(push(worker, ours, stall.stream), PSLITE_UNAVAILABLE, refusal);
  gpu_end_stall(&stall);
  assert_ok(perform(pslite_pull, worker, TRANSFER(KEY(0), OUT(host, SIZE))));
  assert_true(pattern_matches(host, SIZE, 1));
}

static void a_failed_cuda_driver_does_not_hide_hip_memory(void) {
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  gpu_count();
  gpu_fail("cuPointerGetAttributes", 700);
  assert_ok(push(worker, test_memory(SIZE), NULL));
  assert_ok(push(worker, allocate_with_hip(load(HIP_MOCK)), NULL));
}

static void hip_5_is_refused_only_for_gpu_memory(void) {
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  assert_fails(push(worker, allocate_with_hip(load(OLD_HIP_MOCK)), NULL), PSLITE_UNAVAILABLE,
               "Install ROCm 6.0 or later");
  assert_ok(push(worker, test_memory(SIZE), NULL));
}

static void a_copy_under_another_name_is_found(void) {
  char folder[] = "/tmp/pslite-hip-XXXXXX", path[64];
  assert_non_null(mkdtemp(folder));
  snprintf(path, sizeof path, "%s/libamdhip64-1a2b3c4d.so.6", folder);
  assert_int_equal(symlink(HIP_MOCK, path), 0);
  void *hip = load(path);
  assert_true(unlink(path) == 0 && rmdir(folder) == 0);
  assert_ok(push(store_open(job_shared(), STORE_WHOLE), allocate_with_hip(hip), NULL));
}

static void memory_of_another_hsa_client_is_refused(void) {
  void *hip = load(HIP_MOCK);
  void (*disown)(const void *) = NULL;
  FIND(hip, disown, "hip_mock_disown");
  char *buffer = allocate_with_hip(hip);
  disown(buffer);
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  const char *refusal = "not from this process's first HIP runtime";
  assert_fails(push(worker, buffer, NULL), PSLITE_UNAVAILABLE, refusal);
  assert_int_equal(mprotect(buffer, SIZE, PROT_READ), 0); /* as where GPU and host share memory */
  assert_fails(push(worker, buffer, NULL), PSLITE_UNAVAILABLE, refusal);
}

static void a_thread_keeps_its_gpu_and_gets_no_last_error(void) {
  void *hip = load(HIP_MOCK);
  int (*set_device)(int) = NULL, (*get_device)(int *) = NULL, (*last_error)(void) = NULL;
  FIND(hip, set_device, "hipSetDevice");
  FIND(hip, get_device, "hipGetDevice");
  FIND(hip, last_error, "hipGetLastError");
  pslite_worker *worker = store_open(job_shared(), STORE_WHOLE);
  char *buffer = allocate_with_hip(hip);
  assert_int_equal(set_device(1), 0);
  assert_ok(push(worker, buffer, NULL));
  assert_ok(push(worker, buffer, (void *)1));
  assert_fails(push(worker, buffer, &worker), PSLITE_INVALID, "not a stream of a working HIP");
  int device = 0;
  assert_true(last_error() == 0 && get_device(&device) == 0 && device == 1);
}

static void hip_pins_neither_twice_nor_for_reading_only(void) {
  struct device_buffer buffer;
  struct error error;
  assert_ok(device_locate(allocate_with_hip(load(HIP_MOCK)), SIZE, &buffer, &error));
  char *host = test_memory(SIZE);
  assert_int_equal(device_pin(0, host, SIZE, true, &error), PSLITE_UNAVAILABLE);
  assert_ok(device_pin(0, host, SIZE, false, &error));
  assert_int_equal(device_pin(0, host + MIB, MIB, false, &error), PSLITE_SYSTEM);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(cuda_comes_first_and_hip_is_refused),
                                      TEST(a_started_cuda_driver_does_not_keep_hip_out),
                                      TEST(a_failed_cuda_driver_does_not_hide_hip_memory),
                                      TEST(hip_5_is_refused_only_for_gpu_memory),
                                      TEST(a_copy_under_another_name_is_found),
                                      TEST(memory_of_another_hsa_client_is_refused),
                                      TEST(hip_pins_neither_twice_nor_for_reading_only),
                                      TEST(a_thread_keeps_its_gpu_and_gets_no_last_error)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
