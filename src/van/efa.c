#include "van/efa.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The name of a device does not tell its driver, because udev renames devices. */
bool efa_is_device(const char *root, const char *device) {
  char path[PATH_MAX], driver[PATH_MAX] = "";
  snprintf(path, sizeof path, "%s/sys/class/infiniband/%s/device/driver", root, device);
  const char *name = readlink(path, driver, sizeof driver - 1) > 0 ? strrchr(driver, '/') : NULL;
  return name && strcmp(name, "/efa") == 0;
}

bool efa_is_present(const char *root) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/sys/class/infiniband", root);
  DIR *folder = opendir(path);
  if (!folder)
    return false;
  bool found = false;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
  for (const struct dirent *entry; !found && (entry = readdir(folder));)
    found = efa_is_device(root, entry->d_name);
  closedir(folder);
  return found;
}
