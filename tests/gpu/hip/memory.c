/* The stand-in's memory. Freeing, unpinning and unmapping first wait for all of a GPU's streams. */
#include "gpu/hip/shim.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GRANULE (2 * MIB)
#define NOT_FOUND 500
#define HSA_ERROR 0x1000
#define HSA_RESERVED 5

static _Atomic uintptr_t disowned;

struct allocation {
  unsigned type, is_managed, has_ipc;
  int device;
  uintptr_t base;
  size_t size;
  uint64_t id;
};

static int look_up(const void *address, struct allocation *found) {
  static const int names[] = {
      DRIVER_POINTER_TYPE, DRIVER_POINTER_IS_MANAGED, DRIVER_POINTER_HAS_IPC, DRIVER_POINTER_DEVICE,
      DRIVER_POINTER_BASE, DRIVER_POINTER_SIZE,       DRIVER_POINTER_ID};
  *found = (struct allocation){0};
  void *values[] = {&found->type, &found->is_managed, &found->has_ipc, &found->device,
                    &found->base, &found->size,       &found->id};
  return cuPointerGetAttributes(COUNT_OF(names), names, values, (uintptr_t)address);
}

static bool is_mapped(const struct allocation *found) {
  return found->type == DRIVER_TYPE_DEVICE && !found->is_managed && !found->has_ipc;
}

void hip_mock_disown(const void *base) {
  disowned = (uintptr_t)base;
}

static int describe(struct rocm_pointer *pointer, const void *address) {
  struct allocation found;
  int result = look_up(address, &found);
  *pointer = (struct rocm_pointer){.type = found.is_managed ? ROCM_MEMORY_MANAGED : (int)found.type,
                                   .device = found.type ? found.device : -2,
                                   .is_managed = found.is_managed != 0};
  return result;
}

int hipPointerGetAttributes(struct rocm_pointer *pointer, const void *address) {
  HIP_CALL(address ? describe(pointer, address) : INVALID_VALUE);
}

static int find_id(uint32_t *id, const void *address) {
  struct allocation found;
  int result = look_up(address, &found);
  *id = (uint32_t)found.id;
  return result != 0 || found.type ? result : INVALID_VALUE;
}

int hipPointerGetAttribute(void *value, int attribute, const void *address) {
  HIP_CALL(attribute == ROCM_POINTER_ID ? find_id(value, address) : NOT_SUPPORTED);
}

/* Each hipMemMap makes an allocation of its own, and the tests map one granule at a time. */
static int find_range(char **base, size_t *size, const void *address) {
  struct allocation found;
  if (look_up(address, &found) != 0 || !found.type)
    return NOT_FOUND;
  if (is_mapped(&found)) {
    found.base += ((uintptr_t)address - found.base) / GRANULE * GRANULE;
    found.size = GRANULE;
  }
  *base = found.base == disowned ? NULL : (char *)found.base;
  *size = found.base == disowned ? SIZE_MAX : found.size;
  return 0;
}

int hipMemGetAddressRange(char **base, size_t *size, const void *address) {
  HIP_CALL(find_range(base, size, address));
}

int hsa_amd_pointer_info(const void *address, struct rocm_hsa_pointer *pointer,
                         void *(*allocate)(size_t), uint32_t *agent_count, void **agents) {
  struct allocation found;
  if (pointer->size < sizeof *pointer || allocate || agent_count || agents ||
      look_up(address, &found) != 0)
    return HSA_ERROR;
  pointer->type = is_mapped(&found) ? HSA_RESERVED : found.type ? ROCM_HSA_ALLOCATED : 0;
  return 0;
}

int hipMalloc(char **address, size_t size) {
  HIP_CALL(cuMemAlloc_v2((uintptr_t *)address, size));
}

int hipHostMalloc(void **address, size_t size, unsigned flags) {
  HIP_CALL(flags ? NOT_SUPPORTED : cuMemHostAlloc(address, size, 0));
}

int hipFree(const void *address) {
  HIP_CALL((wait_for_streams(), cuMemFree_v2((uintptr_t)address)));
}

static int pin(const void *address, size_t size, unsigned flags) {
  int result = cuMemHostRegister_v2((void *)address, size, flags & ROCM_PIN_PORTABLE);
  if (result == ALREADY_PINNED)
    abort();
  return result;
}

int hipHostRegister(const void *address, size_t size, unsigned flags) {
  HIP_CALL(pin(address, size, flags));
}

int hipHostUnregister(const void *address) {
  HIP_CALL((wait_for_streams(), cuMemHostUnregister((void *)address)));
}

int hipIpcGetMemHandle(struct rocm_ipc_handle *handle, const void *address) {
  HIP_CALL(cuIpcGetMemHandle((struct device_handle *)handle, (uintptr_t)address));
}

int hipIpcOpenMemHandle(char **address, struct rocm_ipc_handle handle, unsigned flags) {
  struct device_handle same;
  memcpy(&same, &handle, sizeof same);
  HIP_CALL(cuIpcOpenMemHandle_v2((uintptr_t *)address, same, flags));
}

int hipIpcCloseMemHandle(const void *address) {
  HIP_CALL((wait_for_streams(), cuIpcCloseMemHandle((uintptr_t)address)));
}

/* The offset is as if each allocation began one page into its block. No adapter may use it. */
static int export_dmabuf(const void *address, size_t size, int *fd, uint64_t *offset) {
  struct allocation found;
  if (look_up(address, &found) != 0 || is_mapped(&found) ||
      cuMemGetHandleForAddressRange(fd, (uintptr_t)address, size, DRIVER_HANDLE_DMABUF, 0) != 0)
    return HSA_ERROR;
  *offset = (uintptr_t)address - found.base + (uint64_t)getpagesize();
  return 0;
}

int hsa_amd_portable_export_dmabuf(const void *address, size_t size, int *fd, uint64_t *offset) {
  int result = begin_call() != 0 ? HSA_ERROR : export_dmabuf(address, size, fd, offset);
  end_call(0);
  return result;
}
