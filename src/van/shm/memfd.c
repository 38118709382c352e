#include "van/shm/memfd.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Gives the file its pages now, so that a lack of memory is an error and not a later signal. */
static int commit_and_seal(int fd, size_t size) {
  while (fallocate(fd, 0, 0, (off_t)size) != 0)
    if (errno != EINTR)
      return errno;
  return fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0 ? 0 : errno;
}

pslite_status shm_memfd_create(size_t size, int *fd, struct error *error) {
  *fd = memfd_create("pslite-rings", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  int number = *fd < 0 ? errno : commit_and_seal(*fd, size);
  if (!number)
    return PSLITE_OK;
  if (*fd >= 0)
    close(*fd);
  *fd = -1;
  return FAIL_ERRNO(error, number, "cannot make a memfd of %s for a shm link",
                    size_text(size).text);
}

pslite_status shm_memfd_check(int fd, size_t size, struct error *error) {
  /* The seal is checked first, because without it the size could change after the check. */
  int seals = fcntl(fd, F_GET_SEALS);
  if (seals < 0 || !(seals & F_SEAL_SHRINK))
    return FAIL(error, PSLITE_INVALID, "its descriptor is not a memfd sealed against shrinking");
  struct statfs system;
  if (fstatfs(fd, &system) != 0 || system.f_type != TMPFS_MAGIC)
    return FAIL(error, PSLITE_INVALID, "its memfd is not of ordinary pages");
  struct stat file;
  if (fstat(fd, &file) != 0)
    return FAIL_ERRNO(error, errno, "its memfd cannot be examined");
  if ((uint64_t)file.st_size != size)
    return FAIL(error, PSLITE_INVALID, "its memfd has %lld bytes, not %zu", (long long)file.st_size,
                size);
  return PSLITE_OK;
}

pslite_status shm_memfd_map(int fd, size_t size, int protection, void *address, void **mapped,
                            struct error *error) {
  void *result = mmap(address, size, protection, MAP_SHARED | (address ? MAP_FIXED : 0), fd, 0);
  if (result == MAP_FAILED)
    return FAIL_ERRNO(error, errno, "cannot map %s of shared memory", size_text(size).text);
  (void)madvise(result, size, MADV_DONTFORK); /* a failure only lets a child keep the pages */
  *mapped = result;
  return PSLITE_OK;
}
