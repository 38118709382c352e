/* The part of ROCm's interface that the library uses: HIP 6 and later, the HSA runtime beneath it,
 * and HIP's compiler hiprtc. It is declared here so that building needs no ROCm.
 * tests/gpu/hip/declarations.cc compares it with ROCm's headers. Handles are void *. */
#ifndef PSLITE_GPU_HIP_ABI_H
#define PSLITE_GPU_HIP_ABI_H

#include <stddef.h>
#include <stdint.h>

/* X(ours, value, ROCm's name) */
#define ROCM_CONSTANTS(X)                                                                          \
  X(NO_DEVICE, 100, hipErrorNoDevice)                                                              \
  X(INVALID_DEVICE, 101, hipErrorInvalidDevice)                                                    \
  X(NOT_READY, 600, hipErrorNotReady)                                                              \
  X(MEMORY_UNREGISTERED, 0, hipMemoryTypeUnregistered)                                             \
  X(MEMORY_HOST, 1, hipMemoryTypeHost)                                                             \
  X(MEMORY_DEVICE, 2, hipMemoryTypeDevice)                                                         \
  X(MEMORY_MANAGED, 3, hipMemoryTypeManaged)                                                       \
  X(POINTER_ID, 7, HIP_POINTER_ATTRIBUTE_BUFFER_ID)                                                \
  X(PIN_PORTABLE, 1, hipHostRegisterPortable)                                                      \
  X(STREAM_NON_BLOCKING, 1, hipStreamNonBlocking)                                                  \
  X(EVENT_UNTIMED, 2, hipEventDisableTiming)                                                       \
  X(CAPTURE_RELAXED, 2, hipStreamCaptureModeRelaxed)                                               \
  X(IPC_ENABLES_PEERS, 1, hipIpcMemLazyEnablePeerAccess)                                           \
  X(HSA_NOT_STARTED, 0x100B, HSA_STATUS_ERROR_NOT_INITIALIZED)                                     \
  X(HSA_VERSION, 0, HSA_SYSTEM_INFO_VERSION_MAJOR)                                                 \
  X(HSA_ALLOCATED, 1, HSA_EXT_POINTER_TYPE_HSA)                                                    \
  X(HSA_GRAPHICS, 3, HSA_EXT_POINTER_TYPE_GRAPHICS)                                                \
  X(HSA_IMPORTED, 4, HSA_EXT_POINTER_TYPE_IPC)

#define ROCM_CONSTANT(ours, value, theirs) ROCM_##ours = (value),
enum { ROCM_CONSTANTS(ROCM_CONSTANT) };

/* hipPointerAttribute_t. Before HIP 6 it had the same layout, but the type 0 meant pinned host
 * memory, and 1 meant a GPU's memory. */
struct rocm_pointer {
  int type, device;
  void *device_address, *host_address;
  int is_managed;
  unsigned flags;
};

/* The start of hsa_amd_pointer_info_t. The runtime writes no more than `size` bytes. */
struct rocm_hsa_pointer {
  uint32_t size;
  int type;
};

/* hipDeviceProp_tR0600 */
struct rocm_properties {
  uint64_t before[145];
  char architecture[256];
  uint64_t after[7];
};

struct rocm_ipc_handle {
  char bytes[64];
};

