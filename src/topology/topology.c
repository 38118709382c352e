#include "topology/topology.h"

#include "base/file.h"
#include "topology/layout.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define KERNEL_MAX_NUMA_NODES 1024

struct topology {
  struct log *log;
  char gpu[32];
  cpu_set_t cpus;      /* on which the node moves data */
  uint64_t numa_nodes; /* to which its memory is bound, or 0 */

  pthread_mutex_t lock; /* guards the fields below */
  bool was_read;
  struct layout *layout; /* NULL if it could not be read */
};

static uint64_t find_bound_nodes(void) {
  int mode = 0;
  uint64_t nodes[KERNEL_MAX_NUMA_NODES / 64] = {0};
  return syscall(SYS_get_mempolicy, &mode, nodes, KERNEL_MAX_NUMA_NODES + 1UL, NULL, 0UL) == 0
             ? nodes[0]
             : 0;
}

struct topology *topology_create(const struct settings *settings, struct log *log) {
  struct topology *topology = calloc(1, sizeof *topology);
  if (!topology)
    return NULL;
  topology->log = log;
  topology->numa_nodes = find_bound_nodes();
  for (unsigned i = 0; i < settings->cpus.count; i++)
    CPU_SET((size_t)settings->cpus.numbers[i], &topology->cpus);
  if (settings->cpus.count == 0)
    (void)sched_getaffinity(0, sizeof topology->cpus, &topology->cpus);
  pthread_mutex_init(&topology->lock, NULL);
  return topology;
}

void topology_destroy(struct topology *topology) {
  if (!topology)
    return;
  pthread_mutex_destroy(&topology->lock);
  free(topology->layout);
  free(topology);
}

void topology_set_gpu(struct topology *topology, const char *gpu) {
  snprintf(topology->gpu, sizeof topology->gpu, "%s", gpu);
}

static const struct layout *get_layout(struct topology *topology) {
  pthread_mutex_lock(&topology->lock);
  struct error error;
  if (!topology->was_read && layout_read(&topology->layout, &error) != PSLITE_OK)
    log_write(topology->log, PSLITE_LOG_WARNING,
              "this host's topology is unknown: %s.\n  The job continues, but this node may use a "
              "network adapter that is far from its GPU or its memory, and may use GPUDirect RDMA "
              "where a copy is faster.",
              error.text);
  topology->was_read = true;
  pthread_mutex_unlock(&topology->lock);
  return topology->layout;
}

/* Returns NULL if the device is unknown. */
static const struct pci_device *find(struct topology *topology, const char *name) {
  const struct layout *layout = name[0] ? get_layout(topology) : NULL;
  struct short_text word = {""};
  text_append(word.text, sizeof word.text, " %s ", name);
  for (size_t i = 0; layout && i < layout->device_count; i++) {
    const struct pci_device *device = &layout->devices[i];
    if (text_same_word(device->address, name, sizeof device->address) ||
        strstr(device->names, word.text))
      return device;
  }
  return NULL;
}

static int count_shared(const cpu_set_t *a, const cpu_set_t *b) {
  cpu_set_t both;
  CPU_AND(&both, a, b);
  return CPU_COUNT(&both);
}

static enum distance distance_to_cpus(const struct pci_device *device, const cpu_set_t *cpus) {
  if (count_shared(&device->cpus, cpus))
    return DISTANCE_NUMA_NODE;
  return count_shared(&device->package_cpus, cpus) ? DISTANCE_SOCKET : DISTANCE_HOST;
}

static struct nearness measure_to_gpu(const struct pci_device *adapter,
                                      const struct pci_device *gpu) {
  for (unsigned up = 0; up < gpu->bridge_count; up++)
    for (unsigned i = 0; i < adapter->bridge_count; i++)
      if (adapter->bridges[i] == gpu->bridges[up])
        return (struct nearness){.distance = DISTANCE_SWITCH, .bridges = up};
  return (struct nearness){.distance = distance_to_cpus(adapter, &gpu->cpus)};
}

/* Memory that is bound to no NUMA node lies on that of the CPU which first writes it. */
static struct nearness measure_to_memory(const struct topology *topology,
                                         const struct pci_device *adapter) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (unsigned node = 0; node < LAYOUT_MAX_NUMA_NODES; node++)
    if (topology->numa_nodes >> node & 1)
      CPU_OR(&cpus, &cpus, &topology->layout->node_cpus[node]);
  return (struct nearness){
      .distance = distance_to_cpus(adapter, CPU_COUNT(&cpus) ? &cpus : &topology->cpus)};
}

static int find_numa_node(const struct layout *layout, const struct pci_device *device) {
  for (int node = 0; node < LAYOUT_MAX_NUMA_NODES; node++)
    if (count_shared(&layout->node_cpus[node], &device->cpus) == CPU_COUNT(&device->cpus))
      return node;
  return -1;
}

struct nearness topology_locate(struct topology *topology, const char *adapter) {
  const struct pci_device *device = find(topology, adapter);
  if (!device)
    return (struct nearness){.distance = DISTANCE_UNKNOWN, .position = SIZE_MAX, .numa_node = -1};
  const struct pci_device *gpu = find(topology, topology->gpu);
  struct nearness nearness =
      gpu ? measure_to_gpu(device, gpu) : measure_to_memory(topology, device);
  nearness.position = (size_t)(device - topology->layout->devices);
  nearness.numa_node = find_numa_node(topology->layout, device);
  return nearness;
}

int topology_gpu_index(struct topology *topology) {
  const struct pci_device *gpu = find(topology, topology->gpu);
  int index = 0, count = 0;
  for (size_t i = 0; gpu && i < topology->layout->device_count; i++) {
    if (&topology->layout->devices[i] == gpu)
      index = count;
    count += topology->layout->devices[i].model == gpu->model;
  }
  return count > 1 ? index : -1;
}

/* NVIDIA's processors reach their GPUs over NVLink-C2C. 036b is that maker's JEP106 number. */
static bool has_chip_to_chip_links(void) {
  static const char maker[] = "jep106:036b:";
  return strncmp(file_first_line("/sys/devices/soc0/soc_id").text, maker, strlen(maker)) == 0;
}

/* This is NCCL's default rule. A real GPU always lies below a bridge. One that seems not to is in a
 * virtual machine that hides the host's switches, and there the distance is unknown. */
bool topology_is_too_far(struct topology *topology, const char *adapter, const char *gpu) {
  const struct pci_device *from = find(topology, adapter), *to = find(topology, gpu);
  if (!from || !to || to->bridge_count == 0)
    return false;
  enum distance distance = measure_to_gpu(from, to).distance;
  return distance > (has_chip_to_chip_links() ? DISTANCE_NUMA_NODE : DISTANCE_SWITCH);
}
