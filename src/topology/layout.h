/* Where a host's PCI devices lie, as hwloc reports it. hwloc is loaded only to make this copy. */
#ifndef PSLITE_TOPOLOGY_LAYOUT_H
#define PSLITE_TOPOLOGY_LAYOUT_H

#include "base/error.h"

#include <sched.h>

#define LAYOUT_MAX_BRIDGES 16
#define LAYOUT_MAX_NUMA_NODES 64

struct pci_device {
  char address[16]; /* as sysfs writes it */
  char names[256];  /* of its RDMA devices and network interfaces, each between two spaces */
  uint32_t model;
  /* Identifies the bridges above the device, the nearest first and the root port last. */
  unsigned bridges[LAYOUT_MAX_BRIDGES];
  unsigned bridge_count;
  cpu_set_t cpus;         /* those that are nearest to it */
  cpu_set_t package_cpus; /* all that share a socket with those */
};

struct layout {
  cpu_set_t node_cpus[LAYOUT_MAX_NUMA_NODES];
  size_t device_count;
  struct pci_device devices[]; /* those under one bridge are adjacent */
};

/* Reads the layout, which takes up to a second. The caller frees it. A failure's message ends with
 * the fix. */
pslite_status layout_read(struct layout **layout, struct error *error);

#endif
