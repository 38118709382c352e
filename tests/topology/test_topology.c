/* Distances on made-up hosts, which the real hwloc reads. */
#include "base/file.h"
#include "base/fixture.h"
#include "topology/mock_host.h"
#include "topology/topology.h"

#include <dlfcn.h>
#include <linux/mempolicy.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define ON_A_HOST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

static struct log *recording;
static struct topology *topology;
static struct short_text gpu, soc_id;
static bool lacks_hwloc;
static unsigned loads;

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names
__typeof__(dlopen) __real_dlopen, __wrap_dlopen;
__typeof__(file_first_line) __wrap_file_first_line;

void *__wrap_dlopen(const char *file, int flags) {
  loads++;
  return __real_dlopen(lacks_hwloc ? "libhwloc.so.absent" : file, flags);
}

struct short_text __wrap_file_first_line(const char *format, ...) {
  return strcmp(format, "/sys/devices/soc0/soc_id") == 0 ? soc_id : (struct short_text){""};
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming)

static void start(const char *cpus) {
  topology_destroy(topology);
  assert_accepted(cpus);
  topology = topology_create(&parsed, recording);
}

/* Each adapter is named for the smallest part of the host that it shares with the GPU. */
static int set_up(void **state) {
  (void)state;
  mock_host_begin();
  struct mock_bus root = mock_root(0x00, 0), socket = mock_root(0x40, 1), host = mock_root(0x80, 2);
  struct mock_bus outer = mock_switch(&root, 5), inner = mock_switch(&outer, 2);
  gpu = mock_gpu(&inner);
  mock_adapter(&inner, "inner");
  mock_adapter(&outer, "outer");
  mock_adapter(&root, "node");
  mock_adapter(&socket, "socket");
  mock_adapter(&host, "host");
  recording = recording_log();
  lacks_hwloc = false;
  loads = 0;
  soc_id.text[0] = '\0';
  start("PSLITE_CPUS=2");
  return 0;
}

static int tear_down(void **state) {
  (void)state;
  topology_destroy(topology);
  topology = NULL;
  log_destroy(recording);
  mock_host_end();
  return 0;
}

static enum distance distance_of(const char *adapter) {
  return topology_locate(topology, adapter).distance;
}

TEST(distances_are_measured_from_the_gpu) {
  topology_set_gpu(topology, gpu.text);
  assert_int_equal(distance_of("inner"), DISTANCE_SWITCH);
  assert_int_equal(distance_of("outer"), DISTANCE_SWITCH);
  assert_true(topology_locate(topology, "inner").bridges <
              topology_locate(topology, "outer").bridges);
  assert_int_equal(distance_of("node"), DISTANCE_NUMA_NODE);
  assert_int_equal(distance_of("socket"), DISTANCE_SOCKET);
  assert_int_equal(distance_of("host"), DISTANCE_HOST);
  assert_int_equal(distance_of("hos"), DISTANCE_UNKNOWN);
  assert_int_equal(topology_locate(topology, "host").numa_node, 2);
  assert_int_equal(topology_gpu_index(topology), -1);
  assert_string_equal(logged, "");
}

TEST(without_a_gpu_distances_are_measured_from_the_cpus) {
  assert_int_equal(distance_of("host"), DISTANCE_NUMA_NODE);
  assert_int_equal(distance_of("inner"), DISTANCE_HOST);
  start("PSLITE_CPUS=3");
  assert_int_equal(distance_of("host"), DISTANCE_SOCKET);
}

TEST(bound_memory_counts_before_the_cpus) {
  unsigned long node_0 = 1;
  if (syscall(SYS_set_mempolicy, MPOL_PREFERRED, &node_0, 2UL) != 0)
    skip();
  start("PSLITE_CPUS=2");
  syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0UL);
  assert_int_equal(distance_of("node"), DISTANCE_NUMA_NODE);
  assert_int_equal(distance_of("host"), DISTANCE_HOST);
}

TEST(gpudirect_pays_only_below_a_switch) {
  assert_false(topology_is_too_far(topology, "inner", gpu.text));
  assert_false(topology_is_too_far(topology, "outer", gpu.text));
  assert_true(topology_is_too_far(topology, "node", gpu.text));
  assert_true(topology_is_too_far(topology, "node", "0000:1F:00.0")); /* as CUDA writes it */
  assert_false(topology_is_too_far(topology, "unknown", gpu.text));
}

