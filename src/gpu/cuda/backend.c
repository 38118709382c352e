/* The operations of gpu/backend.h, as calls of the CUDA driver. */
#include "gpu/backend.h"

#include "gpu/cuda/driver.h"
#include "gpu/cuda/sum.h"

#include <stdio.h>
#include <unistd.h>

static const struct device_terms terms = {
    .platform = "CUDA",
    .vendor = "NVIDIA",
    .pci_vendor = 0x10de,
    .kinds = {[DEVICE_NONE] = "host memory",
              [DEVICE_PLAIN] = "cudaMalloc memory",
              [DEVICE_POOLED] = "cudaMallocAsync memory",
              [DEVICE_MAPPED] = "memory mapped with cuMemMap (PyTorch's expandable segments)",
              [DEVICE_MANAGED] = "managed memory"},
    .allocator = "cudaMalloc",
    .visible_devices = "CUDA_VISIBLE_DEVICES",
    .peer_access_check = "nvidia-smi topo -p2p r",
    .peermem = "nvidia-peermem",
    .allocation_fix = "See nvidia-smi for the GPU's free memory and compute mode.",
    .dmabuf_fix = "dma-buf needs NVIDIA's open kernel modules, CUDA 11.7, Linux 5.12, rdma-core 34 "
                  "and an adapter that supports it.",
    .peermem_fix = "To load nvidia-peermem, which needs MLNX_OFED: modprobe nvidia-peermem",
    .bus_window_fix = "If the GPU's BAR1 is full (nvidia-smi -q -d MEMORY), use smaller "
                      "allocations, or enable Resizable BAR"};

/* ---- The driver, its GPUs and their contexts ---- */

static pslite_status start_driver(char *name, size_t capacity, int *gpu_count,
                                  struct error *error) {
  pslite_status status = driver_load(error);
  if (status != PSLITE_OK)
    return status;
  status = driver_check(driver.init(0), "cuInit", error);
  if (status == PSLITE_OK)
    status = driver_check(driver.device_count(gpu_count), "cuDeviceGetCount", error);
  if (status != PSLITE_OK)
    return FAIL(error, status, "%s. Check nvidia-smi and CUDA_VISIBLE_DEVICES.", error->text);
  int version = 0;
  driver.version(&version);
  snprintf(name, capacity, "CUDA %d.%d", version / 1000, version % 1000 / 10);
  return PSLITE_OK;
}

static void describe(int device, char *name, size_t capacity, char bus[DEVICE_BUS_CAPACITY]) {
  int handle = 0;
  if (driver.device_get(&handle, device) != 0)
    return;
  driver.device_name(name, (int)capacity, handle);
  driver.device_bus(bus, DEVICE_BUS_CAPACITY, handle);
}

static bool current_bus(char bus[DEVICE_BUS_CAPACITY]) {
  int handle = 0;
  return !driver.lacks && driver.context_device(&handle) == 0 &&
         driver.device_bus(bus, DEVICE_BUS_CAPACITY, handle) == 0;
}

static bool is_in_primary_context(const struct device_buffer *buffer) {
  void *primary = NULL;
  struct error ignored;
  return driver_primary_context(buffer->device, &primary, &ignored) == PSLITE_OK &&
         buffer->context == primary;
}

static pslite_status enter(int device, void *context, struct gpu_scope *scope,
                           struct error *error) {
  pslite_status status = context ? PSLITE_OK : driver_primary_context(device, &context, error);
  if (status == PSLITE_OK)
    status = driver_check(driver.context_push(context), "cuCtxPushCurrent", error);
  scope->capture_mode = DRIVER_CAPTURE_RELAXED;
  if (status == PSLITE_OK)
    driver.capture_mode(&scope->capture_mode);
  return status;
}

static void leave(struct gpu_scope *scope) {
  void *context = NULL;
  driver.capture_mode(&scope->capture_mode);
  driver.context_pop(&context);
}

/* ---- Memory ---- */

/* The driver may write one byte or four for a flag, so each flag has four bytes that start as 0. */
struct attributes {
  unsigned type, is_managed, has_ipc;
  int device;
  void *context, *pool;
  uintptr_t base;
  size_t size;
  unsigned long long id;
};

static int read_attributes(const void *address, struct attributes *found) {
  static const int names[] = {
      DRIVER_POINTER_TYPE,   DRIVER_POINTER_IS_MANAGED, DRIVER_POINTER_HAS_IPC,
      DRIVER_POINTER_DEVICE, DRIVER_POINTER_CONTEXT,    DRIVER_POINTER_POOL,
      DRIVER_POINTER_BASE,   DRIVER_POINTER_SIZE,       DRIVER_POINTER_ID};
  *found = (struct attributes){0};
  void *values[] = {&found->type,
                    &found->is_managed,
                    &found->has_ipc,
                    &found->device,
                    (void *)&found->context,
                    (void *)&found->pool,
                    &found->base,
                    &found->size,
                    &found->id};
  return driver.pointer_attributes(driver.lacks ? 1 : COUNT_OF(names), names, values,
                                   (uintptr_t)address);
}