/* X(result, field, symbol, parameters). The first call is what HIP 5 and earlier lack. */
#define ROCM_HIP_CALLS(X)                                                                          \
  X(int, properties, hipGetDevicePropertiesR0600, (struct rocm_properties *, int))                 \
  X(int, pointer, hipPointerGetAttributes, (struct rocm_pointer *, const void *))                  \
  X(int, pointer_attribute, hipPointerGetAttribute, (void *, int, const void *))                   \
  X(int, pointer_range, hipMemGetAddressRange, (char **, size_t *, const void *))                  \
  X(const char *, error_name, hipGetErrorName, (int))                                              \
  X(const char *, error_text, hipGetErrorString, (int))                                            \
  X(int, take_last_error, hipGetLastError, (void))                                                 \
  X(int, version, hipRuntimeGetVersion, (int *))                                                   \
  X(int, device_count, hipGetDeviceCount, (int *))                                                 \
  X(int, device_name, hipDeviceGetName, (char *, int, int))                                        \
  X(int, device_bus, hipDeviceGetPCIBusId, (char *, int, int))                                     \
  X(int, get_device, hipGetDevice, (int *))                                                        \
  X(int, set_device, hipSetDevice, (int))                                                          \
  X(int, capture_mode, hipThreadExchangeStreamCaptureMode, (int *))                                \
  X(int, stream_create, hipStreamCreateWithFlags, (void **, unsigned))                             \
  X(int, stream_destroy, hipStreamDestroy, (void *))                                               \
  X(int, stream_device, hipStreamGetDevice, (void *, int *))                                       \
  X(int, stream_capturing, hipStreamIsCapturing, (void *, int *))                                  \
  X(int, stream_query, hipStreamQuery, (void *))                                                   \
  X(int, stream_wait, hipStreamSynchronize, (void *))                                              \
  X(int, event_create, hipEventCreateWithFlags, (void **, unsigned))                               \
  X(int, event_destroy, hipEventDestroy, (void *))                                                 \
  X(int, event_record, hipEventRecord, (void *, void *))                                           \
  X(int, event_query, hipEventQuery, (void *))                                                     \
  X(int, event_wait, hipEventSynchronize, (void *))                                                \
  X(int, copy_to_host, hipMemcpyDtoHAsync, (void *, const void *, size_t, void *))                 \
  X(int, copy_from_host, hipMemcpyHtoDAsync, (void *, const void *, size_t, void *))               \
  X(int, copy_within, hipMemcpyDtoDAsync, (void *, const void *, size_t, void *))                  \
  X(int, allocate, hipMalloc, (char **, size_t))                                                   \
  X(int, release, hipFree, (const void *))                                                         \
  X(int, pin, hipHostRegister, (const void *, size_t, unsigned))                                   \
  X(int, unpin, hipHostUnregister, (const void *))                                                 \
  X(int, module_load, hipModuleLoadData, (void **, const void *))                                  \
  X(int, module_unload, hipModuleUnload, (void *))                                                 \
  X(int, module_function, hipModuleGetFunction, (void **, void *, const char *))                   \
  X(int, launch, hipModuleLaunchKernel,                                                            \
    (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *,         \
     void **, void **))                                                                            \
  X(int, ipc_export, hipIpcGetMemHandle, (struct rocm_ipc_handle *, const void *))                 \
  X(int, ipc_open, hipIpcOpenMemHandle, (char **, struct rocm_ipc_handle, unsigned))               \
  X(int, ipc_close, hipIpcCloseMemHandle, (const void *))

/* These are in libhsa-runtime64, on which HIP's library depends. */
#define ROCM_HSA_CALLS(X)                                                                          \
  X(int, hsa_info, hsa_system_get_info, (int, void *))                                             \
  X(int, hsa_error_text, hsa_status_string, (int, const char **))                                  \
  X(int, hsa_pointer, hsa_amd_pointer_info,                                                        \
    (const void *, struct rocm_hsa_pointer *, void *(*)(size_t), uint32_t *, void **))             \
  X(int, hsa_export, hsa_amd_portable_export_dmabuf, (const void *, size_t, int *, uint64_t *))

/* These are in libhiprtc. HIP 6 has them in its own library too. */
#define ROCM_COMPILER_CALLS(X)                                                                     \
  X(const char *, error_text, hiprtcGetErrorString, (int))                                         \
  X(int, create, hiprtcCreateProgram,                                                              \
    (void **, const char *, const char *, int, const char **, const char **))                      \
  X(int, destroy, hiprtcDestroyProgram, (void **))                                                 \
  X(int, compile, hiprtcCompileProgram, (void *, int, const char **))                              \
  X(int, log_size, hiprtcGetProgramLogSize, (void *, size_t *))                                    \
  X(int, log, hiprtcGetProgramLog, (void *, char *))                                               \
  X(int, code_size, hiprtcGetCodeSize, (void *, size_t *))                                         \
  X(int, code, hiprtcGetCode, (void *, char *))

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a type, a name and a parameter list
#define ROCM_FIELD(result, field, symbol, parameters) result(*field) parameters;

#endif
