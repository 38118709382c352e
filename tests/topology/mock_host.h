/* Writes the part of sysfs that hwloc reads, for a made-up host, and points the real hwloc at it.
 * The host has two sockets with two NUMA nodes each. NUMA node N has CPU N alone. */
#ifndef PSLITE_TESTS_TOPOLOGY_MOCK_HOST_H
#define PSLITE_TESTS_TOPOLOGY_MOCK_HOST_H

#include "base/text.h"

#define MOCK_HOST_NODES 4

/* A place for devices: a root complex, or a PCIe switch. */
struct mock_bus {
  unsigned number, last; /* `last` is the highest number of a bus below it */
  unsigned node;
  unsigned used; /* slots */
  bool is_flat;  /* its devices have no bridges, as in a virtual machine */
};

/* Ends the previous host. */
void mock_host_begin(void);
void mock_host_end(void);

/* A root complex has the buses from `number` to `number + 31`. */
struct mock_bus mock_root(unsigned number, unsigned node);

/* A switch has room for `slots` devices; a switch below it takes two more than its own. */
struct mock_bus mock_switch(struct mock_bus *parent, unsigned slots);

/* Both return the device's PCI address. */
struct short_text mock_gpu(struct mock_bus *bus);
struct short_text mock_adapter(struct mock_bus *bus, const char *rdma_device);

#endif