static enum device_kind kind_of(const struct attributes *found) {
  if (found->is_managed)
    return DEVICE_MANAGED;
  if (found->type != DRIVER_TYPE_DEVICE)
    return DEVICE_NONE;
  return found->pool ? DEVICE_POOLED : found->has_ipc ? DEVICE_PLAIN : DEVICE_MAPPED;
}

static pslite_status locate(const void *address, struct device_buffer *buffer,
                            struct error *error) {
  buffer->kind = DEVICE_NONE;
  struct attributes found;
  int result = read_attributes(address, &found);
  /* With these results the process cannot have allocated anything on a GPU. */
  if (result == DRIVER_NOT_INITIALIZED || result == DRIVER_IS_STUB || result == DRIVER_NO_DEVICE)
    return PSLITE_OK;
  if (result != 0 || kind_of(&found) == DEVICE_NONE)
    return driver_check(result, "cuPointerGetAttributes", error);
  if (driver.lacks)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "%p is on a GPU, but the CUDA driver has no %s. Install one for CUDA 11.4 or later",
                address, driver.lacks);
  *buffer = (struct device_buffer){kind_of(&found),    found.device, found.context,
                                   (char *)found.base, found.size,   found.id};
  return PSLITE_OK;
}

static pslite_status allocate(size_t size, char **address, struct error *error) {
  uintptr_t pointer = 0;
  int result = driver.allocate(&pointer, size);
  *address = (char *)pointer;
  return driver_check(result, "cuMemAlloc", error);
}

static void release(const char *address) {
  driver.release((uintptr_t)address);
}

static pslite_status pin(const void *address, size_t size, bool read_only, struct error *error) {
  unsigned flags = DRIVER_PIN_PORTABLE | (read_only ? DRIVER_PIN_READ_ONLY : 0);
  return driver_check(driver.pin((void *)address, size, flags), "cuMemHostRegister", error);
}

static void unpin(const void *address) {
  driver.unpin((void *)address);
}

/* ---- Streams and events ---- */

static pslite_status stream_context(const struct device_buffer *buffer, void *stream,
                                    void **context, struct error *error) {
  if (driver.lacks)
    return FAIL(error, PSLITE_INVALID,
                "`stream` is set, but this process has no working CUDA driver");
  if (!gpu_is_default_stream(stream))
    return driver_check(driver.stream_context(stream, context), "cuStreamGetCtx of `stream`",
                        error);
  if (buffer->kind == DEVICE_NONE)
    return driver.context_current(context) == 0 && *context
               ? PSLITE_OK
               : FAIL(error, PSLITE_INVALID,
                      "`stream` is a default stream, but this thread has no "
                      "current GPU. Call cudaSetDevice first");
  *context = buffer->context;
  return *context ? PSLITE_OK : driver_primary_context(buffer->device, context, error);
}

static pslite_status stream_create(void **stream, struct error *error) {
  return driver_check(driver.stream_create(stream, DRIVER_STREAM_NON_BLOCKING), "cuStreamCreate",
                      error);
}

static void stream_destroy(void *stream) {
  driver.stream_destroy(stream);
}

static pslite_status stream_is_capturing(void *stream, bool *is_capturing, struct error *error) {
  int capture = 0;
  int result = driver.stream_capturing(stream, &capture);
  *is_capturing = capture != 0;
  return driver_check(result, "cuStreamIsCapturing", error);
}

static pslite_status check_query(int result, const char *call, struct error *error) {
  return result == DRIVER_NOT_READY ? PSLITE_PENDING : driver_check(result, call, error);
}

static pslite_status stream_test(void *stream, struct error *error) {
  return check_query(driver.stream_query(stream), "cuStreamQuery", error);
}

static pslite_status stream_wait(void *stream, struct error *error) {
  return driver_check(driver.stream_wait(stream), "cuStreamSynchronize", error);
}

static pslite_status event_create(void **event, struct error *error) {
  return driver_check(driver.event_create(event, DRIVER_EVENT_UNTIMED), "cuEventCreate", error);
}

static void event_destroy(void *event) {
  driver.event_destroy(event);
}

static pslite_status event_record(void *event, void *stream, struct error *error) {
  return driver_check(driver.event_record(event, stream), "cuEventRecord", error);
}

