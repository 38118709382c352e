/* What the doctor reads from sysfs, on made-up trees of hardware that the tests' hosts lack. */
#include "doctor/host.h"

#include "base/text.h"
#include "doctor/gpu.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define ON_A_TREE(name) cmocka_unit_test_setup_teardown(name, plant, fell)
#define MLX "sys/class/infiniband/mlx5_0/"
#define BRIDGE "sys/bus/pci/devices/0000:17:00.0/"

static char root[64];
static char said[16 * KIB];
static struct report report;

static void keep(void *context, const pslite_fact *fact) {
  (void)context;
  if (fact->kind <= PSLITE_FACT_ITEM && fact->text)
    text_append(said, sizeof said, "%s\n", fact->text);
}

static int plant(void **state) {
  (void)state;
  snprintf(root, sizeof root, "/tmp/pslite-doctor-XXXXXX");
  said[0] = '\0';
  report = (struct report){.tell = keep};
  return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
  (void)status;
  (void)type;
  (void)walk;
  return remove(path);
}

static int fell(void **state) {
  (void)state;
  return nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

static void put_bytes(const char *name, const void *bytes, size_t size) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", root, name);
  for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    mkdir(path, 0700);
  }
  int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  assert_int_equal(write(file, bytes, size), size);
  close(file);
}

static void put(const char *name, const char *text) {
  put_bytes(name, text, strlen(text));
}

static void assert_said(const char *words) {
  if (!strstr(said, words))
    fail_msg("no \"%s\" in:\n%s", words, said);
}

/* A capability of another kind comes first, and leads to ACS at 0x140. */
static void put_bridge(uint8_t control, size_t readable) {
  uint8_t config[4096] = {[0x100] = 0x01, [0x103] = 0x14, [0x140] = 0x0d, [0x144] = 0x1f};
  config[0x146] = control;
  put(BRIDGE "class", "0x060400\n");
  put_bytes(BRIDGE "config", config, readable);
}

static void read_topology(bool has_gpu_and_rdma) {
  said[0] = '\0';
  report.finding_count = 0;
  topology_report(&report, root, has_gpu_and_rdma);
  report_findings(&report);
}

TEST(infiniband_ports_show_their_state_gids_and_interfaces) {
  put(MLX "ports/1/state", "4: ACTIVE\n");
  put(MLX "ports/1/link_layer", "InfiniBand\n");
  put(MLX "ports/1/rate", "200 Gb/sec (4X HDR)\n");
  put(MLX "ports/1/gids/0", "fe80:0000:0000:0000:0000:0000:0000:0007\n");
  put(MLX "ports/1/gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000\n");
  put(MLX "ports/2/state", "2: INIT\n");
  put(MLX "ports/2/link_layer", "InfiniBand\n");
  put(MLX "device/net/made-up/dev_port", "0\n");
  assert_int_equal(ports_report(&report, root), 2);
  assert_said("mlx5_0 port 1: ACTIVE, InfiniBand, 200 Gb/sec (4X HDR); made-up has no IP address\n"
              "  GIDs: 0: fe80::7\n");
  assert_said("mlx5_0 port 2: INIT, InfiniBand, no rate; no network interface, so no IP address");
}

TEST(a_roce_port_has_the_addresses_of_its_gids_interface) {
  put(MLX "ports/1/link_layer", "Ethernet\n");
  put(MLX "ports/1/gids/0", "0000:0000:0000:0000:0000:0000:0000:0000\n");
  put(MLX "ports/1/gids/1", "0000:0000:0000:0000:0000:ffff:7f00:0001\n");
  put(MLX "ports/1/gid_attrs/types/1", "RoCE v2\n");
  put(MLX "ports/1/gid_attrs/ndevs/1", "lo\n");
  ports_report(&report, root);
  assert_said("RoCE, no rate; lo has 127.0.0.1");
  assert_said("GIDs: 1: ::ffff:127.0.0.1 (RoCE v2)\n");
}

