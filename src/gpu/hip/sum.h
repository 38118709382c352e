/* The kernels that sum arrays, as the operations `find_sum_kernel` and `sum` of gpu/backend.h. */
#ifndef PSLITE_GPU_HIP_SUM_H
#define PSLITE_GPU_HIP_SUM_H

#include "gpu/backend.h"

pslite_status hip_find_sum_kernel(int device, pslite_type type, void **kernel, struct error *error);
pslite_status hip_sum(void *stream, void *kernel, const struct gpu_sum_launch *launch,
                      struct error *error);

/* Compiles the kernel of a type for an architecture such as "gfx942". Needs a runtime, but no GPU.
 * ROCm crashes on an architecture that it does not know, so pass one that the runtime has reported.
 * The caller frees `*code`. */
pslite_status hip_compile_sum_kernel(const char *architecture, pslite_type type, char **code,
                                     struct error *error);

#endif