static pslite_status event_test(void *event, struct error *error) {
  return check_query(driver.event_query(event), "cuEventQuery", error);
}

static pslite_status event_wait(void *event, struct error *error) {
  return driver_check(driver.event_wait(event), "cuEventSynchronize", error);
}

static pslite_status copy(void *stream, enum device_direction direction, void *to, const void *from,
                          size_t size, struct error *error) {
  if (direction == DEVICE_TO_HOST)
    return driver_check(driver.copy_to_host(to, (uintptr_t)from, size, stream), "cuMemcpyDtoHAsync",
                        error);
  if (direction == DEVICE_FROM_HOST)
    return driver_check(driver.copy_from_host((uintptr_t)to, from, size, stream),
                        "cuMemcpyHtoDAsync", error);
  return driver_check(driver.copy_within((uintptr_t)to, (uintptr_t)from, size, stream),
                      "cuMemcpyDtoDAsync", error);
}

/* ---- Sharing between processes ---- */

static pslite_status ipc_export(const char *base, struct device_handle *handle,
                                struct error *error) {
  return driver_check(driver.ipc_export(handle, (uintptr_t)base), "cuIpcGetMemHandle", error);
}

static pslite_status ipc_open(const struct device_handle *handle, char **address,
                              struct error *error) {
  uintptr_t pointer = 0;
  int result = driver.ipc_open(&pointer, *handle, DRIVER_IPC_ENABLES_PEERS);
  *address = (char *)pointer;
  return driver_check(result, "cuIpcOpenMemHandle", error);
}

static void ipc_close(const char *address) {
  driver.ipc_close((uintptr_t)address);
}

/* ---- GPUDirect RDMA ---- */

static bool has_peer_memory(void) {
  return access("/sys/module/nvidia_peermem", F_OK) == 0 ||
         access("/sys/module/nv_peer_mem", F_OK) == 0;
}

static bool orders_direct_writes(int device) {
  return driver_attribute(device, DRIVER_WRITE_ORDERING) >= DRIVER_ORDERED_FOR_OWNER;
}

static bool can_flush_direct_writes(int device) {
  return driver_attribute(device, DRIVER_FLUSH_OPTIONS) & DRIVER_FLUSHES_FROM_HOST;
}

static bool can_export_dmabuf(int device) {
  return driver.range_handle && driver_attribute(device, DRIVER_HAS_DMABUF);
}

/* Mapped and pooled memory refuse this attribute. They are safe without it, because every transfer
 * waits for the stream that made its data. */
static void prepare_direct(const char *base) {
  unsigned on = 1;
  driver.pointer_set(&on, DRIVER_POINTER_SYNC_MEMOPS, (uintptr_t)base);
}

static pslite_status export_dmabuf(const void *address, size_t size, int *fd, uint64_t *offset,
                                   struct error *error) {
  *offset = 0;
  return driver_check(driver.range_handle(fd, (uintptr_t)address, size, DRIVER_HANDLE_DMABUF, 0),
                      "cuMemGetHandleForAddressRange", error);
}

static pslite_status flush_direct_writes(struct error *error) {
  return driver_check(driver.flush_rdma(DRIVER_FLUSH_CURRENT_CONTEXT, DRIVER_FLUSH_TO_OWNER),
                      "cuFlushGPUDirectRDMAWrites", error);
}

const struct gpu_backend cuda_backend = {
    .terms = &terms,
    .adopt_driver = driver_adopt_loaded,
    .start_driver = start_driver,
    .has_peer_memory = has_peer_memory,
    .describe = describe,
    .current_bus = current_bus,
    .locate = locate,
    .stream_context = stream_context,
    .is_in_primary_context = is_in_primary_context,
    .stream_destroy = stream_destroy,
    .event_destroy = event_destroy,
    .orders_direct_writes = orders_direct_writes,
    .can_flush_direct_writes = can_flush_direct_writes,
    .can_export_dmabuf = can_export_dmabuf,
    .enter = enter,
    .leave = leave,
    .allocate = allocate,
    .release = release,
    .pin = pin,
    .unpin = unpin,
    .stream_create = stream_create,
    .stream_is_capturing = stream_is_capturing,
    .stream_test = stream_test,
    .event_test = event_test,
    .stream_wait = stream_wait,
    .event_wait = event_wait,
    .event_create = event_create,
    .event_record = event_record,
    .copy = copy,
    .find_sum_kernel = cuda_find_sum_kernel,
    .sum = cuda_sum,
    .ipc_export = ipc_export,
    .ipc_open = ipc_open,
    .ipc_close = ipc_close,
    .prepare_direct = prepare_direct,
    .export_dmabuf = export_dmabuf,
    .flush_direct_writes = flush_direct_writes,
};
