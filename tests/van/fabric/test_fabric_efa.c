/* Whole jobs on the mock of EFA: the default van, what would make libfabric abort, refused
 * registrations, GPU memory and the choice of a device. */
#include "gpu/depot.h"
#include "van/fabric/mock/mock.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define VERSION(major, minor) ((major) << 16 | (minor))
#define SIZE (MIB + 50001)
#define ONE_BY_ONE .servers = 1, .workers = 1
#define OR_TCP "PSLITE_VAN=fabric,tcp"
#define EVERY_VAN "PSLITE_VAN="

static bool host_has_efa;

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's names
bool __wrap_efa_is_present(const char *root);
bool __wrap_efa_is_present(const char *root) {
  (void)root;
  return host_has_efa;
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)

static struct efa_mock *use_mock(struct efa_mock chosen) {
  struct efa_mock *mock = dlsym(dlopen("libfabric.so.1", RTLD_NOW), "efa_mock");
  fail_unless(expect(mock != NULL));
  signal(SIGINT, SIG_DFL);
  signal(SIGTERM, SIG_DFL);
  return memcpy(mock, &chosen, sizeof chosen);
}

static void assert_works(struct job *job) {
  assert_round_trip(store_open(job, STORE_WHOLE), test_memory(SIZE), SIZE, 1);
}

static void assert_on_tcp(const char *cause, const char *fix) {
  struct job *job = job_start(PLAN(ONE_BY_ONE, .settings = {OR_TCP}, .van = "tcp"));
  const char *step = pslite_get_step(job->servers[0]->node, PSLITE_STEP_NEXT_VAN);
  assert_contains(step, cause);
  assert_contains(step, fix);
  job_finish(job);
}

/* ---- Choosing ---- */

/* This must be the first test, because the others load the library. */
static void without_efa_a_default_job_does_not_load_libfabric(void) {
  job_finish(job_start(PLAN(ONE_BY_ONE, .settings = {EVERY_VAN}, .van = "shm")));
  assert_null(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD));
}

static void with_efa_it_is_the_default_between_hosts(void) {
  use_mock((struct efa_mock){0});
  host_has_efa = true;
  struct job *job = job_start(PLAN(ONE_BY_ONE, .server_settings = {EVERY_VAN},
                                   .worker_settings = {"PSLITE_VAN=fabric,tcp"}));
  host_has_efa = false;
  assert_works(job);
  assert_int_equal(member_logged(job->servers[0], "warning: "), 0);
  job_finish(job);
}

static void the_ranks_of_a_host_spread_over_its_devices(void) {
  const struct efa_mock *mock = use_mock((struct efa_mock){.more_devices = 3});
  static const char *const ranks[] = {"PSLITE_RANK=0", "PSLITE_RANK=1", "PSLITE_RANK=2",
                                      "PSLITE_RANK=3"};
  struct job *job = job_create(PLAN(.joints = 4));
  for (int i = 0; i < 4; i++)
    job->members[1 + i].setting = ranks[i];
  job_gather(job_begin(job));
  assert_works(job);
  assert_int_equal(mock->opened_devices, 0xf);
  job_finish(job);
}

static void the_oldest_library_works_and_leaves_no_handler(void) {
  use_mock((struct efa_mock){.version = VERSION(1, 17)});
  struct job *job = job_start(PLAN(ONE_BY_ONE));
  assert_works(job);
  assert_true(signal(SIGINT, SIG_DFL) == SIG_DFL);
  assert_int_equal(member_logged(job->servers[0], "Install libfabric 2.3"), 1);
  job_finish(job);
  use_mock((struct efa_mock){.version = VERSION(1, 16)});
  assert_on_tcp("libfabric 1.16", "1.17 or later");
}

static void a_library_that_can_hang_is_not_the_default(void) {
  use_mock((struct efa_mock){.version = VERSION(2, 2)});
  host_has_efa = true;
  struct job *job = job_start(
      PLAN(ONE_BY_ONE, .server_settings = {EVERY_VAN}, .worker_settings = {OR_TCP}, .van = "tcp"));
  host_has_efa = false;
  assert_works(job);
  assert_contains(pslite_get_step(job->servers[0]->node, PSLITE_STEP_NEXT_VAN),
                  "Install libfabric 2.3 or later, or accept that risk");
  job_finish(job);
}

static void an_unknown_provider_is_named(void) {
  use_mock((struct efa_mock){0});
  setenv("FI_PROVIDER", "pigeon", 1);
  assert_on_tcp("FI_PROVIDER=\"pigeon\"", "fi_info");
  setenv("FI_PROVIDER", "efa", 1);
}

/* ---- Aborts and failed calls ---- */

static void a_variable_that_would_abort_is_refused(void) {
  static const char *const variables[][2] = {{"FI_EFA_USE_DEVICE_RDMA", "1"},
                                             {"FI_EFA_USE_DEVICE_RDMA", "perhaps"},
                                             {"FI_EFA_MTU_SIZE", "1500"},
                                             {"FI_EFA_TX_MIN_CREDITS", "0"},
                                             {"FI_EFA_IFACE", ""},
                                             {"FI_EFA_USE_HUGE_PAGE", "1"}};
  use_mock((struct efa_mock){.lacks_read = true, .has_old_kernel = true});
  setenv("FI_EFA_FORK_SAFE", "1", 1);
  for (size_t i = 0; i < COUNT(variables); i++) {
    setenv(variables[i][0], variables[i][1], 1);
    assert_on_tcp(variables[i][0], "Unset");
    unsetenv(variables[i][0]);
  }
  use_mock((struct efa_mock){.has_old_kernel = true});
  setenv("FI_EFA_USE_DEVICE_RDMA", "1", 1);
  job_finish(job_start(PLAN(ONE_BY_ONE)));
  unsetenv("FI_EFA_USE_DEVICE_RDMA");
  unsetenv("FI_EFA_FORK_SAFE");
}

