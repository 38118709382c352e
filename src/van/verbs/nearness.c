#include "van/verbs/nearness.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* A device's folder lies inside those of the bridges that lead to it. */
static bool find_folder(const char *sysfs, const char *kind, const char *name, const char *suffix,
                        char folder[PATH_MAX]) {
  char link[PATH_MAX];
  snprintf(link, sizeof link, "%s/%s/%s%s", sysfs, kind, name, suffix);
  return realpath(link, folder) != NULL;
}

static long numa_node(const char *folder) {
  char path[PATH_MAX + 16], text[16];
  snprintf(path, sizeof path, "%s/numa_node", folder);
  FILE *file = fopen(path, "re");
  if (!file)
    return -1;
  long node = fgets(text, sizeof text, file) ? strtol(text, NULL, 10) : -1;
  fclose(file);
  return node;
}

int rdma_nearness(const char *sysfs, const char *device, const char *gpu_bus) {
  char adapter[PATH_MAX], gpu[PATH_MAX];
  if (!gpu_bus[0] || !find_folder(sysfs, "class/infiniband", device, "/device", adapter) ||
      !find_folder(sysfs, "bus/pci/devices", gpu_bus, "", gpu))
    return 0;
  int shared = 0;
  for (size_t i = 0; adapter[i] && adapter[i] == gpu[i]; i++)
    shared += adapter[i] == '/';
  long node = numa_node(gpu);
  return 2 * shared + (node >= 0 && node == numa_node(adapter));
}
