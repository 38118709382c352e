/* The kernels that sum arrays, as the operations `find_sum_kernel` and `sum` of gpu/backend.h. */
#ifndef PSLITE_GPU_CUDA_SUM_H
#define PSLITE_GPU_CUDA_SUM_H

#include "gpu/backend.h"

pslite_status cuda_find_sum_kernel(int device, pslite_type type, void **kernel,
                                   struct error *error);
pslite_status cuda_sum(void *stream, void *kernel, const struct gpu_sum_launch *launch,
                       struct error *error);

#endif
