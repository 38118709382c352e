#include "topology/layout.h"

#ifdef PSLITE_HAVE_HWLOC

#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <hwloc.h>
#include <stdlib.h>
#include <string.h>

#define HWLOC_FILE "libhwloc.so.15" /* every release from 2.0 to 2.x */

/* X(name) stands for hwloc_name. */
#define HWLOC_CALLS(X)                                                                             \
  X(topology_init)                                                                                 \
  X(topology_set_components)                                                                       \
  X(topology_set_flags)                                                                            \
  X(topology_set_all_types_filter)                                                                 \
  X(topology_set_io_types_filter)                                                                  \
  X(topology_set_type_filter)                                                                      \
  X(topology_load)                                                                                 \
  X(topology_destroy)                                                                              \
  X(get_nbobjs_by_depth)                                                                           \
  X(get_obj_by_depth)                                                                              \
  X(bitmap_isset)

struct hwloc {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name being declared
#define FIELD(name) __typeof__(hwloc_##name) *name;
  HWLOC_CALLS(FIELD)
  hwloc_topology_t topology;
};

static bool resolve(void *handle, const char *name, void *field) {
  void *address = dlsym(handle, name);
  memcpy(field, (const void *)&address, sizeof address);
  return address != NULL;
}

static bool resolve_all(void *handle, struct hwloc *hwloc) {
#define RESOLVE(name) &&resolve(handle, "hwloc_" #name, (void *)&hwloc->name)
  return handle HWLOC_CALLS(RESOLVE);
}

/* Only the kernel's files are to be read. Of hwloc's other components, `x86` moves the thread from
 * core to core, `pci` uses a library that is not thread-safe, and the rest start a GPU's runtime or
 * connect to an X server. Caches are left out because hwloc prints a warning on the many machines
 * whose firmware misdescribes them. */
static void narrow(const struct hwloc *hwloc) {
  static const char *const unwanted[] = {"x86",  "pci", "cuda",      "nvml",
                                         "rsmi", "gl",  "levelzero", "opencl"};
  hwloc_topology_t topology = hwloc->topology;
  for (size_t i = 0; i < COUNT_OF(unwanted); i++)
    hwloc->topology_set_components(topology, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, unwanted[i]);
  hwloc->topology_set_flags(topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  hwloc->topology_set_all_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc->topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  hwloc->topology_set_type_filter(topology, HWLOC_OBJ_PACKAGE, HWLOC_TYPE_FILTER_KEEP_ALL);
  hwloc->topology_set_type_filter(topology, HWLOC_OBJ_GROUP, HWLOC_TYPE_FILTER_KEEP_STRUCTURE);
}

static void copy_cpus(const struct hwloc *hwloc, const struct hwloc_obj *object, cpu_set_t *cpus) {
  CPU_ZERO(cpus);
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
    if (hwloc->bitmap_isset(object->cpuset, cpu))
      CPU_SET(cpu, cpus);
}

static void copy_device(const struct hwloc *hwloc, const struct hwloc_obj *object,
                        struct pci_device *device) {
  const struct hwloc_pcidev_attr_s *pci = &object->attr->pcidev;
  text_append(device->address, sizeof device->address, "%04x:%02x:%02x.%x", pci->domain, pci->bus,
              pci->dev, pci->func);
  device->model = (uint32_t)pci->vendor_id << 16 | pci->device_id;
  for (const struct hwloc_obj *child = object->io_first_child; child; child = child->next_sibling)
    text_append(device->names, sizeof device->names, " %s ", child->name ? child->name : "");
  const struct hwloc_obj *above = object->parent;
  for (; !above->cpuset; above = above->parent)
    if (above->type == HWLOC_OBJ_BRIDGE && device->bridge_count < LAYOUT_MAX_BRIDGES &&
        above->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI)
      device->bridges[device->bridge_count++] = above->logical_index;
  copy_cpus(hwloc, above, &device->cpus);
  const struct hwloc_obj *package = above;
  while (package && package->type != HWLOC_OBJ_PACKAGE)
    package = package->parent;
  copy_cpus(hwloc, package ? package : above, &device->package_cpus);
}

static struct layout *copy_layout(const struct hwloc *hwloc) {
  unsigned count = hwloc->get_nbobjs_by_depth(hwloc->topology, HWLOC_TYPE_DEPTH_PCI_DEVICE);
  struct layout *layout = calloc(1, sizeof *layout + count * sizeof layout->devices[0]);
  if (!layout)
    return NULL;
  layout->device_count = count;
  for (unsigned i = 0; i < count; i++)
    copy_device(hwloc, hwloc->get_obj_by_depth(hwloc->topology, HWLOC_TYPE_DEPTH_PCI_DEVICE, i),
                &layout->devices[i]);
  for (hwloc_obj_t node = hwloc->get_obj_by_depth(hwloc->topology, HWLOC_TYPE_DEPTH_NUMANODE, 0);
       node; node = node->next_cousin)
    if (node->os_index < LAYOUT_MAX_NUMA_NODES)
      copy_cpus(hwloc, node, &layout->node_cpus[node->os_index]);
  return layout;
}

static pslite_status discover(struct hwloc *hwloc, struct layout **layout, struct error *error) {
  if (hwloc->topology_init(&hwloc->topology) != 0)
    return FAIL_ERRNO(error, errno, "hwloc_topology_init failed");
  narrow(hwloc);
  *layout = hwloc->topology_load(hwloc->topology) == 0 ? copy_layout(hwloc) : NULL;
  int number = errno;
  hwloc->topology_destroy(hwloc->topology);
  return *layout ? PSLITE_OK
                 : FAIL(error, PSLITE_SYSTEM,
                        "hwloc can't read it: %s. Check that /sys is mounted, and run `lstopo`",
                        errno_text(number).text);
}

pslite_status layout_read(struct layout **layout, struct error *error) {
  struct hwloc hwloc;
  void *handle = dlopen(HWLOC_FILE, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  pslite_status status =
      resolve_all(handle, &hwloc)
          ? discover(&hwloc, layout, error)
          : FAIL(error, PSLITE_UNAVAILABLE,
                 "%s. Install hwloc 2.1 or a later 2.x (on Debian and Ubuntu: libhwloc15)",
                 dlerror()); // NOLINT(concurrency-mt-unsafe): per thread in glibc and musl
  if (handle)
    dlclose(handle);
  return status;
}

#else

pslite_status layout_read(struct layout **layout, struct error *error) {
  (void)layout;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "this pslite was built without hwloc. Install its headers (on Debian and Ubuntu: "
              "libhwloc-dev), and build pslite again");
}

#endif
