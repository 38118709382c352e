/* The GPU's side of GPUDirect RDMA, in which a network adapter reads and writes GPU memory. */
#include "gpu/direct.h"

#include "gpu/vendor.h"

#include <fcntl.h>

pslite_status gpu_check_direct(const struct gpu_backend *backend, int device, struct error *error) {
  if (backend->orders_direct_writes(device) || backend->can_flush_direct_writes(device))
    return PSLITE_OK;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "GPU %d can't make an adapter's writes visible to its kernels. GPUDirect needs a "
              "data-centre or workstation GPU",
              device);
}

pslite_status device_check_direct(int device, struct error *error) {
  return gpu_check_direct(gpu_backend(), device, error);
}

void device_prepare_direct(const struct device_buffer *buffer) {
  struct gpu_scope scope;
  struct error ignored = {0};
  if (!gpu_backend()->prepare_direct ||
      gpu_backend()->enter(buffer->device, NULL, &scope, &ignored) != PSLITE_OK)
    return;
  gpu_backend()->prepare_direct(buffer->base);
  gpu_backend()->leave(&scope);
}

pslite_status gpu_export_dmabuf(const struct gpu_backend *backend, int device, const void *address,
                                size_t size, int *fd, uint64_t *offset, struct error *error) {
  if (!backend->can_export_dmabuf(device))
    return FAIL(error, PSLITE_UNAVAILABLE, "the driver of GPU %d exports no dma-buf", device);
  struct gpu_scope scope;
  pslite_status status = backend->enter(device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = backend->export_dmabuf(address, size, fd, offset, error);
  backend->leave(&scope);
  if (status == PSLITE_OK)
    fcntl(*fd, F_SETFD, FD_CLOEXEC);
  return status;
}

pslite_status device_export_dmabuf(int device, const void *address, size_t size, int *fd,
                                   uint64_t *offset, struct error *error) {
  return gpu_export_dmabuf(gpu_backend(), device, address, size, fd, offset, error);
}

pslite_status device_flush_direct(int device, struct error *error) {
  if (gpu_backend()->orders_direct_writes(device))
    return PSLITE_OK;
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->flush_direct_writes(error);
  gpu_backend()->leave(&scope);
  return status;
}
