/* Compiles kernels with hiprtc, which is loaded only when it is first needed. */
#ifndef PSLITE_GPU_HIP_COMPILER_H
#define PSLITE_GPU_HIP_COMPILER_H

#include "base/error.h"

/* Makes a code object for hipModuleLoadData. The caller frees `*code`. */
pslite_status hip_compile(const char *source, const char **options, size_t option_count,
                          char **code, struct error *error);

#endif
