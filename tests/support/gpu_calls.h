/* The calls of the CUDA driver that tests make and the library doesn't, as in device/driver.h. */
#ifndef PSLITE_TESTS_GPU_CALLS_H
#define PSLITE_TESTS_GPU_CALLS_H

#include <stddef.h>
#include <stdint.h>

struct mapping_location {
  int type, device;
};

struct mapping_properties {
  int type, handle_types;
  struct mapping_location location;
  void *reserved;
  uint64_t flags;
};

struct mapping_access {
  struct mapping_location location;
  int flags;
};

#define PROGRAM_CALLS(X)                                                                           \
  X(allocate_pooled, cuMemAllocAsync, (uintptr_t *, size_t, void *))                               \
  X(release_pooled, cuMemFreeAsync, (uintptr_t, void *))                                           \
  X(allocate_managed, cuMemAllocManaged, (uintptr_t *, size_t, unsigned))                          \
  X(allocate_pinned, cuMemHostAlloc, (void **, size_t, unsigned))                                  \
  X(release_pinned, cuMemFreeHost, (void *))                                                       \
  X(reserve, cuMemAddressReserve, (uintptr_t *, size_t, size_t, uintptr_t, uint64_t))              \
  X(unreserve, cuMemAddressFree, (uintptr_t, size_t))                                              \
  X(create, cuMemCreate, (uint64_t *, size_t, const struct mapping_properties *, uint64_t))        \
  X(destroy, cuMemRelease, (uint64_t))                                                             \
  X(map, cuMemMap, (uintptr_t, size_t, size_t, uint64_t, uint64_t))                                \
  X(unmap, cuMemUnmap, (uintptr_t, size_t))                                                        \
  X(allow, cuMemSetAccess, (uintptr_t, size_t, const struct mapping_access *, size_t))             \
  X(copy, cuMemcpyAsync, (uintptr_t, uintptr_t, size_t, void *))                                   \
  X(wait_for_value, cuStreamWaitValue32_v2, (void *, uintptr_t, uint32_t, unsigned))

#endif
