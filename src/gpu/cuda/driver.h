/* The CUDA driver as one table of functions, which are found at run time. The driver's interface is
 * declared here so that building needs no CUDA Toolkit; tests/gpu compares these declarations with
 * cuda.h. Pointers on a GPU are uintptr_t, and handles are void *. Only src/gpu/cuda and the mock
 * driver include this header. */
#ifndef PSLITE_GPU_CUDA_DRIVER_H
#define PSLITE_GPU_CUDA_DRIVER_H

#include "base/error.h"
#include "gpu/device.h"

#define DRIVER_FILE "libcuda.so.1"

/* X(ours, value, the name in cuda.h) */
#define DRIVER_CONSTANTS(X)                                                                        \
  X(NOT_INITIALIZED, 3, CUDA_ERROR_NOT_INITIALIZED)                                                \
  X(DEINITIALIZED, 4, CUDA_ERROR_DEINITIALIZED)                                                    \
  X(IS_STUB, 34, CUDA_ERROR_STUB_LIBRARY)                                                          \
  X(NO_DEVICE, 100, CUDA_ERROR_NO_DEVICE)                                                          \
  X(NOT_READY, 600, CUDA_ERROR_NOT_READY)                                                          \
  X(POINTER_CONTEXT, 1, CU_POINTER_ATTRIBUTE_CONTEXT)                                              \
  X(POINTER_TYPE, 2, CU_POINTER_ATTRIBUTE_MEMORY_TYPE)                                             \
  X(POINTER_SYNC_MEMOPS, 6, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)                                      \
  X(POINTER_ID, 7, CU_POINTER_ATTRIBUTE_BUFFER_ID)                                                 \
  X(POINTER_IS_MANAGED, 8, CU_POINTER_ATTRIBUTE_IS_MANAGED)                                        \
  X(POINTER_DEVICE, 9, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)                                        \
  X(POINTER_HAS_IPC, 10, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)                          \
  X(POINTER_BASE, 11, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)                                       \
  X(POINTER_SIZE, 12, CU_POINTER_ATTRIBUTE_RANGE_SIZE)                                             \
  X(POINTER_POOL, 17, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)                                         \
  X(TYPE_DEVICE, 2, CU_MEMORYTYPE_DEVICE)                                                          \
  X(FLUSH_OPTIONS, 117, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)                  \
  X(WRITE_ORDERING, 118, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)                      \
  X(HAS_DMABUF, 124, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)                                        \
  X(FLUSHES_FROM_HOST, 1, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST)                             \
  X(ORDERED_FOR_OWNER, 100, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER)                              \
  X(FLUSH_CURRENT_CONTEXT, 0, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX)                  \
  X(FLUSH_TO_OWNER, 100, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER)                                 \
  X(HANDLE_DMABUF, 1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)                                         \
  X(PIN_PORTABLE, 1, CU_MEMHOSTREGISTER_PORTABLE)                                                  \
  X(PIN_READ_ONLY, 8, CU_MEMHOSTREGISTER_READ_ONLY)                                                \
  X(STREAM_NON_BLOCKING, 1, CU_STREAM_NON_BLOCKING)                                                \
  X(EVENT_UNTIMED, 2, CU_EVENT_DISABLE_TIMING)                                                     \
  X(CAPTURE_RELAXED, 2, CU_STREAM_CAPTURE_MODE_RELAXED)                                            \
  X(IPC_ENABLES_PEERS, 1, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)

#define DRIVER_CONSTANT(ours, value, theirs) DRIVER_##ours = (value),
enum { DRIVER_CONSTANTS(DRIVER_CONSTANT) };

