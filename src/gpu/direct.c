/* The GPU's side of GPUDirect RDMA. */
#include "gpu/driver.h"

#include <fcntl.h>
#include <unistd.h>

static bool orders_writes(int device) {
  return driver_attribute(device, DRIVER_WRITE_ORDERING) >= DRIVER_ORDERED_FOR_OWNER;
}

pslite_status device_check_direct(int device, struct error *error) {
  if (orders_writes(device) ||
      (driver_attribute(device, DRIVER_FLUSH_OPTIONS) & DRIVER_FLUSHES_FROM_HOST))
    return PSLITE_OK;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "GPU %d can't make an adapter's writes visible to its kernels. GPUDirect needs a "
              "data-centre or workstation GPU",
              device);
}

/* Mapped and pooled memory refuse the attribute, and are safe without it: every transfer waits for
 * the stream that made its data. */
void device_expose(const struct device_buffer *buffer) {
  struct visit visit;
  struct error ignored = {0};
  if (driver_enter(buffer->device, &visit, &ignored) != PSLITE_OK)
    return;
  unsigned on = 1;
  driver.pointer_set(&on, DRIVER_POINTER_SYNC_MEMOPS, (uintptr_t)buffer->base);
  driver_leave(&visit);
}

pslite_status device_export_dmabuf(int device, const void *address, size_t size, int *fd,
                                   struct error *error) {
  if (!driver.range_handle || !driver_attribute(device, DRIVER_HAS_DMABUF))
    return FAIL(error, PSLITE_UNAVAILABLE, "the driver of GPU %d exports no dma-buf", device);
  struct visit visit;
  pslite_status status = driver_enter(device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status = driver_check(driver.range_handle(fd, (uintptr_t)address, size, DRIVER_HANDLE_DMABUF, 0),
                        "cuMemGetHandleForAddressRange", error);
  driver_leave(&visit);
  if (status == PSLITE_OK)
    fcntl(*fd, F_SETFD, FD_CLOEXEC);
  return status;
}

bool device_has_peer_memory(void) {
  return access("/sys/module/nvidia_peermem", F_OK) == 0 ||
         access("/sys/module/nv_peer_mem", F_OK) == 0;
}

pslite_status device_flush_direct(int device, struct error *error) {
  if (orders_writes(device))
    return PSLITE_OK;
  struct visit visit;
  pslite_status status = driver_enter(device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status = driver_check(driver.flush_rdma(DRIVER_FLUSH_CURRENT_CONTEXT, DRIVER_FLUSH_TO_OWNER),
                        "cuFlushGPUDirectRDMAWrites", error);
  driver_leave(&visit);
  return status;
}
