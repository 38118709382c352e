/* Compiles only if the library's declarations of the CUDA driver agree with the toolkit's. */
#include "gpu/cuda/driver.h"

#if __has_include(<cuda.h>)
#include <cuda.h>

#define SAME_VALUE(ours, value, theirs) _Static_assert((value) == (int)(theirs), #theirs);
DRIVER_CONSTANTS(SAME_VALUE)

#define IS_DECLARED(field, symbol, parameters) _Static_assert(sizeof &(symbol), #symbol);
DRIVER_CALLS(IS_DECLARED)
DRIVER_OPTIONAL_CALLS(IS_DECLARED)

_Static_assert(sizeof(struct device_handle) == sizeof(CUipcMemHandle), "an IPC handle");
_Static_assert(sizeof(uintptr_t) == sizeof(CUdeviceptr), "a pointer on a GPU");
#endif
