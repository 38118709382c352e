/* Finds the functions of the HIP runtime that the process has. Only src/gpu/hip includes this. */
#ifndef PSLITE_GPU_HIP_RUNTIME_H
#define PSLITE_GPU_HIP_RUNTIME_H

#include "base/error.h"
#include "gpu/hip/abi.h"

#define HIP_FILE_STEM "libamdhip64"

/* Its argument is `hip.lacks`. */
#define HIP_TOO_OLD "the HIP runtime has no %s. Install ROCm 6.0 or later"

struct hip_runtime {
  ROCM_HIP_CALLS(ROCM_FIELD)
  ROCM_HSA_CALLS(ROCM_FIELD)
  void *library;
  /* NULL, or the name of a call that the runtime does not have. In that case only `pointer` is sure
   * to be set. */
  const char *lacks;
};

/* Read-only once hip_adopt_started or hip_load has succeeded. */
extern struct hip_runtime hip;

/* Fills in `hip` if the program has loaded and started a runtime, and returns whether it has. It
 * does not start the runtime, as almost every call of HIP would. */
bool hip_adopt_started(bool has_new_libraries);

/* Loads a runtime unless the program has, and fills in `hip`. */
pslite_status hip_load(struct error *error);

/* Returns PSLITE_OK if `result` is 0, and otherwise PSLITE_SYSTEM with a message that names `call`.
 */
pslite_status hip_check(int result, const char *call, struct error *error);

/* Returns whether `result` is 0. Pass it each result that hip_check does not get: HIP keeps a
 * failure for the thread's next hipGetLastError, where the program would take it for its own. */
bool hip_succeeded(int result);

#endif
