#include "topology/mock_host.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <linux/pci_regs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char root[64];

static void require(bool condition) {
  if (!condition) {
    perror("can't write the mock host");
    abort();
  }
}

/* Also makes the folders above the path. */
static void make_path(char path[PATH_MAX], const char *folder, const char *name) {
  snprintf(path, PATH_MAX, "%s/sys/%s/%s", root, folder, name);
  for (char *slash = strchr(path + strlen(root), '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(path, 0700);
    *slash = '/';
  }
}

static void write_bytes(const char *folder, const char *name, const void *bytes, size_t size) {
  char path[PATH_MAX];
  make_path(path, folder, name);
  int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  require(write(file, bytes, size) == (ssize_t)size);
  close(file);
}

static PRINTF_LIKE(3, 4) void write_line(const char *folder, const char *name, const char *format,
                                         ...) {
  char line[128];
  va_list arguments;
  va_start(arguments, format);
  int size = vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  line[size] = '\n';
  write_bytes(folder, name, line, (size_t)size + 1);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
  (void)status;
  (void)type;
  (void)walk;
  return remove(path);
}

void mock_host_end(void) {
  if (root[0])
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
  root[0] = '\0';
  unsetenv("HWLOC_FSROOT");
}

void mock_host_begin(void) {
  mock_host_end();
  strcpy(root, "/tmp/pslite-host-XXXXXX");
  require(mkdtemp(root));
  setenv("HWLOC_FSROOT", root, 1);
  write_line("devices/system/cpu", "online", "0-%d", MOCK_HOST_NODES - 1);
  write_line("devices/system/node", "online", "0-%d", MOCK_HOST_NODES - 1);
  for (unsigned node = 0; node < MOCK_HOST_NODES; node++) {
    char folder[64];
    snprintf(folder, sizeof folder, "devices/system/cpu/cpu%u/topology", node);
    write_line(folder, "physical_package_id", "%u", node / 2);
    write_line(folder, "core_siblings", "%x", 3U << (node & 2));
    write_line(folder, "thread_siblings", "%x", 1U << node);
    snprintf(folder, sizeof folder, "devices/system/node/node%u", node);
    write_line(folder, "cpumap", "%x", 1U << node);
    write_line(folder, "meminfo", "Node %u MemTotal: 1048576 kB", node);
  }
}

/* A bridge leads to the buses of `below`, which is NULL for any other function. */
static struct short_text add_function(struct mock_bus *bus, unsigned class, unsigned vendor,
                                      const struct mock_bus *below) {
  struct short_text address = {""};
  text_append(address.text, sizeof address.text, "0000:%02x:%02x.0", bus->number, bus->used++);
  char folder[256];
  snprintf(folder, sizeof folder, "bus/pci/devices/%s", address.text);
  write_line(folder, "class", "0x%04x00", class);
  write_line(folder, "vendor", "0x%04x", vendor);
  write_line(folder, "device", "0x%04x", class);
  write_line(folder, "local_cpus", "%x", 1U << bus->node);
  uint8_t config[PCI_STD_HEADER_SIZEOF] = {0};
  if (below) {
    config[PCI_HEADER_TYPE] = PCI_HEADER_TYPE_BRIDGE;
    config[PCI_PRIMARY_BUS] = (uint8_t)bus->number;
    config[PCI_SECONDARY_BUS] = (uint8_t)below->number;
    config[PCI_SUBORDINATE_BUS] = (uint8_t)below->last;
  }
  write_bytes(folder, "config", config, sizeof config);
  return address;
}

/* Gives the new bridge the highest `count` of the buses that `bus` has left. */
static struct mock_bus add_bridge(struct mock_bus *bus, unsigned count) {
  require(bus->last - bus->number >= count);
  struct mock_bus below = {.number = bus->last - count + 1, .last = bus->last, .node = bus->node};
  bus->last -= count;
  add_function(bus, 0x0604, 0x1000, &below);
  return below;
}

struct mock_bus mock_root(unsigned number, unsigned node) {
  return (struct mock_bus){.number = number, .last = number + 31, .node = node};
}

struct mock_bus mock_switch(struct mock_bus *parent, unsigned slots) {
  struct mock_bus link = add_bridge(parent, slots + 2);
  return add_bridge(&link, slots + 1);
}

static struct short_text add_device(struct mock_bus *bus, unsigned class, unsigned vendor) {
  if (bus->is_flat)
    return add_function(bus, class, vendor, NULL);
  struct mock_bus link = add_bridge(bus, 1);
  return add_function(&link, class, vendor, NULL);
}

struct short_text mock_gpu(struct mock_bus *bus) {
  return add_device(bus, 0x0302, 0x10de);
}

struct short_text mock_adapter(struct mock_bus *bus, const char *rdma_device) {
  struct short_text address = add_device(bus, 0x0207, 0x15b3);
  char link[PATH_MAX], target[256];
  make_path(link, "class/infiniband", rdma_device);
  snprintf(target, sizeof target, "../../devices/pci0000:00/%s/infiniband/%s", address.text,
           rdma_device);
  require(symlink(target, link) == 0);
  return address;
}
