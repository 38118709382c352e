/* Reports the host's features that affect transfers between devices and memory: the IOMMU, PCIe
 * access control (ACS) and NUMA balancing. */
#include "doctor/host.h"

#include "doctor/files.h"

#include <endian.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/pci_regs.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PCI_BRIDGE_CLASS 0x0604
#define MAX_CAPABILITIES 480 /* all that can fit; the limit ends a circular list */

enum acs { ACS_OFF, ACS_UNKNOWN, ACS_ON };

static const char *read_iommu(const char *root) {
  glob_t groups = files_matching("%s/sys/kernel/iommu_groups/*", root);
  const char *mode = groups.gl_pathc ? "passthrough" : "off";
  for (size_t i = 0; i < groups.gl_pathc; i++)
    if (strncmp(files_line("%s/type", groups.gl_pathv[i]).text, "DMA", 3) == 0)
      mode = "translating";
  globfree(&groups);
  return mode;
}

static bool read_word(int file, unsigned offset, uint32_t *word) {
  bool whole = pread(file, word, sizeof *word, offset) == sizeof *word;
  *word = le32toh(*word);
  return whole;
}

/* Only root may read past the standard header, and only PCI Express has the extended space. */
static enum acs walk_capabilities(int file) {
  uint32_t word = 0;
  if (!read_word(file, PCI_STD_HEADER_SIZEOF, &word))
    return ACS_UNKNOWN;
  unsigned offset = PCI_CFG_SPACE_SIZE;
  for (int i = 0; i < MAX_CAPABILITIES && offset && read_word(file, offset, &word); i++) {
    if (PCI_EXT_CAP_ID(word) == PCI_EXT_CAP_ID_ACS && read_word(file, offset + PCI_ACS_CAP, &word))
      return word >> 16 & (PCI_ACS_RR | PCI_ACS_CR) ? ACS_ON : ACS_OFF;
    offset = PCI_EXT_CAP_NEXT(word);
  }
  return ACS_OFF;
}

static enum acs read_bridge(const char *device) {
  if (files_number(files_line("%s/class", device)) >> 8 != PCI_BRIDGE_CLASS)
    return ACS_OFF;
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/config", device);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0)
    return ACS_UNKNOWN;
  enum acs acs = walk_capabilities(file);
  close(file);
  return acs;
}

/* Returns the worst state of any bridge. `first` gets the address of the first one that has ACS
 * on. */
static enum acs read_acs(const char *root, struct short_text *first) {
  glob_t devices = files_matching("%s/sys/bus/pci/devices/*", root);
  enum acs worst = ACS_OFF;
  for (size_t i = 0; i < devices.gl_pathc && worst != ACS_ON; i++) {
    enum acs acs = read_bridge(devices.gl_pathv[i]);
    if (acs == ACS_ON)
      text_append(first->text, sizeof first->text, "%s", files_name(devices.gl_pathv[i]));
    worst = acs > worst ? acs : worst;
  }
  globfree(&devices);
  return worst;
}

static size_t count_numa_nodes(const char *root) {
  glob_t nodes = files_matching("%s/sys/devices/system/node/node[0-9]*", root);
  size_t count = max_size(nodes.gl_pathc, 1);
  globfree(&nodes);
  return count;
}

void topology_report(struct report *report, const char *root, bool has_gpu_and_rdma) {
  static const char *const acs_names[] = {"off", "unknown", "on"};
  const char *iommu = read_iommu(root);
  struct short_text bridge = {""};
  enum acs acs = read_acs(root, &bridge);
  size_t nodes = count_numa_nodes(root);
  size_t mode = files_number(files_line("%s/proc/sys/kernel/numa_balancing", root));
  bool balances = mode != 0 && mode != SIZE_MAX;
  report_heading(report, PSLITE_FACT_TOPIC, "topology",
                 "IOMMU %s, PCIe ACS %s%s, %zu NUMA node%s, NUMA balancing %s", iommu,
                 acs_names[acs], acs == ACS_UNKNOWN ? " (only root can read it)" : "", nodes,
                 nodes > 1 ? "s" : "", balances ? "on" : "off");
  report_text(report, "iommu", iommu);
  report_text(report, "acs", acs_names[acs]);
  report_number(report, "numa_nodes", nodes);
  report_boolean(report, "numa_balancing", balances);

  if (balances && nodes > 1)
    report_finding(report, "NUMA balancing is on, and unmaps busy buffers to see who uses them.\n"
                           "  To turn it off: sysctl -w kernel.numa_balancing=0");
  if (has_gpu_and_rdma && strcmp(iommu, "translating") == 0)
    report_finding(report,
                   "the IOMMU translates addresses, which can slow or break RDMA to GPU memory.\n"
                   "  On bare metal, boot with iommu=pt; or set PSLITE_GPU_DIRECT=off.");
  if (has_gpu_and_rdma && acs == ACS_ON)
    report_finding(
        report,
        "PCIe ACS is on (first at the bridge %s), which sends RDMA to GPU memory through "
        "the processor, and can hang it.\n  On bare metal, turn ACS off in the firmware; "
        "or set PSLITE_GPU_DIRECT=off.",
        bridge.text);
}
