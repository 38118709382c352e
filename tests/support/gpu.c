#include "support/gpu.h"

#include "support/gpu_calls.h"
#include "support/pattern.h"

#include <dlfcn.h>
#include <unistd.h>

#define MOST_GPUS 16
#define GRANULE (2 * MIB)

#define SHARED_CALLS(X)                                                                            \
  X(init, cuInit, (unsigned))                                                                      \
  X(count, cuDeviceGetCount, (int *))                                                              \
  X(context_retain, cuDevicePrimaryCtxRetain, (void **, int))                                      \
  X(context_push, cuCtxPushCurrent_v2, (void *))                                                   \
  X(context_pop, cuCtxPopCurrent_v2, (void **))                                                    \
  X(stream_create, cuStreamCreate, (void **, unsigned))                                            \
  X(stream_destroy, cuStreamDestroy_v2, (void *))                                                  \
  X(stream_wait, cuStreamSynchronize, (void *))                                                    \
  X(allocate, cuMemAlloc_v2, (uintptr_t *, size_t))                                                \
  X(release, cuMemFree_v2, (uintptr_t))

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a name and a parameter list
#define FIELD(field, symbol, parameters) int(*field) parameters;
static struct {
  SHARED_CALLS(FIELD)
  PROGRAM_CALLS(FIELD)
} cuda;

const char *const gpu_kind_names[GPU_KIND_COUNT] = {"plain", "pooled", "mapped", "managed",
                                                    "pinned"};

static int (*hip_set_device)(int), (*hip_get_device)(int *);
static void *library;
static int count;
static void *contexts[MOST_GPUS], *streams[MOST_GPUS];
static _Thread_local int chosen;

#define must(call) check(call, #call)

static void check(int result, const char *call) {
  if (result == 0)
    return;
  fprintf(stderr, "the test's %s gave %d\n", call, result);
  _exit(1);
}

bool gpu_is_real(void) {
  const char *gpu = getenv("PSLITE_TEST_GPU");
  return gpu && strcmp(gpu, "real") == 0;
}

bool gpu_is_hip(void) {
  const char *vendor = getenv("PSLITE_TEST_VENDOR");
  return vendor && strcmp(vendor, "hip") == 0;
}

static void find(void *pointer, const char *symbol) {
  void *address = dlsym(library, symbol);
  check(!address, symbol);
  memcpy(pointer, (const void *)&address, sizeof address);
}

static void load(void) {
  library = dlopen(gpu_is_real() ? BY_VENDOR("libcuda.so.1", "libamdhip64.so")
                                 : BY_VENDOR(CUDA_MOCK, HIP_MOCK),
                   RTLD_NOW);
  check(!library, "dlopen of the driver");
#define FIND(field, symbol, parameters) find((void *)&cuda.field, #symbol);
  SHARED_CALLS(FIND)
  PROGRAM_CALLS(FIND)
  if (!gpu_is_hip())
    return;
  find((void *)&hip_set_device, "hipSetDevice");
  find((void *)&hip_get_device, "hipGetDevice");
  find((void *)&cuda.stream_create, "hipStreamCreateWithFlags");
  find((void *)&cuda.stream_destroy, "hipStreamDestroy");
}

void gpu_load(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load);
}

static void leave(void) {
  void *context = NULL;
  must(cuda.context_pop(&context));
}

/* The GPU's context must be current. */
static void *create_stream(int device) {
  void *stream = NULL;
  int earlier = 0;
  if (gpu_is_hip())
    must(hip_get_device(&earlier) || hip_set_device(device));
  must(cuda.stream_create(&stream, 1));
  if (gpu_is_hip())
    must(hip_set_device(earlier));
  return stream;
}

static void start(void) {
  gpu_load();
  must(cuda.init(0));
  must(cuda.count(&count));
  count = count < 2 ? count : 2;
  for (int device = 0; device < count; device++) {
    must(cuda.context_retain(&contexts[device], device));
    must(cuda.context_push(contexts[device]));
    streams[device] = create_stream(device);
    leave();
  }
}

int gpu_count(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start);
  return count;
}

/* No context stays current, so the library must find its own. */
static void enter(int device) {
  check(device >= gpu_count(), "choice of a GPU");
  must(cuda.context_push(contexts[device]));
}

void gpu_use(int device) {
  chosen = device;
}

static size_t whole_granules(size_t size) {
  return (size + GRANULE - 1) / GRANULE * GRANULE;
}

/* Each granule is an allocation of its own, as in PyTorch's expandable segments. */
static uintptr_t map(size_t size) {
  struct mapping_location location = {1, chosen};
  struct mapping_properties properties = {.type = 1, .location = location};
  uintptr_t address = 0;
  must(cuda.reserve(&address, size, 0, 0, 0));
  for (size_t offset = 0; offset < size; offset += GRANULE) {
    uint64_t handle = 0;
    must(cuda.create(&handle, GRANULE, &properties, 0));
    must(cuda.map(address + offset, GRANULE, 0, handle, 0));
    must(cuda.destroy(handle));
  }
  must(cuda.allow(address, size, &(struct mapping_access){location, 3}, 1));
  return address;
}

