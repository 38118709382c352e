/* What kind of memory an address lies in; allocating on a GPU, and pinning for one. */
#include "base/text.h"
#include "gpu/driver.h"

#include <errno.h>
#include <sys/uio.h>
#include <unistd.h>

/* The driver writes flags of one byte or of four, so each starts as four zeros. */
struct attributes {
  unsigned type, is_managed, has_ipc;
  int device;
  void *context, *pool;
  uintptr_t base;
  size_t size;
  unsigned long long id;
};

static int ask(const void *address, struct attributes *found) {
  static const int names[] = {
      DRIVER_POINTER_TYPE,   DRIVER_POINTER_IS_MANAGED, DRIVER_POINTER_HAS_IPC,
      DRIVER_POINTER_DEVICE, DRIVER_POINTER_CONTEXT,    DRIVER_POINTER_POOL,
      DRIVER_POINTER_BASE,   DRIVER_POINTER_SIZE,       DRIVER_POINTER_ID};
  *found = (struct attributes){0};
  void *values[] = {&found->type,
                    &found->is_managed,
                    &found->has_ipc,
                    &found->device,
                    (void *)&found->context,
                    (void *)&found->pool,
                    &found->base,
                    &found->size,
                    &found->id};
  return driver.pointer_attributes(driver.lacks ? 1 : COUNT_OF(names), names, values,
                                   (uintptr_t)address);
}

static enum device_kind kind_of(const struct attributes *found) {
  if (found->is_managed)
    return DEVICE_MANAGED;
  if (found->type != DRIVER_TYPE_DEVICE)
    return DEVICE_NONE;
  return found->pool ? DEVICE_POOLED : found->has_ipc ? DEVICE_PLAIN : DEVICE_MAPPED;
}

static bool host_can_read(const void *address) {
  char byte;
  struct iovec ours = {&byte, 1}, theirs = {(void *)address, 1};
  return process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) == 1 || errno != EFAULT;
}

/* A driver that has failed, as after a kernel's fault, must not stop the host's requests. */
static pslite_status judge_failure(int result, const void *address, struct error *error) {
  if (result == DRIVER_NOT_INITIALIZED || result == DRIVER_IS_STUB || result == DRIVER_NO_DEVICE ||
      host_can_read(address))
    return PSLITE_OK;
  return driver_check(result, "cuPointerGetAttributes", error);
}

/* Mappings that lie side by side make one buffer. */
static bool holds(const struct device_buffer *buffer, const char *address, size_t size) {
  if (buffer->kind != DEVICE_MAPPED)
    return size <= buffer->size - (size_t)(address - buffer->base);
  struct attributes last;
  return ask(address + size - 1, &last) == 0 && kind_of(&last) == DEVICE_MAPPED;
}

pslite_status device_locate(const void *address, size_t size, struct device_buffer *buffer,
                            struct error *error) {
  buffer->kind = DEVICE_NONE;
  if (!size || !device_in_use())
    return PSLITE_OK;
  struct attributes found;
  int result = ask(address, &found);
  if (result != 0)
    return judge_failure(result, address, error);
  if (kind_of(&found) == DEVICE_NONE)
    return PSLITE_OK;
  if (driver.lacks)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "%p is on a GPU, but the CUDA driver has no %s. Install one for CUDA 11.4 or later",
                address, driver.lacks);
  if (found.device < 0 || found.device >= MAX_DEVICES)
    return FAIL(error, PSLITE_LIMIT,
                "%p is on GPU %d, but pslite uses only the first %d. Set CUDA_VISIBLE_DEVICES",
                address, found.device, MAX_DEVICES);
  struct device_buffer located = {kind_of(&found),    found.device, found.context,
                                  (char *)found.base, found.size,   found.id};
  if (!holds(&located, address, size))
    return FAIL(error, PSLITE_INVALID, "%zu bytes at %p run past the end of their memory on GPU %d",
                size, address, found.device);
  *buffer = located;
  return PSLITE_OK;
}

const char *device_kind_name(enum device_kind kind) {
  static const char *const names[] = {
      [DEVICE_NONE] = "host memory",
      [DEVICE_PLAIN] = "cudaMalloc memory",
      [DEVICE_POOLED] = "cudaMallocAsync memory",
      [DEVICE_MAPPED] = "memory mapped with cuMemMap (PyTorch's expandable segments)",
      [DEVICE_MANAGED] = "managed memory"};
  return names[kind];
}

pslite_status device_allocate(int device, size_t size, char **address, struct error *error) {
  struct visit visit;
  pslite_status status = driver_enter(device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  uintptr_t pointer = 0;
  status = driver_check(driver.allocate(&pointer, size), "cuMemAlloc", error);
  *address = (char *)pointer;
  driver_leave(&visit);
  return status;
}

void device_free(int device, char *address) {
  struct visit visit;
  struct error ignored = {0};
  if (!address || driver_enter(device, &visit, &ignored) != PSLITE_OK)
    return;
  driver.release((uintptr_t)address);
  driver_leave(&visit);
}

pslite_status device_pin(int device, const void *address, size_t size, bool read_only,
                         struct error *error) {
  struct visit visit;
  pslite_status status = driver_enter(device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  unsigned flags = DRIVER_PIN_PORTABLE | (read_only ? DRIVER_PIN_READ_ONLY : 0);
  status = driver_check(driver.pin((void *)address, size, flags), "cuMemHostRegister", error);
  driver_leave(&visit);
  return status;
}

void device_unpin(int device, const void *address) {
  struct visit visit;
  struct error ignored = {0};
  if (driver_enter(device, &visit, &ignored) != PSLITE_OK)
    return;
  driver.unpin((void *)address);
  driver_leave(&visit);
}

bool device_current_bus(char bus[DEVICE_BUS_CAPACITY]) {
  int handle = 0;
  bool found = device_in_use() && !driver.lacks && driver.context_device(&handle) == 0 &&
               driver.device_bus(bus, DEVICE_BUS_CAPACITY, handle) == 0;
  if (!found)
    bus[0] = '\0';
  for (char *letter = bus; *letter; letter++)
    *letter = text_lower(*letter);
  return found;
}
