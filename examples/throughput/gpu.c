#include "throughput/gpu.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#define HIP_COPY_DEFAULT 4 /* hipMemcpyDefault: the addresses tell the direction */

static struct {
  int (*init)(unsigned flags);
  int (*error_text)(int result, const char **text);
  int (*retain_context)(void **context, int device);
  int (*push_context)(void *context);
  int (*pop_context)(void **context);
  int (*copy)(void *to, const void *from, size_t size, void *stream);
} cuda;

static struct {
  int (*count_gpus)(int *count);
  const char *(*error_text)(int result);
  int (*copy)(void *to, const void *from, size_t size, int kind, void *stream);
} hip;

/* These have the same parameters in CUDA and in HIP. */
static struct {
  int (*allocate)(char **address, size_t size);
  int (*allocate_pinned)(char **address, size_t size, unsigned flags);
  int (*wait)(void *stream);
} common;

static enum platform { NO_PLATFORM, CUDA, HIP } platform; /* that was loaded last */
static bool is_open;
static void *context;

static bool check(int result, const char *what) {
  if (result == 0)
    return true;
  const char *text = NULL;
  if (platform == HIP)
    text = hip.error_text(result);
  else
    cuda.error_text(result, &text);
  fprintf(stderr, "%s: %s: %s (%s error %d)\n", program_invocation_short_name, what,
          text ? text : "unknown error", platform == HIP ? "HIP" : "CUDA", result);
  return false;
}

static bool find(void *library, void *function, const char *name) {
  void *address = dlsym(library, name);
  memcpy(function, (const void *)&address, sizeof address);
  return address != NULL;
}

static bool load_cuda(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  return library && find(library, (void *)&cuda.init, "cuInit") &&
         find(library, (void *)&cuda.error_text, "cuGetErrorString") &&
         find(library, (void *)&cuda.retain_context, "cuDevicePrimaryCtxRetain") &&
         find(library, (void *)&cuda.push_context, "cuCtxPushCurrent_v2") &&
         find(library, (void *)&cuda.pop_context, "cuCtxPopCurrent_v2") &&
         find(library, (void *)&cuda.copy, "cuMemcpyAsync") &&
         find(library, (void *)&common.allocate, "cuMemAlloc_v2") &&
         find(library, (void *)&common.allocate_pinned, "cuMemHostAlloc") &&
         find(library, (void *)&common.wait, "cuStreamSynchronize");
}

static bool load_hip(void) {
  static const char *const files[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                      "/opt/rocm/lib/libamdhip64.so"};
  void *library = NULL;
  for (size_t i = 0; !library && i < sizeof files / sizeof files[0]; i++)
    library = dlopen(files[i], RTLD_NOW);
  return library && find(library, (void *)&hip.count_gpus, "hipGetDeviceCount") &&
         find(library, (void *)&hip.error_text, "hipGetErrorString") &&
         find(library, (void *)&hip.copy, "hipMemcpyAsync") &&
         find(library, (void *)&common.allocate, "hipMalloc") &&
         find(library, (void *)&common.allocate_pinned, "hipHostMalloc") &&
         find(library, (void *)&common.wait, "hipStreamSynchronize");
}

static int start_cuda(void) {
  platform = CUDA;
  int result = cuda.init(0);
  if (result == 0)
    result = cuda.retain_context(&context, 0);
  return result == 0 ? cuda.push_context(context) : result;
}

/* Every thread begins with the first GPU as its current one. */
static int start_hip(void) {
  platform = HIP;
  int count = 0;
  return hip.count_gpus(&count);
}

bool gpu_open(void) {
  if (is_open)
    return true;
  int result = load_cuda() ? start_cuda() : -1;
  if (result != 0 && load_hip())
    result = start_hip();
  if (platform == NO_PLATFORM)
    fprintf(stderr,
            "%s: cuda memory needs a GPU, but this host has neither a CUDA driver (libcuda.so.1) "
            "nor a HIP runtime (libamdhip64.so). Use --memory host\n",
            program_invocation_short_name);
  else
    is_open = check(result, "cuda memory needs a GPU, but none can be used; see pslite doctor");
  return is_open;
}

char *gpu_allocate(size_t size) {
  char *address = NULL;
  check(common.allocate(&address, size), "the GPU has no room; lower --size or --inflight");
  return address;
}

char *gpu_allocate_pinned(size_t size) {
  char *address = NULL;
  check(common.allocate_pinned(&address, size, 0), "can't pin host memory; lower --size");
  return address;
}

bool gpu_copy(void *to, const void *from, size_t size) {
  const char *what = "a copy with the GPU failed";
  if (platform == HIP)
    return check(hip.copy(to, from, size, HIP_COPY_DEFAULT, NULL), what) &&
           check(common.wait(NULL), what);
  if (!check(cuda.push_context(context), what))
    return false;
  bool copied = check(cuda.copy(to, from, size, NULL), what) && check(common.wait(NULL), what);
  void *popped = NULL;
  cuda.pop_context(&popped);
  return copied;
}
