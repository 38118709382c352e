/* The linker sends the library's calls of these functions here. */
#include "memory/rig.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/types.h>

struct faults faults;

#define WRAP(type, name, parameters)                                                               \
  type __real_##name parameters;                                                                   \
  type __wrap_##name parameters;                                                                   \
  type __wrap_##name parameters

WRAP(int, getrlimit, (int resource, struct rlimit *limit)) {
  faults.calls++;
  if (resource != RLIMIT_MEMLOCK || faults.real_memlock)
    return __real_getrlimit(resource, limit);
  *limit = (struct rlimit){faults.memlock, faults.memlock};
  return 0;
}

WRAP(FILE *, fopen, (const char *path, const char *mode)) {
  faults.calls++;
  if (faults.process_status && strcmp(path, "/proc/self/status") == 0)
    return fmemopen((char *)faults.process_status, strlen(faults.process_status), "r");
  return __real_fopen(path, mode);
}

WRAP(int, memfd_create, (const char *name, unsigned flags)) {
  faults.calls++;
  if (!faults.memfd_error)
    return __real_memfd_create(name, flags);
  errno = faults.memfd_error;
  return -1;
}

WRAP(int, fallocate, (int fd, int mode, off_t offset, off_t size)) {
  faults.calls++;
  if (!faults.interruptions && !faults.fallocate_error)
    return __real_fallocate(fd, mode, offset, size);
  errno = faults.interruptions ? EINTR : faults.fallocate_error;
  if (faults.interruptions)
    faults.interruptions--;
  return -1;
}

WRAP(void *, mmap, (void *address, size_t size, int protection, int flags, int fd, off_t offset)) {
  faults.calls++;
  return __real_mmap(address, size, protection, flags, fd, offset);
}

WRAP(void *, malloc, (size_t size)) {
  faults.calls++;
  return __real_malloc(size);
}

WRAP(void *, calloc, (size_t count, size_t size)) {
  faults.calls++;
  return __real_calloc(count, size);
}

WRAP(void *, aligned_alloc, (size_t alignment, size_t size)) {
  faults.calls++;
  return __real_aligned_alloc(alignment, size);
}
