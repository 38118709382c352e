/* GPUDirect RDMA, with the mock driver on a real RDMA device. Where the adapter is to accept
 * GPU memory, the mock's backing is registered under the GPU's addresses. Where it is not, the
 * kernel itself refuses those addresses, as it does on a host without nvidia-peermem. */
#include "topology/mock_host.h"
#include "van/verbs/library.h"
#undef KIB
#undef MIB
#include "gpu/depot.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>

/* Its last part is too large for a head, from which it would be copied. */
#define SIZE (MIB + 50001)

enum behaviour { REFUSES, WORKS, DROPS_BYTES };

static struct adapter {
  enum behaviour dmabuf, peermem;
  int refusal;       /* an errno in place of the kernel's, or 0 */
  bool hangs;        /* a READ into a GPU never completes */
  size_t most_bytes; /* in one registration; 0: any */
} adapter;

static struct verbs_calls real;
static struct ibv_mr *(*register_as)(struct ibv_pd *, void *, size_t, uint64_t, int);
static atomic_uint registrations;
static char elsewhere[MIB] __attribute__((aligned(64 * KIB)));

static struct ibv_mr *register_gpu(enum behaviour behaviour, struct ibv_pd *domain, char *address,
                                   size_t size, int access) {
  errno = adapter.refusal;
  if (behaviour == REFUSES)
    return adapter.refusal ? NULL : (real.reg_mr)(domain, address, size, access);
  errno = ENOMEM;
  if (adapter.most_bytes && size > adapter.most_bytes)
    return NULL;
  registrations++;
  void *backing = behaviour == WORKS ? gpu_backing(address) : elsewhere;
  return register_as(domain, backing, size, (uintptr_t)address, access);
}

static struct ibv_mr *reg_mr(struct ibv_pd *domain, void *address, size_t size, int access) {
  return gpu_backing(address) ? register_gpu(adapter.peermem, domain, address, size, access)
                              : (real.reg_mr)(domain, address, size, access);
}

static struct ibv_mr *reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t size,
                                    uint64_t address, int fd, int access) {
  expect(gpu_is_hip() == (offset != 0) && address % 4096 == 0 && (fcntl(fd, F_GETFD) & FD_CLOEXEC));
  if (adapter.dmabuf == REFUSES && !adapter.refusal)
    return real.reg_dmabuf_mr(domain, offset, size, address, fd, access);
  return register_gpu(adapter.dmabuf, domain, (char *)address, size, access);
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *chain, struct ibv_send_wr **refused) {
  if (adapter.hangs && chain->opcode == IBV_WR_RDMA_READ &&
      gpu_backing((void *)chain->sg_list->addr))
    return 0;
  return real.post_send(pair, chain, refused);
}

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's names
__typeof__(rdma_libraries_load) __real_rdma_libraries_load, __wrap_rdma_libraries_load;

pslite_status __wrap_rdma_libraries_load(struct rdma_libraries *libraries, struct error *error) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pslite_status status = __real_rdma_libraries_load(libraries, error);
  if (status != PSLITE_OK)
    return status;
  pthread_mutex_lock(&lock);
  if (!register_as) {
    real = libraries->verbs;
    void *address = dlsym(libraries->verbs_handle, "ibv_reg_mr_iova");
    memcpy((void *)&register_as, (const void *)&address, sizeof address);
  }
  pthread_mutex_unlock(&lock);
  libraries->verbs.reg_mr = reg_mr;
  libraries->verbs.reg_mr_iova2 = NULL;
  libraries->verbs.reg_dmabuf_mr = reg_dmabuf_mr;
  libraries->verbs.post_send = post_send;
  return PSLITE_OK;
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)

/* Both ends are on one host, where IPC would come first: so only one has its values on a GPU. */
static struct job *start_with(struct adapter chosen) {
  gpu_count();
  adapter = chosen;
  return job_start(PLAN(.servers = 1, .workers = 1));
}

static void assert_direct(struct job *job, char *buffer, uint64_t seed) {
  uint64_t copied = member_stats(job->workers[0]).copied_bytes;
  unsigned flushes = gpu_calls("cuFlushGPUDirectRDMAWrites");
  assert_round_trip(store_open(job, STORE_WHOLE), buffer, SIZE, seed);
  assert_int_equal(member_stats(job->workers[0]).copied_bytes, copied);
  assert_true(gpu_is_hip() || gpu_calls("cuFlushGPUDirectRDMAWrites") > flushes);
}

