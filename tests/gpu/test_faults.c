/* What happens when the driver refuses or fails. Only with the mock. */
#include "gpu/probe.h"
#undef KIB
#undef MIB
#include "gpu/depot.h"

enum { OUT_OF_MEMORY = 2, KERNEL_FAULT = 700 };

static void memory_that_cannot_be_pinned_is_copied_all_the_same(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  char *buffer = job_gpu_memory(job, GPU_PLAIN, LARGE);
  gpu_fail("cuMemHostRegister_v2", OUT_OF_MEMORY);
  assert_round_trip(store_open(job, STORE_WHOLE), buffer, LARGE, 1);
  gpu_fail("cuMemHostRegister_v2", 0);
  assert_int_equal(member_logged(job->workers[0], "can't be pinned"), 1);
  job_finish(job);
}

static void a_node_unpins_what_it_pinned_and_pins_once(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, 4 * MIB);
  assert_round_trip(worker, buffer, 4 * MIB, 1);
  unsigned pins = gpu_calls("cuMemHostRegister_v2");
  assert_round_trip(worker, buffer, 4 * MIB, 2);
  assert_int_equal(gpu_calls("cuMemHostRegister_v2"), pins);
  assert_true(gpu_live_objects() > 0);
  job_finish(job);
  assert_int_equal(gpu_live_objects(), 0);
}

static void a_failed_call_fails_the_request_and_delivers_nothing(void) {
  static const struct {
    const char *call, *name; /* the name in the message, after "cu" or "hip" */
    issuer operation;
  } faults[] = {{"cuStreamCreate", "StreamCreate", pslite_push},
                {"cuEventCreate", "EventCreate", pslite_pull},
                {"cuStreamQuery", "StreamQuery", pslite_push},
                {"cuMemcpyDtoHAsync_v2", "MemcpyDtoHAsync", pslite_push},
                {"cuMemcpyHtoDAsync_v2", "MemcpyHtoDAsync", pslite_pull},
                {"cuEventRecord", "EventRecord", pslite_push},
                {"cuEventRecord", "EventRecord", pslite_pull},
                {"cuEventSynchronize", "EventSynchronize", pslite_push},
                {"cuEventSynchronize", "EventSynchronize", pslite_pull},
                {"cuPointerGetAttributes", "PointerGetAttributes", pslite_push}};
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  const size_t size = 2 * MIB + 1;
  char *buffer = job_gpu_memory(job, GPU_PLAIN, size), *host = patterned(size, 1);
  assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(host, size))));
  for (size_t i = 0; i < COUNT(faults); i++) {
    gpu_fill(buffer, size, 2);
    gpu_fail(faults[i].call, KERNEL_FAULT);
    assert_fails(perform(faults[i].operation, worker,
                         TRANSFER(KEY(0), VALUES(buffer, size), OUT(buffer, size))),
                 PSLITE_SYSTEM, faults[i].name);
    assert_ok(perform(pslite_pull, worker, TRANSFER(KEY(0), OUT(host, size))));
    gpu_fail(faults[i].call, 0);
    assert_true(pattern_matches(host, size, 1));
  }
  assert_round_trip(worker, buffer, size, 3);
  job_finish(job);
}

static void failed_work_on_a_stream_fails_only_its_request(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct depot *depot = depot_open(job, GPU_PLAIN);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, MIB), *host = test_memory(MIB);
  assert_round_trip(depot->worker, buffer, MIB, 1);
  struct gpu_stall stall = gpu_fill_later(buffer, MIB, 2, false);
  depot->stream = stall.stream;
  pslite_ticket *push = issue(pslite_push, depot->worker,
                              TRANSFER(KEY(1), VALUES(buffer, MIB), .stream = stall.stream));
  pslite_ticket *pull = issue(pslite_pull, depot->worker, TRANSFER(KEY(0), OUT(host, MIB)));
  gpu_fail("cuEventQuery", KERNEL_FAULT);
  assert_fails(settle(push), PSLITE_SYSTEM, "stream has failed");
  assert_fails(settle(pull), PSLITE_REJECTED, "stream has failed");
  gpu_fail("cuEventQuery", 0);
  await(depot->released == 2);
  depot->stream = NULL;
  gpu_end_stall(&stall);
  assert_round_trip(depot->worker, buffer, MIB, 3);
  job_finish(job);
}

static void the_probe_finds_what_works(void) {
  static struct device_report report;
  gpu_fail("cuMemGetHandleForAddressRange", 801);
  device_probe(&report);
  gpu_fail("cuMemGetHandleForAddressRange", 0);
  assert_true(report.drivers[gpu_is_hip()].driver.works && report.gpu_count == 2 &&
              report.gpus[1].ipc.works);
  assert_string_equal(report.drivers[gpu_is_hip()].driver.text, BY_VENDOR("CUDA 12.8", "HIP 6.3"));
  assert_false(report.gpus[0].dmabuf.works);
  assert_contains(report.gpus[0].dmabuf.text,
                  BY_VENDOR("open kernel modules", "CONFIG_PCI_P2PDMA"));
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(memory_that_cannot_be_pinned_is_copied_all_the_same),
                                      TEST(a_node_unpins_what_it_pinned_and_pins_once),
                                      TEST(a_failed_call_fails_the_request_and_delivers_nothing),
                                      TEST(failed_work_on_a_stream_fails_only_its_request),
                                      TEST(the_probe_finds_what_works)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