/* X(field, symbol, parameters). The signature of a versioned symbol never changes. */
#define DRIVER_CALLS(X)                                                                            \
  X(pointer_attributes, cuPointerGetAttributes, (unsigned, const int *, void **, uintptr_t))       \
  X(error_name, cuGetErrorName, (int, const char **))                                              \
  X(error_text, cuGetErrorString, (int, const char **))                                            \
  X(init, cuInit, (unsigned))                                                                      \
  X(version, cuDriverGetVersion, (int *))                                                          \
  X(device_count, cuDeviceGetCount, (int *))                                                       \
  X(device_get, cuDeviceGet, (int *, int))                                                         \
  X(device_name, cuDeviceGetName, (char *, int, int))                                              \
  X(device_bus, cuDeviceGetPCIBusId, (char *, int, int))                                           \
  X(device_attribute, cuDeviceGetAttribute, (int *, int, int))                                     \
  X(context_retain, cuDevicePrimaryCtxRetain, (void **, int))                                      \
  X(context_push, cuCtxPushCurrent_v2, (void *))                                                   \
  X(context_pop, cuCtxPopCurrent_v2, (void **))                                                    \
  X(context_current, cuCtxGetCurrent, (void **))                                                   \
  X(context_device, cuCtxGetDevice, (int *))                                                       \
  X(capture_mode, cuThreadExchangeStreamCaptureMode, (int *))                                      \
  X(stream_create, cuStreamCreate, (void **, unsigned))                                            \
  X(stream_destroy, cuStreamDestroy_v2, (void *))                                                  \
  X(stream_context, cuStreamGetCtx, (void *, void **))                                             \
  X(stream_capturing, cuStreamIsCapturing, (void *, int *))                                        \
  X(stream_query, cuStreamQuery, (void *))                                                         \
  X(stream_wait, cuStreamSynchronize, (void *))                                                    \
  X(event_create, cuEventCreate, (void **, unsigned))                                              \
  X(event_destroy, cuEventDestroy_v2, (void *))                                                    \
  X(event_record, cuEventRecord, (void *, void *))                                                 \
  X(event_query, cuEventQuery, (void *))                                                           \
  X(event_wait, cuEventSynchronize, (void *))                                                      \
  X(copy_to_host, cuMemcpyDtoHAsync_v2, (void *, uintptr_t, size_t, void *))                       \
  X(copy_from_host, cuMemcpyHtoDAsync_v2, (uintptr_t, const void *, size_t, void *))               \
  X(copy_within, cuMemcpyDtoDAsync_v2, (uintptr_t, uintptr_t, size_t, void *))                     \
  X(allocate, cuMemAlloc_v2, (uintptr_t *, size_t))                                                \
  X(release, cuMemFree_v2, (uintptr_t))                                                            \
  X(pin, cuMemHostRegister_v2, (void *, size_t, unsigned))                                         \
  X(unpin, cuMemHostUnregister, (void *))                                                          \
  X(pointer_set, cuPointerSetAttribute, (const void *, int, uintptr_t))                            \
  X(module_load, cuModuleLoadData, (void **, const void *))                                        \
  X(module_unload, cuModuleUnload, (void *))                                                       \
  X(module_function, cuModuleGetFunction, (void **, void *, const char *))                         \
  X(launch, cuLaunchKernel,                                                                        \
    (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,         \
     void **, void **))                                                                            \
  X(ipc_export, cuIpcGetMemHandle, (struct device_handle *, uintptr_t))                            \
  X(ipc_open, cuIpcOpenMemHandle_v2, (uintptr_t *, struct device_handle, unsigned))                \
  X(ipc_close, cuIpcCloseMemHandle, (uintptr_t))                                                   \
  X(flush_rdma, cuFlushGPUDirectRDMAWrites, (int, int))

/* These calls are NULL in drivers older than CUDA 11.7. */
#define DRIVER_OPTIONAL_CALLS(X)                                                                   \
  X(range_handle, cuMemGetHandleForAddressRange,                                                   \
    (void *, uintptr_t, size_t, int, unsigned long long))

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a name and a parameter list
#define DRIVER_FIELD(field, symbol, parameters) int(*field) parameters;

struct driver {
  DRIVER_CALLS(DRIVER_FIELD)
  DRIVER_OPTIONAL_CALLS(DRIVER_FIELD)
  /* NULL, or the name of a required call that the driver does not have. In that case only
   * `pointer_attributes` is sure to be set. */
  const char *lacks;
};

/* Read-only once driver_adopt_loaded or driver_load has succeeded. */
extern struct driver driver;

/* Fills in `driver` if the program has loaded the driver, and returns whether it has. */
bool driver_adopt_loaded(bool has_new_libraries);

/* Loads the driver, whether or not the program has, and fills in `driver`. */
pslite_status driver_load(struct error *error);

/* Returns PSLITE_OK if `result` is 0, and otherwise PSLITE_SYSTEM with a message that names `call`.
 */
pslite_status driver_check(int result, const char *call, struct error *error);

/* Finds a GPU's primary context, which is then kept for the life of the process. */
pslite_status driver_primary_context(int device, void **context, struct error *error);

/* Returns an attribute of a GPU, or 0 if the driver does not know the attribute. */
int driver_attribute(int device, int attribute);

#endif
