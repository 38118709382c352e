/* How near an RDMA device is to a GPU. */
#ifndef PSLITE_VAN_VERBS_NEARNESS_H
#define PSLITE_VAN_VERBS_NEARNESS_H

/* Higher is nearer: by the PCI bridges above both, and then by their NUMA node. 0 if nothing is
 * known. `sysfs` is where that is mounted, and `gpu_bus` a PCI address or "". */
int rdma_nearness(const char *sysfs, const char *device, const char *gpu_bus);

#endif
