/* The mock's memory. An allocation's addresses are inaccessible, and its bytes lie elsewhere. */
#include "base/list.h"
#include "gpu/mock/mock.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Smaller allocations take no descriptor, and so can't be exported. */
#define LEAST_SHARED (64 * KIB)

enum kind { PLAIN, POOLED, MAPPED, MANAGED, IMPORTED, PINNED };

struct export {
  int process, fd;
  uint64_t id, size;
  uintptr_t base;
};

struct allocation {
  struct list entry;
  enum kind kind;
  int device;
  uintptr_t base;
  size_t size;
  char *backing;
  int fd;
  uint64_t id;
  struct export origin; /* of an imported one */
};

static struct list allocations = {&allocations, &allocations}; /* the latest last */
static uint64_t last_id;

static struct allocation *find(uintptr_t address) {
  for (struct list *entry = allocations.previous; entry != &allocations; entry = entry->previous) {
    struct allocation *allocation = CONTAINER_OF(entry, struct allocation, entry);
    if (address - allocation->base < allocation->size)
      return allocation;
  }
  return NULL;
}

static struct allocation *find_range(uintptr_t address, size_t size) {
  struct allocation *allocation = find(address);
  return allocation && size <= allocation->base + allocation->size - address ? allocation : NULL;
}

char *backing_of(uintptr_t address, size_t size) {
  struct allocation *allocation = find_range(address, size);
  return allocation && allocation->kind != PINNED
             ? allocation->backing + (address - allocation->base)
             : NULL;
}

bool is_pinned(const void *address, size_t size) {
  struct allocation *allocation = find_range((uintptr_t)address, size);
  return allocation && allocation->kind == PINNED;
}

static struct allocation *add(enum kind kind, uintptr_t base, size_t size) {
  struct allocation *allocation = malloc(sizeof *allocation);
  if (!allocation)
    abort();
  *allocation = (struct allocation){.kind = kind,
                                    .device = current() ? current()->device : 0,
                                    .base = base,
                                    .size = size,
                                    .fd = -1,
                                    .id = ++last_id};
  list_append(&allocations, &allocation->entry);
  return allocation;
}

static struct allocation *map(enum kind kind, size_t size, int fd) {
  void *base = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  void *backing =
      mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
  if (base == MAP_FAILED || backing == MAP_FAILED)
    abort();
  struct allocation *allocation = add(kind, (uintptr_t)base, size);
  allocation->backing = backing;
  allocation->fd = fd;
  return allocation;
}

static int allocate(enum kind kind, uintptr_t *address, size_t size) {
  if (!size)
    return INVALID_VALUE;
  int fd = size >= LEAST_SHARED ? memfd_create("gpu", MFD_CLOEXEC) : -1;
  if (size >= LEAST_SHARED && (fd < 0 || ftruncate(fd, (off_t)size) != 0))
    return OUT_OF_MEMORY;
  *address = map(kind, size, fd)->base;
  return 0;
}

static int release(uintptr_t address, unsigned kinds) {
  struct allocation *allocation = find(address);
  if (!allocation || allocation->base != address || !(kinds & 1U << allocation->kind))
    return INVALID_VALUE;
  run_streams();
  if (allocation->backing) {
    munmap(allocation->backing, allocation->size);
    munmap((void *)address, allocation->size);
  }
  if (allocation->fd >= 0)
    close(allocation->fd);
  list_remove(&allocation->entry);
  free(allocation);
  return 0;
}

int cuMemAlloc_v2(uintptr_t *address, size_t size) {
  CALL(true, allocate(PLAIN, address, size));
}

int cuMemAllocManaged(uintptr_t *address, size_t size, unsigned flags) {
  CALL(true, flags == 1 ? allocate(MANAGED, address, size) : INVALID_VALUE);
}

int cuMemFree_v2(uintptr_t address) {
  CALL(true, release(address, 1 << PLAIN | 1 << MANAGED));
}

