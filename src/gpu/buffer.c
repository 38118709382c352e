/* Finds out what kind of memory an address lies in, allocates on a GPU, and pins host memory. */
#include "base/text.h"
#include "gpu/vendor.h"

#include <errno.h>
#include <sys/uio.h>
#include <unistd.h>

static bool host_can_read(const void *address) {
  char byte;
  struct iovec ours = {&byte, 1}, theirs = {(void *)address, 1};
  return process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) == 1 || errno != EFAULT;
}

/* DEVICE_MAPPED memory may consist of several mappings that lie side by side. */
static bool holds(const struct device_buffer *buffer, const char *address, size_t size) {
  if (buffer->kind != DEVICE_MAPPED)
    return size <= buffer->size - (size_t)(address - buffer->base);
  struct device_buffer last;
  struct error ignored; /* not cleared, because this runs for each request */
  return gpu_backend()->locate(address + size - 1, &last, &ignored) == PSLITE_OK &&
         last.kind == DEVICE_MAPPED;
}

/* Asks each driver that the program uses. A driver that has failed, as after a kernel's fault, must
 * not stop requests in host memory or in the other vendor's. */
static pslite_status ask_drivers(const void *address, struct device_buffer *found,
                                 struct error *cause) {
  bool has_failed = false;
  for (size_t i = 0; i < DEVICE_VENDOR_COUNT; i++) {
    if (!gpu_is_adopted(i))
      continue;
    pslite_status status = gpu_backends[i]->locate(address, found, cause);
    if (status == PSLITE_SYSTEM)
      has_failed = true;
    else if (status != PSLITE_OK)
      return status;
    else if (found->kind != DEVICE_NONE)
      return gpu_choose(gpu_backends[i], cause);
  }
  found->kind = DEVICE_NONE;
  return has_failed && !host_can_read(address) ? PSLITE_SYSTEM : PSLITE_OK;
}

pslite_status device_locate(const void *address, size_t size, struct device_buffer *buffer,
                            struct error *error) {
  buffer->kind = DEVICE_NONE;
  if (!size || !device_in_use())
    return PSLITE_OK;
  struct device_buffer found;
  struct error cause; /* not cleared, because this runs for each request */
  pslite_status status = ask_drivers(address, &found, &cause);
  if (status != PSLITE_OK)
    return FAIL(error, status, "%s", cause.text);
  if (found.kind == DEVICE_NONE)
    return PSLITE_OK;
  if (found.device < 0 || found.device >= MAX_DEVICES)
    return FAIL(error, PSLITE_LIMIT, "%p is on GPU %d, but pslite uses only the first %d. Set %s",
                address, found.device, MAX_DEVICES, device_terms()->visible_devices);
  if (!holds(&found, address, size))
    return FAIL(error, PSLITE_INVALID, "%zu bytes at %p run past the end of their memory on GPU %d",
                size, address, found.device);
  *buffer = found;
  return PSLITE_OK;
}

pslite_status device_allocate(int device, size_t size, char **address, struct error *error) {
  struct gpu_scope scope;
  pslite_status status = gpu_choose(gpu_backend(), error);
  if (status == PSLITE_OK)
    status = gpu_backend()->enter(device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->allocate(size, address, error);
  gpu_backend()->leave(&scope);
  return status;
}

void device_free(int device, char *address) {
  struct gpu_scope scope;
  struct error ignored = {0};
  if (!address || gpu_backend()->enter(device, NULL, &scope, &ignored) != PSLITE_OK)
    return;
  gpu_backend()->release(address);
  gpu_backend()->leave(&scope);
}

pslite_status device_pin(int device, const void *address, size_t size, bool read_only,
                         struct error *error) {
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->pin(address, size, read_only, error);
  gpu_backend()->leave(&scope);
  return status;
}

void device_unpin(int device, const void *address) {
  struct gpu_scope scope;
  struct error ignored = {0};
  if (gpu_backend()->enter(device, NULL, &scope, &ignored) != PSLITE_OK)
    return;
  gpu_backend()->unpin(address);
  gpu_backend()->leave(&scope);
}

void device_bus(int device, char bus[DEVICE_BUS_CAPACITY]) {
  char name[128];
  bus[0] = '\0';
  gpu_backend()->describe(device, name, sizeof name, bus);
}

bool device_current_bus(char bus[DEVICE_BUS_CAPACITY]) {
  bool found = false, is_in_use = device_in_use();
  /* HIP is asked last, because every thread has a current GPU there. */
  for (size_t i = DEVICE_VENDOR_COUNT; is_in_use && !found && i-- > 0;)
    found = gpu_is_adopted(i) && gpu_backends[i]->current_bus(bus);
  if (!found)
    bus[0] = '\0';
  for (char *letter = bus; *letter; letter++)
    *letter = text_lower(*letter);
  return found;
}
