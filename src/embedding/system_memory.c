#include "embedding/system_memory.h"

#include "base/file.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LINE_CAPACITY 4096

static FILE *open_file(const char *folder, size_t folder_length, const char *name) {
  char path[PATH_MAX];
  (void)snprintf(path, sizeof path, "%.*s/%s", (int)folder_length, folder, name);
  return fopen(path, "re");
}

static bool lists_memory(const char *list) {
  for (const char *at = list; (at = strstr(at, "memory")); at++)
    if ((at == list || at[-1] == ',') && (!at[6] || at[6] == ','))
      return true;
  return false;
}

/* A line is "number:controllers:path". The memory controller is in version 2, whose line lists no
 * controllers, unless a line of version 1 lists it. */
static void read_own_cgroup(struct memory_files *files, char path[CGROUP_PATH_CAPACITY]) {
  FILE *file = open_file(files->proc, strlen(files->proc), "self/cgroup");
  for (char line[LINE_CAPACITY]; file && !files->is_version_1 && fgets(line, sizeof line, file);) {
    char *rest = line;
    strsep(&rest, ":");
    const char *controllers = strsep(&rest, ":"), *own = strsep(&rest, "\n");
    files->is_version_1 = own && lists_memory(controllers);
    if (own && (files->is_version_1 || !controllers[0]))
      (void)snprintf(path, CGROUP_PATH_CAPACITY, "%s", own);
  }
  if (file)
    (void)fclose(file);
}

/* A line of mountinfo has the mounted cgroup as its fourth field, and the mount point as its fifth.
 * After " - " follow the type, the source and the options. */
static bool use_mount(struct memory_files *files, const char *line, const char *path) {
  char root[512], mount[512], type[16], options[256];
  const char *tail = strstr(line, " - ");
  if (!tail || sscanf(line, "%*s %*s %*s %511s %511s", root, mount) != 2 ||
      sscanf(tail, " - %15s %*s %255s", type, options) != 2 ||
      strcmp(type, files->is_version_1 ? "cgroup" : "cgroup2") != 0 ||
      (files->is_version_1 && !lists_memory(options)))
    return false;
  size_t skipped = strcmp(root, "/") == 0 ? 0 : strlen(root);
  bool is_below = strncmp(path, root, skipped) == 0 && (path[skipped] == '/' || !path[skipped]);
  const char *below = is_below && strcmp(path, "/") != 0 ? path + skipped : "";
  (void)snprintf(files->cgroup, sizeof files->cgroup, "%s%s", mount, below);
  files->mount_length = strlen(mount);
  return is_below;
}

/* If no mount holds the process's cgroup, a mounted cgroup is still the best guess: some containers
 * show their own cgroup there under another name. */
void memory_files_find(const char *proc, struct memory_files *files) {
  *files = (struct memory_files){.proc = proc};
  char path[CGROUP_PATH_CAPACITY] = "", line[LINE_CAPACITY];
  read_own_cgroup(files, path);
  FILE *file = path[0] ? open_file(proc, strlen(proc), "self/mountinfo") : NULL;
  if (!file)
    return;
  while (fgets(line, sizeof line, file) && !use_mount(files, line, path)) {
  }
  (void)fclose(file);
}

/* Sets each number from the line that starts with its name, and closes the file, which may be
 * NULL. */
static void read_numbers(FILE *file, const char *const names[], uint64_t numbers[], size_t count) {
  if (!file)
    return;
  for (char line[128]; fgets(line, sizeof line, file);)
    for (size_t i = 0; i < count; i++)
      if (strncmp(line, names[i], strlen(names[i])) == 0)
        numbers[i] = strtoull(line + strlen(names[i]), NULL, 10);
  (void)fclose(file);
}

/* Returns `otherwise` if the file is missing, or says "max". */
static uint64_t read_size(const char *folder, size_t length, const char *name, uint64_t otherwise) {
  struct short_text line = file_first_line("%.*s/%s", (int)length, folder, name);
  return line.text[0] >= '0' && line.text[0] <= '9' ? strtoull(line.text, NULL, 10) : otherwise;
}

/* The margin must hold the buffer of a save, which takes up to a 25th of the state. */
static struct system_memory describe(uint64_t limit, uint64_t free, size_t cgroup_length) {
  return (struct system_memory){limit, free, 32 * MIB + min_size(limit / 20, 2 * GIB),
                                cgroup_length};
}

static struct system_memory measure_host(const char *proc) {
  static const char *const names[] = {"MemTotal:", "MemAvailable:"};
  uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE) / KIB;
  uint64_t kib[] = {(uint64_t)sysconf(_SC_PHYS_PAGES) * page,
                    (uint64_t)sysconf(_SC_AVPHYS_PAGES) * page};
  read_numbers(open_file(proc, strlen(proc), "meminfo"), names, kib, COUNT_OF(names));
  return describe(kib[0] * KIB, kib[1] * KIB, 0);
}

/* Beyond memory.high the kernel kills nothing, but nearly stops the process. In version 1, a cgroup
 * also shows the limit of those above it, which a container cannot see. */
static struct system_memory measure_cgroup(const struct memory_files *files, size_t length,
                                           uint64_t host_limit) {
  static const char *const names[2][3] = {
      {"active_file ", "inactive_file "},
      {"total_active_file ", "total_inactive_file ", "hierarchical_memory_limit "}};
  const char *folder = files->cgroup;
  bool is_old = files->is_version_1;
  uint64_t limit = is_old ? read_size(folder, length, "memory.limit_in_bytes", UINT64_MAX)
                          : min_size(read_size(folder, length, "memory.max", UINT64_MAX),
                                     read_size(folder, length, "memory.high", UINT64_MAX));
  uint64_t numbers[] = {0, 0, UINT64_MAX};
  if (limit < host_limit || (is_old && !folder[length]))
    read_numbers(open_file(folder, length, "memory.stat"), names[is_old], numbers, 2U + is_old);
  limit = min_size(limit, numbers[2]);
  if (limit >= host_limit)
    return describe(host_limit, host_limit, length);
  uint64_t used = read_size(folder, length, is_old ? "memory.usage_in_bytes" : "memory.current", 0);
  used -= min_size(used, numbers[0] + numbers[1]);
  return describe(limit, limit - min_size(limit, used), length);
}

struct system_memory system_memory_measure(const struct memory_files *files) {
  struct system_memory least = measure_host(files->proc);
  uint64_t host_limit = least.limit;
  for (size_t length = strlen(files->cgroup); length && length >= files->mount_length; length--) {
    if (files->cgroup[length] && files->cgroup[length] != '/')
      continue;
    struct system_memory cgroup = measure_cgroup(files, length, host_limit);
    if (cgroup.free + least.margin < least.free + cgroup.margin)
      least = cgroup;
  }
  return least;
}
