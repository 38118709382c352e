/* device_check_direct and device_export_dmabuf, for a backend that need not serve the process. */
#ifndef PSLITE_GPU_DIRECT_H
#define PSLITE_GPU_DIRECT_H

#include "gpu/backend.h"

pslite_status gpu_check_direct(const struct gpu_backend *backend, int device, struct error *error);
pslite_status gpu_export_dmabuf(const struct gpu_backend *backend, int device, const void *address,
                                size_t size, int *fd, uint64_t *offset, struct error *error);

#endif