struct gpu_memory gpu_allocate(enum gpu_kind kind, size_t size) {
  enter(chosen);
  size = size ? size : 1;
  if (kind == GPU_POOLED && gpu_is_hip())
    kind = GPU_PLAIN; /* HIP's pools hand out ordinary allocations */
  uintptr_t address = 0;
  if (kind == GPU_PLAIN) {
    must(cuda.allocate(&address, size));
  } else if (kind == GPU_POOLED) {
    must(cuda.allocate_pooled(&address, size, streams[chosen]));
    must(cuda.stream_wait(streams[chosen]));
  } else if (kind == GPU_MAPPED) {
    address = map(whole_granules(size));
  } else if (kind == GPU_MANAGED) {
    must(cuda.allocate_managed(&address, size, 1));
  } else {
    void *host = NULL;
    must(cuda.allocate_pinned(&host, size, 3));
    address = (uintptr_t)host;
  }
  leave();
  return (struct gpu_memory){(char *)address, size, kind, chosen};
}

void gpu_free(struct gpu_memory memory) {
  if (!memory.address)
    return;
  enter(memory.device);
  uintptr_t address = (uintptr_t)memory.address;
  if (memory.kind == GPU_POOLED) {
    must(cuda.release_pooled(address, streams[memory.device]));
  } else if (memory.kind == GPU_MAPPED) {
    for (size_t offset = 0; offset < memory.size; offset += GRANULE)
      must(cuda.unmap(address + offset, GRANULE));
    must(cuda.unreserve(address, whole_granules(memory.size)));
  } else if (memory.kind == GPU_PINNED) {
    must(cuda.release_pinned(memory.address));
  } else {
    must(cuda.release(address));
  }
  leave();
}

void gpu_copy(void *to, const void *from, size_t size) {
  if (!size)
    return;
  enter(chosen);
  must(cuda.copy((uintptr_t)to, (uintptr_t)from, size, streams[chosen]));
  must(cuda.stream_wait(streams[chosen]));
  leave();
}

void gpu_fill(void *address, size_t size, uint64_t seed) {
  void *bytes = must_allocate(size);
  pattern_fill(bytes, size, seed);
  gpu_copy(address, bytes, size);
  free(bytes);
}

bool gpu_matches(const void *address, size_t size, uint64_t seed) {
  void *bytes = must_allocate(size);
  gpu_copy(bytes, address, size);
  bool matches = pattern_matches(bytes, size, seed);
  free(bytes);
  return matches;
}

/* ---- Stalled streams ---- */

static atomic_uint *word_of(const struct gpu_stall *stall) {
  return (atomic_uint *)(void *)stall->word.address;
}

/* The bytes are on the GPU, since a copy from host to host would block. */
static struct gpu_stall prepare(size_t size) {
  struct gpu_stall stall = {.word = gpu_allocate(GPU_PINNED, sizeof(atomic_uint)),
                            .bytes = gpu_allocate(GPU_PLAIN, size)};
  *word_of(&stall) = 0;
  return stall;
}

static void stall_and_copy(struct gpu_stall *stall, void *to, const void *from, bool on_default) {
  enter(chosen);
  if (!on_default)
    stall->stream = create_stream(chosen);
  must(cuda.wait_for_value(stall->stream, (uintptr_t)stall->word.address, 1, 0));
  must(cuda.copy((uintptr_t)to, (uintptr_t)from, stall->bytes.size, stall->stream));
  leave();
}

struct gpu_stall gpu_fill_later(void *address, size_t size, uint64_t seed, bool on_default) {
  struct gpu_stall stall = prepare(size);
  gpu_fill(stall.bytes.address, size, seed);
  stall_and_copy(&stall, address, stall.bytes.address, on_default);
  return stall;
}

struct gpu_stall gpu_read_later(const void *address, size_t size) {
  struct gpu_stall stall = prepare(size);
  stall_and_copy(&stall, stall.bytes.address, address, false);
  return stall;
}

void gpu_resume(struct gpu_stall *stall) {
  *word_of(stall) = 1;
}

void gpu_end_stall(struct gpu_stall *stall) {
  gpu_resume(stall);
  enter(stall->word.device);
  must(cuda.stream_wait(stall->stream));
  if (stall->stream)
    must(cuda.stream_destroy(stall->stream));
  leave();
  gpu_free(stall->word);
  gpu_free(stall->bytes);
}

/* ---- The mock ---- */

static void find_control(void *pointer, const char *symbol) {
  gpu_load();
  find(pointer, symbol);
}

void gpu_fail(const char *call, int result) {
  void (*control)(const char *, int) = NULL;
  find_control((void *)&control, "cuda_mock_fail");
  control(call, result);
}

unsigned gpu_calls(const char *call) {
  unsigned (*control)(const char *) = NULL;
  find_control((void *)&control, "cuda_mock_count");
  return control(call);
}

int gpu_live_objects(void) {
  int (*control)(void) = NULL;
  find_control((void *)&control, "cuda_mock_live");
  return control();
}

void *gpu_backing(const void *address) {
  void *(*control)(const void *) = NULL;
  find_control((void *)&control, "cuda_mock_backing");
  return control(address);
}