int cuMemAllocAsync(uintptr_t *address, size_t size, void *stream) {
  CALL(true, stream ? allocate(POOLED, address, size) : INVALID_HANDLE);
}

int cuMemFreeAsync(uintptr_t address, void *stream) {
  CALL(true, stream ? release(address, 1 << POOLED) : INVALID_HANDLE);
}

/* ---- Mapped memory: the reservation stands for all that is mapped in it ---- */

int cuMemAddressReserve(uintptr_t *address, size_t size, size_t alignment, uintptr_t wanted,
                        uint64_t flags) {
  CALL(false, alignment || wanted || flags ? NOT_SUPPORTED : allocate(MAPPED, address, size));
}

int cuMemAddressFree(uintptr_t address, size_t size) {
  CALL(false, find_range(address, size) ? release(address, 1 << MAPPED) : INVALID_VALUE);
}

int cuMemCreate(uint64_t *handle, size_t size, const struct mapping_properties *properties,
                uint64_t flags) {
  CALL(false, flags || !properties ? INVALID_VALUE : (*handle = size, 0));
}

int cuMemRelease(uint64_t handle) {
  CALL(false, handle ? 0 : INVALID_VALUE);
}

int cuMemMap(uintptr_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags) {
  CALL(false, find_range(address, size) && !offset && handle == size && !flags ? 0 : INVALID_VALUE);
}

int cuMemUnmap(uintptr_t address, size_t size) {
  CALL(false, find_range(address, size) ? 0 : INVALID_VALUE);
}

int cuMemSetAccess(uintptr_t address, size_t size, const struct mapping_access *access,
                   size_t count) {
  CALL(false, find_range(address, size) && access && count ? 0 : INVALID_VALUE);
}

/* ---- Pinned host memory ---- */

static int pin(void *address, size_t size) {
  if (find((uintptr_t)address) || find((uintptr_t)address + size - 1))
    return ALREADY_PINNED;
  add(PINNED, (uintptr_t)address, size);
  return 0;
}

static int count(int result, int change) {
  live_objects += result == 0 ? change : 0;
  return result;
}

int cuMemHostRegister_v2(void *address, size_t size, unsigned flags) {
  CALL(true, flags & DRIVER_PIN_PORTABLE ? count(pin(address, size), 1) : INVALID_VALUE);
}

/* Memory must be unpinned before it is unmapped. */
int cuMemHostUnregister(void *address) {
  CALL(true, msync(address, 1, MS_ASYNC) != 0
                 ? NOT_PINNED
                 : count(release((uintptr_t)address, 1 << PINNED), -1));
}

int cuMemHostAlloc(void **address, size_t size, unsigned flags) {
  (void)flags;
  CALL(true, (*address = malloc(size)) ? pin(*address, size) : OUT_OF_MEMORY);
}

static int release_pinned(void *address) {
  int result = release((uintptr_t)address, 1 << PINNED);
  if (result == 0)
    free(address);
  return result;
}

int cuMemFreeHost(void *address) {
  CALL(true, release_pinned(address));
}

/* ---- Attributes ---- */

static void describe(const struct allocation *allocation, int attribute, void *value) {
  enum kind kind = allocation->kind;
  if (attribute == DRIVER_POINTER_TYPE)
    *(unsigned *)value = kind == PINNED ? 1 : DRIVER_TYPE_DEVICE;
  else if (attribute == DRIVER_POINTER_IS_MANAGED)
    *(unsigned *)value = kind == MANAGED;
  else if (attribute == DRIVER_POINTER_HAS_IPC)
    *(bool *)value = kind == PLAIN;
  else if (attribute == DRIVER_POINTER_DEVICE)
    *(int *)value = allocation->device;
  else if (attribute == DRIVER_POINTER_CONTEXT)
    *(void **)value = kind == POOLED || kind == MAPPED ? NULL : &contexts[allocation->device];
  else if (attribute == DRIVER_POINTER_POOL)
    *(void **)value = kind == POOLED ? &allocations : NULL;
  else if (attribute == DRIVER_POINTER_BASE)
    *(uintptr_t *)value = allocation->base;
  else if (attribute == DRIVER_POINTER_SIZE)
    *(size_t *)value = allocation->size;
  else if (attribute == DRIVER_POINTER_ID)
    *(uint64_t *)value = allocation->id;
}

