/* Finds out how much more memory this process can use before the kernel would kill it. That is the
 * least that is free in its cgroup, in any cgroup above that one, and on the host. Cached files
 * count as free, because the kernel drops them first. The functions keep no state. */
#ifndef PSLITE_EMBEDDING_SYSTEM_MEMORY_H
#define PSLITE_EMBEDDING_SYSTEM_MEMORY_H

#include "base/util.h"

#define CGROUP_PATH_CAPACITY 1024

/* Where the files lie that describe the process's memory. */
struct memory_files {
  const char *proc;
  char cgroup[CGROUP_PATH_CAPACITY]; /* the folder of the process's cgroup, or "" */
  size_t mount_length;               /* of the beginning of `cgroup` that is the topmost cgroup */
  bool is_version_1;
};

/* `proc` is "/proc", except in tests. It must outlive `files`. */
void memory_files_find(const char *proc, struct memory_files *files);

struct system_memory {
  uint64_t limit, free;
  uint64_t margin;      /* what tables leave free, for requests and for other processes */
  size_t cgroup_length; /* of the beginning of `cgroup` that has this limit, or 0 for the host */
};

struct system_memory system_memory_measure(const struct memory_files *files);

#endif