static void assert_staged(struct job *job, char *buffer, const char *cause, const char *fix) {
  struct job_member *worker = job->workers[0];
  uint64_t copied = member_stats(worker).copied_bytes;
  assert_round_trip(store_open(job, STORE_WHOLE), buffer, SIZE, 1);
  assert_int_equal(member_stats(worker).copied_bytes - copied, 2 * SIZE);
  assert_int_equal(member_logged(worker, "warning: "), 1);
  assert_contains(pslite_get_step(worker->node, PSLITE_STEP_GPU_STAGING), cause);
  assert_contains(pslite_get_step(worker->node, PSLITE_STEP_GPU_STAGING), fix);
}

static void dmabuf_comes_first_and_is_cached_by_buffer_id(void) {
  struct job *job = start_with((struct adapter){.dmabuf = WORKS, .peermem = WORKS});
  for (uint64_t seed = 0; seed < 3; seed++) {
    struct gpu_memory memory = gpu_allocate(seed ? GPU_PLAIN : GPU_POOLED, SIZE + 5);
    unsigned before = registrations;
    assert_direct(job, memory.address + 5, seed);
    assert_int_equal(registrations - before, seed ? 1 : 2); /* the first has the trial */
    gpu_free(memory);
  }
  assert_int_equal(member_logged(job->workers[0], "warning: "), 0);
  job_finish(job);
}

static void registered_ranges_do_not_crowd_the_cache(void) {
  struct job *job = start_with((struct adapter){.dmabuf = WORKS});
  char *first = job_gpu_memory(job, GPU_PLAIN, SIZE),
       *second = job_gpu_memory(job, GPU_PLAIN, SIZE);
  for (size_t i = 0; i < 300; i++)
    assert_ok(pslite_register(job->workers[0]->node, first + i * KIB, KIB));
  assert_direct(job, first, 1);
  assert_direct(job, second, 2);
  unsigned before = registrations;
  assert_direct(job, first, 3);
  assert_int_equal(registrations, before);
  job_finish(job);
}

static void a_server_places_and_answers_directly(void) {
  struct job *job = start_with((struct adapter){.dmabuf = WORKS});
  struct depot *depot = depot_open(job, GPU_PLAIN);
  assert_round_trip(depot->worker, test_memory(SIZE), SIZE, 1);
  assert_true(gpu_matches(depot_slot(depot, 0), SIZE, 1));
  assert_int_equal(member_stats(job->servers[0]).copied_bytes, 0);
  /* From GPU to GPU on one host, the adapter is not needed. */
  assert_round_trip(depot->worker, job_gpu_memory(job, GPU_PLAIN, SIZE), SIZE, 2);
  job_finish(job);
}

static void peermem_comes_next(void) {
  struct job *job = start_with((struct adapter){.peermem = WORKS});
  assert_direct(job, job_gpu_memory(job, GPU_PLAIN, SIZE), 1);
  job_finish(job);
}

/* Elsewhere: "ibv_reg_mr cuda_comm_buf failed", and "process_vm_readv ... Bad address". */
static void a_refused_registration_is_staged(void) {
  struct job *job = start_with((struct adapter){0});
  assert_staged(job, job_gpu_memory(job, GPU_PLAIN, SIZE), "EFAULT",
                BY_VENDOR("modprobe nvidia-peermem", "amdgpu-dkms"));
  job_finish(job);
}

/* Elsewhere: "Unable to register memory (type = 2) RC: -22". */
static void a_registration_that_is_invalid_is_staged(void) {
  struct job *job = start_with((struct adapter){.refusal = EINVAL});
  assert_staged(job, job_gpu_memory(job, GPU_POOLED, SIZE), "EINVAL",
                BY_VENDOR("open kernel modules", "CONFIG_PCI_P2PDMA"));
  job_finish(job);
}

/* That error's other cause: such memory refuses SYNC_MEMOPS. ROCm exports no dma-buf of it. */
static void mapped_memory_is_direct_only_while_it_is_registered(void) {
  struct job *job =
      start_with((struct adapter){.dmabuf = WORKS, .peermem = BY_VENDOR(REFUSES, WORKS)});
  char *buffer = job_gpu_memory(job, GPU_MAPPED, 4 * MIB) + MIB + 1;
  assert_ok(pslite_register(job->workers[0]->node, buffer, SIZE));
  assert_direct(job, buffer, 1);
  assert_ok(pslite_deregister(job->workers[0]->node, buffer, SIZE));
  assert_staged(job, buffer, "MemMap", "pslite_register");
  job_finish(job);
}