static int describe_all(unsigned number, const int *attributes, void **values, uintptr_t address) {
  struct allocation *allocation = find(address);
  for (unsigned i = 0; allocation && i < number; i++)
    describe(allocation, attributes[i], values[i]);
  return 0;
}

int cuPointerGetAttributes(unsigned number, const int *attributes, void **values,
                           uintptr_t address) {
  CALL(false, describe_all(number, attributes, values, address));
}

static bool has_kind(uintptr_t address, enum kind kind) {
  struct allocation *allocation = find(address);
  return allocation && allocation->kind == kind;
}

int cuPointerSetAttribute(const void *value, int attribute, uintptr_t address) {
  CALL(true, !value || attribute != DRIVER_POINTER_SYNC_MEMOPS ? INVALID_VALUE
             : has_kind(address, PLAIN)                        ? 0
                                                               : NOT_SUPPORTED);
}

/* ---- Exports ---- */

static int export_dmabuf(int *fd, uintptr_t address, size_t size) {
  size_t page = (size_t)getpagesize();
  struct allocation *allocation = find(address);
  if (!allocation || address % page || size % page ||
      address + size > round_up(allocation->base + allocation->size, page))
    return INVALID_VALUE;
  if (allocation->kind == MANAGED)
    return NOT_SUPPORTED;
  *fd = memfd_create("dma-buf", 0);
  return *fd < 0 ? OUT_OF_MEMORY : 0;
}

int cuMemGetHandleForAddressRange(void *fd, uintptr_t address, size_t size, int type,
                                  unsigned long long flags) {
  CALL(true,
       type != DRIVER_HANDLE_DMABUF || flags ? INVALID_VALUE : export_dmabuf(fd, address, size));
}

static int export_handle(struct device_handle *handle, uintptr_t address) {
  struct allocation *allocation = find(address);
  if (!has_kind(address, PLAIN) || allocation->base != address || allocation->fd < 0)
    return INVALID_VALUE;
  struct export export = {getpid(), allocation->fd, allocation->id, allocation->size, address};
  memset(handle, 0, sizeof *handle);
  memcpy(handle, &export, sizeof export);
  return 0;
}

int cuIpcGetMemHandle(struct device_handle *handle, uintptr_t address) {
  CALL(true, export_handle(handle, address));
}

static int import(uintptr_t *address, const struct device_handle *handle) {
  struct export origin;
  memcpy(&origin, handle, sizeof origin);
  if (origin.process == getpid())
    return INVALID_CONTEXT;
  LIST_EACH (entry, &allocations) {
    const struct export *other = &CONTAINER_OF(entry, struct allocation, entry)->origin;
    if (other->process == origin.process && other->base == origin.base && other->id != origin.id)
      return ALREADY_MAPPED;
  }
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", origin.process, origin.fd);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd < 0)
    return INVALID_HANDLE;
  struct allocation *allocation = map(IMPORTED, origin.size, fd);
  allocation->origin = origin;
  *address = allocation->base;
  return 0;
}

int cuIpcOpenMemHandle_v2(uintptr_t *address, struct device_handle handle, unsigned flags) {
  CALL(true,
       flags == DRIVER_IPC_ENABLES_PEERS ? count(import(address, &handle), 1) : INVALID_VALUE);
}

int cuIpcCloseMemHandle(uintptr_t address) {
  CALL(true, count(release(address, 1 << IMPORTED), -1));
}
