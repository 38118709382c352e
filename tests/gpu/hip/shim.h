/* A stand-in for libamdhip64.so that maps HIP's calls to those of the CUDA driver. It is built
 * twice: over its own copy of the mock driver, as the mock of HIP, and over NVIDIA's driver.
 *
 * Where HIP differs from CUDA, it follows the sources of ROCm 6.3 (ROCm/clr and ROCm/ROCR-Runtime),
 * and takes the rule for the last error from ROCm 7. Where ROCm would crash or corrupt its state,
 * it aborts. The error codes of HIP and CUDA have the same numbers. */
#ifndef PSLITE_TESTS_GPU_HIP_SHIM_H
#define PSLITE_TESTS_GPU_HIP_SHIM_H

#include "gpu/hip/abi.h"
#include "gpu/mock/mock.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a type, a name and a parameter list
#define DECLARE_ROCM_CALL(result, field, symbol, parameters) EXPORT result symbol parameters;
ROCM_HIP_CALLS(DECLARE_ROCM_CALL)
ROCM_HSA_CALLS(DECLARE_ROCM_CALL)
ROCM_COMPILER_CALLS(DECLARE_ROCM_CALL)

/* Only the programs use these two. */
EXPORT int hipHostMalloc(void **address, size_t size, unsigned flags);
EXPORT int hipMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream);

/* Makes the allocation at `base` look like one that another client of HSA has made. */
EXPORT void hip_mock_disown(const void *base);

/* Starts the runtime, as every call does, and makes the thread's GPU CUDA's current one. */
int begin_call(void);
int end_call(int result);

/* Defines a call as `result`, which is evaluated unless the runtime fails to start. */
#define HIP_CALL(result)                                                                           \
  int failure = begin_call();                                                                      \
  return failure ? failure : end_call(result)

/* Waits for all work on the thread's GPU. */
void wait_for_streams(void);

#endif
