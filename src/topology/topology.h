/* How near a host's network adapters are to a node's GPU, or else to its memory.
 *
 * An adapter is named by its RDMA device, its network interface or its PCI address, and a GPU by
 * its PCI address. The first question loads hwloc, and may block for up to a second. Without hwloc
 * every distance is unknown, and the log says so once. Any thread may ask. */
#ifndef PSLITE_TOPOLOGY_TOPOLOGY_H
#define PSLITE_TOPOLOGY_TOPOLOGY_H

#include "config/settings.h"

struct topology;

/* Notes the CPUs and the memory to which the calling thread is bound, and loads nothing. `log` must
 * outlive the result. Returns NULL when out of memory. */
struct topology *topology_create(const struct settings *settings, struct log *log);
void topology_destroy(struct topology *topology);

/* Names the node's GPU, or none with "". No other thread may be asking. */
void topology_set_gpu(struct topology *topology, const char *gpu);

/* The smallest part of the host that holds both ends. */
enum distance {
  DISTANCE_SWITCH, /* a PCIe switch, so that transfers don't pass through the processor */
  DISTANCE_NUMA_NODE,
  DISTANCE_SOCKET,
  DISTANCE_HOST,
  DISTANCE_UNKNOWN
};

struct nearness {
  enum distance distance;
  unsigned bridges; /* with DISTANCE_SWITCH, how many lie between the GPU and that switch */
  size_t position;  /* orders the host's adapters as its GPUs are ordered; SIZE_MAX if unknown */
  int numa_node;    /* the adapter's, or -1 if unknown */
};

struct nearness topology_locate(struct topology *topology, const char *adapter);

/* Returns the place of the node's GPU among the host's GPUs of its model, whichever of them the
 * process can see. Returns -1 if the GPU is unknown, or is the only one. */
int topology_gpu_index(struct topology *topology);

/* Whether the adapter is known to be so far from `gpu` that copying through host memory is likely
 * to be faster than GPUDirect RDMA. */
bool topology_is_too_far(struct topology *topology, const char *adapter, const char *gpu);

#endif