static void a_transfer_that_hangs_is_found_by_the_trial(void) {
  struct job *job = start_with((struct adapter){.peermem = WORKS, .hangs = true});
  assert_staged(job, job_gpu_memory(job, GPU_PLAIN, SIZE), "did not end within", "ACS");
  job_finish(job);
}

static void a_transfer_that_drops_bytes_is_found_by_the_trial(void) {
  struct job *job = start_with((struct adapter){.dmabuf = DROPS_BYTES});
  assert_staged(job, job_gpu_memory(job, GPU_PLAIN, SIZE), "wrong bytes", "IOMMU");
  job_finish(job);
}

static void a_buffer_beyond_the_window_on_the_bus_is_staged_alone(void) {
  struct job *job = start_with((struct adapter){.dmabuf = WORKS, .most_bytes = 2 * MIB});
  assert_staged(job, job_gpu_memory(job, GPU_PLAIN, 4 * MIB), "ENOMEM", "Resizable BAR");
  assert_direct(job, job_gpu_memory(job, GPU_PLAIN, SIZE), 2);
  job_finish(job);
}

static void a_refused_pooled_buffer_costs_the_others_nothing(void) {
  if (gpu_is_hip())
    return;
  struct job *job = start_with((struct adapter){.dmabuf = WORKS, .most_bytes = 2 * MIB});
  char *plain = job_gpu_memory(job, GPU_PLAIN, SIZE);
  assert_direct(job, plain, 1);
  unsigned before = registrations;
  assert_staged(job, job_gpu_memory(job, GPU_POOLED, 4 * MIB), "cudaMallocAsync", "Use cudaMalloc");
  assert_direct(job, plain, 2);
  assert_int_equal(registrations, before);
  job_finish(job);
}

/* The mock's first GPU is on bus 0x0b. Every RDMA device is put under another root complex. */
static void move_adapters_away(void) {
  mock_host_begin();
  struct mock_bus near = {.last = 0x0b}, far = mock_root(0x40, 0);
  mock_gpu(&near);
  glob_t devices = {0};
  expect(glob("/sys/class/infiniband/*", 0, NULL, &devices) == 0);
  for (size_t i = 0; i < devices.gl_pathc; i++)
    mock_adapter(&far, strrchr(devices.gl_pathv[i], '/') + 1);
  globfree(&devices);
}

static void a_far_adapter_is_staged_unless_a_setting_insists(void) {
  move_adapters_away();
  struct job *job = start_with((struct adapter){.dmabuf = WORKS});
  assert_staged(job, job_gpu_memory(job, GPU_PLAIN, SIZE), "shares no PCIe switch",
                "PSLITE_GPU_DIRECT_FAR=1");
  job_finish(job);
  static const char *const settings[] = {"PSLITE_GPU_DIRECT_FAR=1", "PSLITE_GPU_DIRECT=require"};
  for (size_t i = 0; i < COUNT(settings); i++) {
    job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {settings[i]}));
    assert_direct(job, job_gpu_memory(job, GPU_PLAIN, SIZE), 1);
    job_finish(job);
  }
  mock_host_end();
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(dmabuf_comes_first_and_is_cached_by_buffer_id),
                                      TEST(registered_ranges_do_not_crowd_the_cache),
                                      TEST(a_server_places_and_answers_directly),
                                      TEST(peermem_comes_next),
                                      TEST(a_refused_registration_is_staged),
                                      TEST(a_registration_that_is_invalid_is_staged),
                                      TEST(mapped_memory_is_direct_only_while_it_is_registered),
                                      TEST(a_transfer_that_hangs_is_found_by_the_trial),
                                      TEST(a_transfer_that_drops_bytes_is_found_by_the_trial),
                                      TEST(a_buffer_beyond_the_window_on_the_bus_is_staged_alone),
                                      TEST(a_refused_pooled_buffer_costs_the_others_nothing),
                                      TEST(a_far_adapter_is_staged_unless_a_setting_insists)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
