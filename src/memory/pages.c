#include "memory/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#ifndef MFD_NOEXEC_SEAL
#define MFD_NOEXEC_SEAL 8U
#endif

#define MAX_NUMA_NODES 1024
#define LONG_BITS (sizeof(unsigned long) * CHAR_BIT)

size_t pages_size(void) {
  return (size_t)getpagesize();
}

size_t pages_spanned(const void *address, size_t size) {
  return round_up((uintptr_t)address % pages_size() + size, pages_size());
}

bool pages_are_mapped(const void *address, size_t size) {
  char *start = (char *)address - (uintptr_t)address % pages_size();
  return msync(start, pages_spanned(address, size), MS_ASYNC) == 0 || errno != ENOMEM;
}

size_t pages_on_host(void) {
  struct sysinfo host;
  if (sysinfo(&host) != 0)
    return PAGES_MAX_SIZE;
  return (host.totalram + host.totalswap) * host.mem_unit;
}

int pages_map_private(size_t size, char **address) {
  size = round_up(size, pages_size());
  size_t slack = size >= HUGE_PAGE ? HUGE_PAGE : 0;
  char *start =
      mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED)
    return errno;
  if (slack) {
    size_t before = round_up((uintptr_t)start, HUGE_PAGE) - (uintptr_t)start;
    if (before)
      munmap(start, before);
    start += before;
    munmap(start + size, slack - before);
    madvise(start, size, MADV_HUGEPAGE);
  }
  *address = start;
  return 0;
}

int pages_create_file(size_t size, int *fd) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
    return EFBIG;
  /* Kernels before 6.3 reject MFD_NOEXEC_SEAL, and later ones can be configured to require it. */
  int file = memfd_create("pslite", MFD_CLOEXEC | MFD_ALLOW_SEALING | MFD_NOEXEC_SEAL);
  if (file < 0 && errno == EINVAL)
    file = memfd_create("pslite", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (file < 0)
    return errno;
  if (ftruncate(file, (off_t)size) != 0 ||
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    int number = errno;
    close(file);
    return number;
  }
  *fd = file;
  return 0;
}

int pages_map_file(int fd, size_t size, char **address) {
  char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED)
    return errno;
  *address = start;
  return 0;
}

int pages_commit_file(int fd, size_t offset, size_t size) {
  /* A signal undoes a whole fallocate, so under a profiler's timer a long call would never finish.
   * The calls are therefore small, and get smaller after each interruption. */
  size_t step = HUGE_PAGE;
  while (size) {
    size_t part = min_size(size, step);
    if (fallocate(fd, 0, (off_t)offset, (off_t)part) == 0) {
      offset += part;
      size -= part;
    } else if (errno == EINTR) {
      step = max_size(step / 2, pages_size());
    } else {
      /* If a sandbox lacks fallocate, the pages are allocated when they are first touched. */
      return errno == EOPNOTSUPP || errno == ENOSYS || errno == EPERM ? 0 : errno;
    }
  }
  return 0;
}

void pages_release(char *address, size_t size) {
  madvise(address, size, MADV_REMOVE);
}

void pages_prefer_node(char *address, size_t size, int node) {
  if (node < 0 || node >= MAX_NUMA_NODES)
    return;
  unsigned long nodes[MAX_NUMA_NODES / LONG_BITS] = {0};
  nodes[(size_t)node / LONG_BITS] = 1UL << ((size_t)node % LONG_BITS);
  syscall(SYS_mbind, address, size, MPOL_PREFERRED, nodes, MAX_NUMA_NODES + 1UL, 0U);
}