static void a_process_on_an_old_kernel_can_still_fork(void) {
  use_mock((struct efa_mock){.has_old_kernel = true});
  assert_on_tcp("fork", "FI_EFA_FORK_SAFE=1");
  pid_t child = fork();
  if (!child)
    _exit(0);
  assert_int_equal(waitpid(child, NULL, 0), child);
}

static void a_call_that_fails_at_the_start_is_named(void) {
  static const char *const calls[] = {"fi_getinfo", "fi_fabric",  "fi_domain",  "fi_mr_regattr",
                                      "fi_cq_open", "fi_eq_open", "fi_av_open", "fi_endpoint",
                                      "fi_ep_bind", "fi_enable",  "fi_getname", "fi_recv"};
  for (size_t i = 0; i < COUNT(calls); i++) {
    use_mock((struct efa_mock){.failing_call = calls[i]});
    assert_on_tcp(calls[i], "EIO");
  }
}

static void a_call_that_fails_on_every_link_is_named(void) {
  static const char *const calls[] = {"fi_av_insert", "fi_send", "fi_cq_read"};
  for (size_t i = 0; i < COUNT(calls); i++) {
    use_mock((struct efa_mock){.failing_call = calls[i]});
    struct job *job = job_start(PLAN(ONE_BY_ONE, .settings = {OR_TCP}, .van = "tcp"));
    assert_contains(pslite_get_step(job->workers[0]->node, PSLITE_STEP_NEXT_VAN), "fabric");
    job_finish(job);
  }
}

/* ---- GPU memory ---- */

/* Both ends are on one host, where IPC would come first: so only one has its values on a GPU. The
 * list begins with a van that registers memory but does not open, as the default list does. */
static void check_gpu(struct efa_mock chosen, unsigned dmabufs, unsigned others,
                      const char *cause) {
  gpu_count();
  const struct efa_mock *mock = use_mock(chosen);
  struct job *job = job_start(
      PLAN(ONE_BY_ONE, .settings = {"PSLITE_VAN=rdma,fabric", "PSLITE_RDMA_DEVICE=none"}));
  struct job_member *worker = job->workers[0];
  assert_round_trip(store_open(job, STORE_WHOLE), job_gpu_memory(job, GPU_PLAIN, SIZE), SIZE, 1);
  assert_int_equal(member_stats(worker).copied_bytes, cause ? 2 * SIZE : 0);
  assert_int_equal(mock->dmabuf_registrations, dmabufs);
  assert_int_equal(mock->gpu_registrations, others);
  if (cause)
    assert_contains(pslite_get_step(worker->node, PSLITE_STEP_GPU_STAGING), cause);
  job_finish(job);
}

/* The first of each two registrations is the trial's. */
static void gpu_memory_is_registered_as_a_dmabuf_or_else_by_address(void) {
  check_gpu((struct efa_mock){.has_cuda = true}, 2, 0, NULL);
  check_gpu((struct efa_mock){.has_cuda = true, .lacks_dmabuf = true}, 0, 2, NULL);
  check_gpu((struct efa_mock){.has_cuda = true, .version = VERSION(1, 19)}, 0, 2, NULL);
}

static void gpu_memory_is_staged_without_gpudirect(void) {
  check_gpu((struct efa_mock){0}, 0, 0, "fi_mr_regattr");
  check_gpu((struct efa_mock){.has_cuda = true, .lacks_gpudirect = true}, 0, 0, "fi_mr_regattr");
}

/* ---- The memlock limit ---- */

/* A process cannot raise its hard limit again, so this must be the last test. */
static void a_low_memlock_limit_steps_down(void) {
  use_mock((struct efa_mock){.enforces_memlock = true});
  if (setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}) == 0) {
    struct job *job = job_start(PLAN(.joints = 1));
    assert_works(job);
    const char *step = pslite_get_step(job->workers[0]->node, PSLITE_STEP_SMALLER_POOL);
    assert_contains(step, "RLIMIT_MEMLOCK is 8 MiB");
    assert_contains(step, "The job continues");
    job_finish(job);
  }
  assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){64 * KIB, 64 * KIB}), 0);
  assert_on_tcp("RLIMIT_MEMLOCK is 64 KiB", "ulimit");
  assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}), 0);
  assert_on_tcp("RLIMIT_MEMLOCK is 0", "ulimit");
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(without_efa_a_default_job_does_not_load_libfabric),
                                      TEST(with_efa_it_is_the_default_between_hosts),
                                      TEST(the_ranks_of_a_host_spread_over_its_devices),
                                      TEST(the_oldest_library_works_and_leaves_no_handler),
                                      TEST(a_library_that_can_hang_is_not_the_default),
                                      TEST(an_unknown_provider_is_named),
                                      TEST(a_variable_that_would_abort_is_refused),
                                      TEST(a_process_on_an_old_kernel_can_still_fork),
                                      TEST(a_call_that_fails_at_the_start_is_named),
                                      TEST(a_call_that_fails_on_every_link_is_named),
                                      TEST(gpu_memory_is_registered_as_a_dmabuf_or_else_by_address),
                                      TEST(gpu_memory_is_staged_without_gpudirect),
                                      TEST(a_low_memlock_limit_steps_down)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
