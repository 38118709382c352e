#include "snapshot/disk.h"

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Atomic(const char *) watched;
static _Atomic(disk_hook) current_hook;

void disk_watch(const char *folder, disk_hook hook) {
  watched = folder;
  current_hook = hook;
}

static bool fails(const char *call, int fd, const char *name) {
  disk_hook hook = current_hook;
  const char *folder = watched;
  char link[32], path[PATH_MAX] = "";
  (void)snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  if (!hook || !folder || readlink(link, path, sizeof path - 1) < 0 ||
      strncmp(path, folder, strlen(folder)) != 0)
    return false;
  if (name)
    (void)snprintf(path + strlen(path), sizeof path - strlen(path), "/%s", name);
  int number = hook(call, path);
  errno = number;
  return number != 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses)
#define WRAP(type, call, parameters, arguments, name)                                              \
  type __real_##call parameters;                                                                   \
  type __wrap_##call parameters;                                                                   \
  type __wrap_##call parameters {                                                                  \
    return fails(#call, fd, name) ? -1 : __real_##call arguments;                                  \
  }

WRAP(ssize_t, pwrite, (int fd, const void *bytes, size_t size, off_t at), (fd, bytes, size, at),
     NULL)
WRAP(ssize_t, pread, (int fd, void *bytes, size_t size, off_t at), (fd, bytes, size, at), NULL)
WRAP(int, fsync, (int fd), (fd), NULL)
WRAP(int, sync_file_range, (int fd, off_t at, off_t size, unsigned flags), (fd, at, size, flags),
     NULL)
WRAP(int, renameat, (int fd, const char *from, int to_fd, const char *to), (fd, from, to_fd, to),
     to)
WRAP(int, unlinkat, (int fd, const char *name, int flags), (fd, name, flags), name)

int __real_openat(int fd, const char *name, int flags, ...);
int __wrap_openat(int fd, const char *name, int flags, ...);
int __wrap_openat(int fd, const char *name, int flags, ...) {
  return fails("openat", fd, name) ? -1 : __real_openat(fd, name, flags, 0666);
}

/* As in Linux, a close that fails still closes. */
int __real_close(int fd);
int __wrap_close(int fd);
int __wrap_close(int fd) {
  int number = fails("close", fd, NULL) ? errno : 0;
  int result = __real_close(fd);
  if (number)
    errno = number;
  return number ? -1 : result;
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,bugprone-macro-parentheses)
