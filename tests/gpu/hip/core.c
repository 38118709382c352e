/* The stand-in's start, errors, GPUs and kernels. */
#include "gpu/hip/shim.h"

#include <unistd.h>

#define MOST_GPUS 16

static atomic_bool is_started;
static int start_failure, gpu_count;
static void *primary_contexts[MOST_GPUS];
static _Thread_local int current_device, last_error;

static void start(void) {
  is_started = true;
  start_failure = cuInit(0) != 0 || cuDeviceGetCount(&gpu_count) != 0 ? ROCM_NO_DEVICE : 0;
  for (int device = 0; device < gpu_count && device < MOST_GPUS; device++)
    cuDevicePrimaryCtxRetain(&primary_contexts[device], device);
  usleep(30000); /* a real runtime takes far longer, even if CUDA has started already */
}

int begin_call(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  return start_failure ? start_failure : cuCtxPushCurrent_v2(primary_contexts[current_device]);
}

int end_call(int result) {
  void *context = NULL;
  cuCtxPopCurrent_v2(&context);
  if (result != 0 && result != ROCM_NOT_READY)
    last_error = result;
  return result;
}

int hsa_system_get_info(int attribute, void *value) {
  if (!is_started)
    return ROCM_HSA_NOT_STARTED;
  *(uint16_t *)value = attribute == ROCM_HSA_VERSION;
  return 0;
}

int hsa_status_string(int status, const char **text) {
  *text = status ? "HSA_STATUS_ERROR: A generic error has occurred." : "HSA_STATUS_SUCCESS";
  return 0;
}

int hipGetLastError(void) {
  int result = last_error;
  last_error = 0;
  return result;
}

const char *hipGetErrorName(int result) {
  return result == ROCM_NO_DEVICE ? "hipErrorNoDevice" : "hipErrorOfTheShim";
}

const char *hipGetErrorString(int result) {
  const char *text = "unknown error";
  cuGetErrorString(result, &text);
  return text;
}

int hipRuntimeGetVersion(int *version) {
  HIP_CALL((*version = 60342134, 0));
}

int hipGetDeviceCount(int *count) {
  HIP_CALL((*count = gpu_count, 0));
}

int hipGetDevice(int *device) {
  HIP_CALL((*device = current_device, 0));
}

int hipSetDevice(int device) {
  HIP_CALL(device < 0 || device >= gpu_count ? ROCM_INVALID_DEVICE : (current_device = device, 0));
}

int hipDeviceGetName(char *name, int capacity, int device) {
  HIP_CALL(cuDeviceGetName(name, capacity, device));
}

int hipDeviceGetPCIBusId(char *bus, int capacity, int device) {
  HIP_CALL(cuDeviceGetPCIBusId(bus, capacity, device));
}

int hipGetDevicePropertiesR0600(struct rocm_properties *properties, int device) {
  *properties = (struct rocm_properties){.architecture = "gfx942:sramecc+:xnack-"};
  HIP_CALL(device < gpu_count ? 0 : ROCM_INVALID_DEVICE);
}

int hipThreadExchangeStreamCaptureMode(int *mode) {
  HIP_CALL(cuThreadExchangeStreamCaptureMode(mode));
}

int hipModuleLoadData(void **module, const void *code) {
  HIP_CALL(cuModuleLoadData(module, code));
}

int hipModuleUnload(void *module) {
  HIP_CALL(cuModuleUnload(module));
}

int hipModuleGetFunction(void **kernel, void *module, const char *name) {
  HIP_CALL(cuModuleGetFunction(kernel, module, name));
}

int hipModuleLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z,
                          unsigned shared_size, void *stream, void **parameters, void **extra) {
  HIP_CALL(cuLaunchKernel(kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_size,
                          stream, parameters, extra));
}
