/* GPU memory and streams, as a program has them. The driver is the mock in tests/gpu/mock, or
 * with PSLITE_TEST_GPU=real the host's own. Any thread may call; a failure ends the program. */
#ifndef PSLITE_TESTS_GPU_H
#define PSLITE_TESTS_GPU_H

#include "support/harness.h"

enum gpu_kind { GPU_PLAIN, GPU_POOLED, GPU_MAPPED, GPU_MANAGED, GPU_PINNED, GPU_KIND_COUNT };

/* "plain", "pooled", "mapped", "managed" and "pinned". */
extern const char *const gpu_kind_names[GPU_KIND_COUNT];

bool gpu_is_real(void);

/* Whether the library sees the driver as HIP, through tests/gpu/hip. The functions below still use
 * the CUDA calls beneath it, and the mock's controls take the names of those. */
bool gpu_is_hip(void);
#define BY_VENDOR(cuda, hip) (gpu_is_hip() ? (hip) : (cuda))

/* What a message advises for memory that can't be shared. */
#define USE_PLAIN_MEMORY BY_VENDOR("Use cudaMalloc", "Use hipMalloc")

/* The first of the kinds before GPU_PINNED that another process can't map. */
#define GPU_UNSHARED BY_VENDOR(GPU_POOLED, GPU_MAPPED)

/* Loads the driver without initialising it. The calls below do both when they need to. */
void gpu_load(void);

int gpu_count(void);

/* Makes that GPU this thread's. Otherwise it is the first. */
void gpu_use(int device);

struct gpu_memory {
  char *address;
  size_t size;
  enum gpu_kind kind;
  int device;
};

struct gpu_memory gpu_allocate(enum gpu_kind kind, size_t size);
void gpu_free(struct gpu_memory memory);

/* Between any two kinds of memory; it has ended on return, and waits for no other stream. */
void gpu_copy(void *to, const void *from, size_t size);

void gpu_fill(void *address, size_t size, uint64_t seed);
bool gpu_matches(const void *address, size_t size, uint64_t seed);

/* A stream that is stalled until gpu_resume, and will then copy. */
struct gpu_stall {
  void *stream;
  struct gpu_memory word, bytes;
};

/* Its copy writes the pattern to `address`. With `on_default` the stream is the default one. */
struct gpu_stall gpu_fill_later(void *address, size_t size, uint64_t seed, bool on_default);

/* Its copy reads `address` into `bytes`. */
struct gpu_stall gpu_read_later(const void *address, size_t size);

void gpu_resume(struct gpu_stall *stall);

/* Waits for the stream, and frees the rest. */
void gpu_end_stall(struct gpu_stall *stall);

/* ---- Only with the mock ---- */

/* Has a call, named by its symbol, fail with `result` from now on; or, with 0, work again. */
void gpu_fail(const char *call, int result);
unsigned gpu_calls(const char *call);

/* How many host ranges are pinned, and how many of other processes' allocations are mapped. */
int gpu_live_objects(void);

/* Where the host can reach the bytes at a GPU's address; NULL if it is no such address. */
void *gpu_backing(const void *address);

#endif
