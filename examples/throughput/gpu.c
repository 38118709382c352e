#include "throughput/gpu.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

static struct {
  int (*init)(unsigned flags);
  int (*error_text)(int result, const char **text);
  int (*retain_context)(void **context, int device);
  int (*push_context)(void *context);
  int (*pop_context)(void **context);
  int (*allocate)(char **address, size_t size);
  int (*allocate_pinned)(char **address, size_t size, unsigned flags);
  int (*copy)(void *to, const void *from, size_t size, void *stream);
  int (*wait)(void *stream);
} cuda;

static void *context;

static bool check(int result, const char *what) {
  const char *text = NULL;
  if (result != 0 && (cuda.error_text(result, &text) != 0 || !text))
    text = "unknown error";
  if (result != 0)
    fprintf(stderr, "%s: %s: %s (CUDA error %d)\n", program_invocation_short_name, what, text,
            result);
  return result == 0;
}

static bool find(void *library, void *function, const char *name) {
  void *address = dlsym(library, name);
  memcpy(function, (const void *)&address, sizeof address);
  return address != NULL;
}

static bool load(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  return library && find(library, (void *)&cuda.init, "cuInit") &&
         find(library, (void *)&cuda.error_text, "cuGetErrorString") &&
         find(library, (void *)&cuda.retain_context, "cuDevicePrimaryCtxRetain") &&
         find(library, (void *)&cuda.push_context, "cuCtxPushCurrent_v2") &&
         find(library, (void *)&cuda.pop_context, "cuCtxPopCurrent_v2") &&
         find(library, (void *)&cuda.allocate, "cuMemAlloc_v2") &&
         find(library, (void *)&cuda.allocate_pinned, "cuMemHostAlloc") &&
         find(library, (void *)&cuda.copy, "cuMemcpyAsync") &&
         find(library, (void *)&cuda.wait, "cuStreamSynchronize");
}

bool gpu_open(void) {
  if (context)
    return true;
  if (!load()) {
    fprintf(stderr,
            "%s: cuda memory needs an NVIDIA GPU, but this host has no CUDA driver "
            "(libcuda.so.1). Use --memory host\n",
            program_invocation_short_name);
    return false;
  }
  const char *what = "cuda memory needs an NVIDIA GPU, but none can be used; see nvidia-smi";
  return check(cuda.init(0), what) && check(cuda.retain_context(&context, 0), what) &&
         check(cuda.push_context(context), what);
}

char *gpu_allocate(size_t size) {
  char *address = NULL;
  check(cuda.allocate(&address, size), "the GPU has no room; lower --size or --inflight");
  return address;
}

char *gpu_allocate_pinned(size_t size) {
  char *address = NULL;
  check(cuda.allocate_pinned(&address, size, 0), "can't pin host memory; lower --size");
  return address;
}

bool gpu_copy(void *to, const void *from, size_t size) {
  const char *what = "a copy with the GPU failed";
  if (!check(cuda.push_context(context), what))
    return false;
  bool copied = check(cuda.copy(to, from, size, NULL), what) && check(cuda.wait(NULL), what);
  void *popped = NULL;
  cuda.pop_context(&popped);
  return copied;
}