TEST(acs_counts_where_a_bridge_redirects_and_is_unknown_without_root) {
  put_bridge(0x01, 4096);
  read_topology(true);
  assert_said("ACS off");
  put_bridge(0x1d, 64);
  read_topology(true);
  assert_said("ACS unknown");
  put_bridge(0x1d, 4096);
  read_topology(true);
  assert_said("PCIe ACS is on (first at the bridge 0000:17:00.0)");
}

TEST(the_iommu_and_acs_are_findings_only_with_a_gpu_and_rdma) {
  put("sys/kernel/iommu_groups/0/type", "identity\n");
  read_topology(true);
  assert_said("IOMMU passthrough");
  assert_int_equal(report.finding_count, 0);
  put("sys/kernel/iommu_groups/1/type", "DMA-FQ\n");
  put_bridge(0x1d, 4096);
  read_topology(false);
  assert_said("IOMMU translating, PCIe ACS on");
  assert_int_equal(report.finding_count, 0);
  read_topology(true);
  assert_said("iommu=pt");
}

TEST(numa_balancing_is_a_finding_only_with_several_nodes) {
  put("proc/sys/kernel/numa_balancing", "1\n");
  put("sys/devices/system/node/node0/cpulist", "0\n");
  read_topology(false);
  assert_int_equal(report.finding_count, 0);
  put("sys/devices/system/node/node1/cpulist", "1\n");
  read_topology(false);
  assert_said("sysctl -w kernel.numa_balancing=0");
}

static void put_pci_device(const char *bus, const char *class, const char *vendor) {
  char name[128];
  snprintf(name, sizeof name, "sys/bus/pci/devices/%s/class", bus);
  put(name, class);
  snprintf(name, sizeof name, "sys/bus/pci/devices/%s/vendor", bus);
  put(name, vendor);
}

TEST(each_gpu_that_no_driver_lists_has_a_reason) {
  static const struct device_terms nvidia = {
      .vendor = "NVIDIA", .pci_vendor = 0x10de, .visible_devices = "CUDA_VISIBLE_DEVICES"};
  static const struct device_terms amd = {.vendor = "AMD", .pci_vendor = 0x1002};
  static const struct device_report probe = {
      .drivers = {{&nvidia, {true, "CUDA 12.8"}, {0}}, {&amd, {false, "no HIP runtime"}, {0}}},
      .gpu_count = 1,
      .gpus = {{.bus = "0000:1B:00.0"}}};
  put_pci_device("0000:1b:00.0", "0x030200\n", "0x10de\n");
  put_pci_device("0000:1b:00.1", "0x040300\n", "0x10de\n"); /* its sound card */
  put_pci_device("0000:2b:00.0", "0x030200\n", "0x10de\n");
  put_pci_device("0000:3b:00.0", "0x120000\n", "0x1002\n");
  put_pci_device("0000:4b:00.0", "0x030000\n", "0x1a03\n"); /* the server's console */
  gpus_report_unused(&report, root, &probe);
  assert_said("NVIDIA GPU at 0000:2b:00.0: CUDA 12.8 does not list it. Check CUDA_VISIBLE_DEVICES");
  assert_said("AMD GPU at 0000:3b:00.0: no HIP runtime");
  assert_true(!strstr(said, "0000:1b") && !strstr(said, "0000:4b"));
}

TEST(bad_calls_are_refused) {
  pslite_options options = {.struct_size = sizeof options, .flags = 1 << 20};
  assert_int_equal(pslite_examine(NULL, NULL, NULL), PSLITE_INVALID);
  assert_int_equal(pslite_examine(&options, keep, NULL), PSLITE_INVALID);
  assert_string_equal(said, "");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_A_TREE(infiniband_ports_show_their_state_gids_and_interfaces),
      ON_A_TREE(a_roce_port_has_the_addresses_of_its_gids_interface),
      ON_A_TREE(acs_counts_where_a_bridge_redirects_and_is_unknown_without_root),
      ON_A_TREE(the_iommu_and_acs_are_findings_only_with_a_gpu_and_rdma),
      ON_A_TREE(numa_balancing_is_a_finding_only_with_several_nodes),
      ON_A_TREE(each_gpu_that_no_driver_lists_has_a_reason),
      ON_A_TREE(bad_calls_are_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
