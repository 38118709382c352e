/* A mock of the CUDA driver, built as libcuda.so.1, with two GPUs.
 *
 * It is stricter than a GPU, so that a mistake shows every time. The host faults on a GPU's memory.
 * A queued copy happens only when somebody waits for it. A freed address comes back at once. */
#ifndef PSLITE_TESTS_GPU_MOCK_H
#define PSLITE_TESTS_GPU_MOCK_H

#include "gpu/cuda/driver.h"

#include <pthread.h>

#define EXPORT __attribute__((visibility("default")))
#define GPU_COUNT 2

enum {
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_CONTEXT = 201,
  ALREADY_MAPPED = 208,
  INVALID_HANDLE = 400,
  ALREADY_PINNED = 712,
  NOT_PINNED = 713,
  NOT_SUPPORTED = 801
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a name and a parameter list
#define DECLARE_CALL(field, symbol, parameters) EXPORT int symbol parameters;
DRIVER_CALLS(DECLARE_CALL)
DRIVER_OPTIONAL_CALLS(DECLARE_CALL)

#include "support/gpu_calls.h"
PROGRAM_CALLS(DECLARE_CALL)

/* ---- For tests; tests/support/gpu.h describes them ---- */

EXPORT void cuda_mock_fail(const char *call, int result);
EXPORT unsigned cuda_mock_count(const char *call);
EXPORT int cuda_mock_live(void);
EXPORT void *cuda_mock_backing(const void *address);

/* ---- Between its files ---- */

struct context {
  int device;
};

extern struct context contexts[GPU_COUNT];
extern int live_objects; /* pins and mappings of other processes' memory */

/* Takes the one lock, counts the call, and returns the failure that is due. */
int enter(const char *call, bool needs_context);

/* Gives the lock back, and returns `result`. */
int leave(int result);

/* Defines a call as `result`, which is evaluated under the lock unless the call fails first. */
#define CALL(needs_context, result)                                                                \
  int failure = enter(__func__, needs_context);                                                    \
  return leave(failure ? failure : (result))

void pause_unlocked(void);

/* NULL if the thread has none. */
struct context *current(void);

/* Where the bytes of a range on a GPU really are; NULL if it is no such range. */
char *backing_of(uintptr_t address, size_t size);
bool is_pinned(const void *address, size_t size);

/* Queues a call of `function` with a copy of the argument. It will run under the lock. */
int queue_function(void *handle, void (*function)(const void *), const void *argument, size_t size);

/* Runs whatever can run, on every stream. */
void run_streams(void);

#endif