TEST(on_grace_gpudirect_pays_within_a_numa_node) {
  soc_id = (struct short_text){"jep106:036b:0241"};
  assert_false(topology_is_too_far(topology, "node", gpu.text));
  assert_true(topology_is_too_far(topology, "host", gpu.text));
}

TEST(a_virtual_machine_that_hides_its_switches_keeps_gpudirect) {
  struct mock_bus flat = mock_root(0xc0, 3);
  flat.is_flat = true;
  mock_adapter(&flat, "virtual");
  struct short_text virtual_gpu = mock_gpu(&flat);
  assert_int_equal(topology_locate(topology, "virtual").numa_node, 3);
  assert_false(topology_is_too_far(topology, "virtual", virtual_gpu.text));
}

TEST(hwloc_is_loaded_once_and_only_for_a_question) {
  topology_set_gpu(topology, gpu.text);
  assert_int_equal(loads, 0);
  distance_of("inner");
  distance_of("outer");
  assert_int_equal(loads, 1);
}

TEST(without_hwloc_distances_are_unknown_and_the_log_says_so_once) {
  lacks_hwloc = true;
  assert_int_equal(distance_of("inner"), DISTANCE_UNKNOWN);
  assert_false(topology_is_too_far(topology, "host", gpu.text));
  assert_contains(logged, "libhwloc15");
  assert_contains(logged, "may use a network adapter that is far");
  assert_null(strstr(strstr(logged, "The job continues") + 1, "The job continues"));
}

/* Reads the real host, and returns what hwloc printed. */
static const char *read_this_host(void) {
  static char printed[16 * KIB];
  mock_host_end();
  start("PSLITE_CPUS=0");
  FILE *capture = tmpfile();
  fflush(stdout);
  int out = dup(STDOUT_FILENO), err = dup(STDERR_FILENO);
  dup2(fileno(capture), STDOUT_FILENO);
  dup2(fileno(capture), STDERR_FILENO);
  distance_of("any");
  fflush(stdout);
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  close(out);
  close(err);
  rewind(capture);
  printed[fread(printed, 1, sizeof printed - 1, capture)] = '\0';
  fclose(capture);
  return printed;
}

/* Some builds of hwloc find their plug-ins only once a program, such as MPI, has made it global. */
TEST(hwloc_prints_nothing_catches_no_signal_and_starts_no_gpu_runtime) {
  struct sigaction before[SIGSYS + 1] = {0}, after = {0};
  for (int number = 1; number <= SIGSYS; number++)
    sigaction(number, NULL, &before[number]);
  assert_non_null(dlopen("libhwloc.so.15", RTLD_NOW | RTLD_GLOBAL));
  assert_string_equal(read_this_host(), "");
  for (int number = 1; number <= SIGSYS; number++)
    assert_true(sigaction(number, NULL, &after) == 0 &&
                after.sa_handler == before[number].sa_handler);
  setenv("HWLOC_COMPONENTS_VERBOSE", "1", 1);
  const char *printed = read_this_host();
  unsetenv("HWLOC_COMPONENTS_VERBOSE");
  assert_contains(printed, "Enabling discovery component `linux'");
  static const char *const unwanted[] = {"x86", "pci", "opencl", "gl", "cuda", "nvml", "rsmi"};
  for (size_t i = 0; i < COUNT_OF(unwanted); i++) {
    char line[64];
    snprintf(line, sizeof line, "Enabling discovery component `%s'", unwanted[i]);
    assert_null(strstr(printed, line));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_A_HOST(distances_are_measured_from_the_gpu),
      ON_A_HOST(without_a_gpu_distances_are_measured_from_the_cpus),
      ON_A_HOST(bound_memory_counts_before_the_cpus),
      ON_A_HOST(gpudirect_pays_only_below_a_switch),
      ON_A_HOST(on_grace_gpudirect_pays_within_a_numa_node),
      ON_A_HOST(a_virtual_machine_that_hides_its_switches_keeps_gpudirect),
      ON_A_HOST(hwloc_is_loaded_once_and_only_for_a_question),
      ON_A_HOST(without_hwloc_distances_are_unknown_and_the_log_says_so_once),
      ON_A_HOST(hwloc_prints_nothing_catches_no_signal_and_starts_no_gpu_runtime)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
