/* The operations of gpu/backend.h, as calls of the HIP runtime. */
#include "gpu/backend.h"

#include "gpu/hip/runtime.h"
#include "gpu/hip/sum.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define ID_TAG GPU_ID_TAG_MASK

/* HIP's pools hand out ordinary allocations, so nothing is DEVICE_POOLED. */
static const struct device_terms terms = {
    .platform = "HIP",
    .vendor = "AMD",
    .pci_vendor = 0x1002,
    .kinds = {[DEVICE_NONE] = "host memory",
              [DEVICE_PLAIN] = "hipMalloc memory",
              [DEVICE_POOLED] = "hipMallocAsync memory",
              [DEVICE_MAPPED] = "memory mapped with hipMemMap (PyTorch's expandable segments)",
              [DEVICE_MANAGED] = "managed memory"},
    .allocator = "hipMalloc",
    .visible_devices = "HIP_VISIBLE_DEVICES",
    .peer_access_check = "rocm-smi --showtopoaccess",
    .peermem = "amdgpu's peer memory",
    .allocation_fix = "See rocm-smi for the GPU's free memory.",
    .dmabuf_fix = "dma-buf needs Linux 5.12 with CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY, "
                  "rdma-core 34 and an adapter that supports it.",
    .peermem_fix = "Peer memory needs ROCm's amdgpu-dkms, and an RDMA driver that has "
                   "ib_register_peer_memory_client, such as MLNX_OFED.",
    .bus_window_fix = "An adapter reaches only the part of a GPU's memory that its BAR shows. "
                      "Enable Above 4G Decoding and Resizable BAR"};

/* ---- The runtime and its GPUs ---- */

static pslite_status start_driver(char *name, size_t capacity, int *gpu_count,
                                  struct error *error) {
  pslite_status status = hip_load(error);
  if (status != PSLITE_OK)
    return status;
  status = hip_check(hip.device_count(gpu_count), "hipGetDeviceCount", error);
  if (status != PSLITE_OK)
    return FAIL(
        error, status,
        "%s. If this host has an AMD GPU, check HIP_VISIBLE_DEVICES, and that this user may "
        "open /dev/kfd and /dev/dri: docker run --device /dev/kfd --device /dev/dri",
        error->text);
  int version = 0;
  hip_succeeded(hip.version(&version));
  snprintf(name, capacity, "HIP %d.%d", version / 10000000, version / 100000 % 100);
  return PSLITE_OK;
}

static void describe(int device, char *name, size_t capacity, char bus[DEVICE_BUS_CAPACITY]) {
  hip_succeeded(hip.device_name(name, (int)capacity, device));
  hip_succeeded(hip.device_bus(bus, DEVICE_BUS_CAPACITY, device));
}

static bool current_bus(char bus[DEVICE_BUS_CAPACITY]) {
  int device = 0;
  return !hip.lacks && hip_succeeded(hip.get_device(&device)) &&
         hip_succeeded(hip.device_bus(bus, DEVICE_BUS_CAPACITY, device));
}

/* HIP has a current GPU where CUDA has a current context. So a context here only names a GPU. */
static void *context_of(int device) {
  return (void *)(intptr_t)(device + 1);
}

static bool is_in_primary_context(const struct device_buffer *buffer) {
  (void)buffer;
  return true;
}

static pslite_status enter(int device, void *context, struct gpu_scope *scope,
                           struct error *error) {
  pslite_status status = hip_check(hip.get_device(&scope->device), "hipGetDevice", error);
  if (status == PSLITE_OK)
    status = hip_check(hip.set_device(context ? (int)(intptr_t)context - 1 : device),
                       "hipSetDevice", error);
  scope->capture_mode = ROCM_CAPTURE_RELAXED;
  if (status == PSLITE_OK)
    hip_succeeded(hip.capture_mode(&scope->capture_mode));
  return status;
}

static void leave(struct gpu_scope *scope) {
  hip_succeeded(hip.capture_mode(&scope->capture_mode));
  hip_succeeded(hip.set_device(scope->device));
}

/* ---- Memory ---- */

/* HIP 5 fails for ordinary host memory, and gives pinned host memory the type 0. */
static pslite_status refuse_unless_on_host(const void *address, struct error *error) {
  struct rocm_pointer found = {0};
  bool is_host = !hip_succeeded(hip.pointer(&found, address)) ||
                 (!found.is_managed && found.type <= (hip.properties ? ROCM_MEMORY_HOST : 0));
  return is_host ? PSLITE_OK
                 : FAIL(error, PSLITE_UNAVAILABLE, "%p is on an AMD GPU, but " HIP_TOO_OLD, address,
                        hip.lacks);
}

/* HIP has no safe call that tells memory from hipMemMap apart: hipMemRetainAllocationHandle crashes
 * on other memory in ROCm 6.3. HSA knows such memory only as a reservation, or not at all. */
static bool is_mapped(const void *base) {
  struct rocm_hsa_pointer found = {.size = sizeof found};
  return hip.hsa_pointer(base, &found, NULL, NULL, NULL) != 0 ||
         (found.type != ROCM_HSA_ALLOCATED && found.type != ROCM_HSA_IMPORTED &&
          found.type != ROCM_HSA_GRAPHICS);
}

/* The runtime writes only the low 32 bits of the id. It describes the memory of HSA's other clients
 * as one allocation without a base, whose streams it can't wait for. */
static pslite_status find_allocation(const void *address, struct device_buffer *buffer,
                                     struct error *error) {
  pslite_status status = hip_check(hip.pointer_range(&buffer->base, &buffer->size, address),
                                   "hipMemGetAddressRange", error);
  if (status != PSLITE_OK)
    return status;
  if (!buffer->base || (uintptr_t)address - (uintptr_t)buffer->base >= buffer->size)
    return FAIL(
        error, PSLITE_SYSTEM,
        "%p is on an AMD GPU, but is not from this process's first HIP runtime. Allocate it "
        "with hipMalloc, and load only one " HIP_FILE_STEM ".so",
        address);
  buffer->id = 0;
  status = hip_check(hip.pointer_attribute(&buffer->id, ROCM_POINTER_ID, address),
                     "hipPointerGetAttribute", error);
  buffer->id |= ID_TAG;
  return status;
}

static pslite_status locate(const void *address, struct device_buffer *buffer,
                            struct error *error) {
  buffer->kind = DEVICE_NONE;
  if (UNLIKELY(hip.lacks))
    return refuse_unless_on_host(address, error);
  struct rocm_pointer found = {0};
  int result = hip.pointer(&found, address);
  pslite_status status = hip_check(result, "hipPointerGetAttributes", error);
  /* With these results the process cannot have allocated anything on a GPU. */
  if (result == ROCM_NO_DEVICE || result == ROCM_INVALID_DEVICE)
    return PSLITE_OK;
  if (status != PSLITE_OK || (!found.is_managed && found.type <= ROCM_MEMORY_HOST))
    return status;
  /* With PSLITE_SYSTEM, memory that the host can read would be taken for host memory. */
  if (find_allocation(address, buffer, error) != PSLITE_OK)
    return PSLITE_UNAVAILABLE;
  buffer->device = found.device;
  buffer->context = context_of(found.device);
  buffer->kind = found.is_managed          ? DEVICE_MANAGED
                 : is_mapped(buffer->base) ? DEVICE_MAPPED
                                           : DEVICE_PLAIN;
  return PSLITE_OK;
}

static pslite_status allocate(size_t size, char **address, struct error *error) {
  return hip_check(hip.allocate(address, size), "hipMalloc", error);
}

static void release(const char *address) {
  hip_succeeded(hip.release(address));
}

static bool is_pinned(const char *address) {
  struct rocm_pointer found = {0};
  return hip_succeeded(hip.pointer(&found, address)) && found.type != ROCM_MEMORY_UNREGISTERED;
}

/* HIP ignores its flag for read-only memory, and always pins for writing. It also lets a range be
 * pinned twice, and the first unpinning then ends both. */
static pslite_status pin(const void *address, size_t size, bool read_only, struct error *error) {
  if (read_only)
    return FAIL(error, PSLITE_UNAVAILABLE, "HIP can't pin read-only memory");
  if (is_pinned(address) || is_pinned((const char *)address + size - 1))
    return FAIL(error, PSLITE_SYSTEM, "the program has given that memory to hipHostRegister");
  return hip_check(hip.pin(address, size, ROCM_PIN_PORTABLE), "hipHostRegister", error);
}

static void unpin(const void *address) {
  hip_succeeded(hip.unpin(address));
}

/* ---- Streams and events ---- */

/* hipStreamLegacy means the same as NULL. HIP 6.0 and 6.1 refuse it, and 6.3 crashes on it. */
static void *accepted(void *stream) {
  return stream == GPU_LEGACY_STREAM ? NULL : stream;
}

/* HIP looks a stream up before it uses it. */
static bool has_stream(void *stream) {
  int device = 0;
  return !hip.lacks && hip_succeeded(hip.stream_device(stream, &device));
}

static pslite_status stream_context(const struct device_buffer *buffer, void *stream,
                                    void **context, struct error *error) {
  if (hip.lacks)
    return FAIL(error, PSLITE_INVALID, "`stream` is set, but " HIP_TOO_OLD, hip.lacks);
  int device = 0;
  pslite_status status = PSLITE_OK;
  if (!gpu_is_default_stream(stream))
    status = hip_check(hip.stream_device(stream, &device), "hipStreamGetDevice of `stream`", error);
  else if (buffer->kind == DEVICE_NONE)
    status = hip_check(hip.get_device(&device), "hipGetDevice", error);
  else
    device = buffer->device;
  *context = context_of(device);
  return status;
}

static pslite_status stream_create(void **stream, struct error *error) {
  return hip_check(hip.stream_create(stream, ROCM_STREAM_NON_BLOCKING), "hipStreamCreateWithFlags",
                   error);
}

static void stream_destroy(void *stream) {
  hip_succeeded(hip.stream_destroy(stream));
}

static pslite_status stream_is_capturing(void *stream, bool *is_capturing, struct error *error) {
  int capture = 0;
  int result = hip.stream_capturing(accepted(stream), &capture);
  *is_capturing = capture != 0;
  return hip_check(result, "hipStreamIsCapturing", error);
}

/* HIP 7 does not keep "not ready" as the last error, and in HIP 6 the next call replaces it. */
static pslite_status check_query(int result, const char *call, struct error *error) {
  return result == ROCM_NOT_READY ? PSLITE_PENDING : hip_check(result, call, error);
}

static pslite_status stream_test(void *stream, struct error *error) {
  return check_query(hip.stream_query(accepted(stream)), "hipStreamQuery", error);
}

static pslite_status stream_wait(void *stream, struct error *error) {
  return hip_check(hip.stream_wait(accepted(stream)), "hipStreamSynchronize", error);
}

static pslite_status event_create(void **event, struct error *error) {
  return hip_check(hip.event_create(event, ROCM_EVENT_UNTIMED), "hipEventCreateWithFlags", error);
}

static void event_destroy(void *event) {
  hip_succeeded(hip.event_destroy(event));
}

static pslite_status event_record(void *event, void *stream, struct error *error) {
  return hip_check(hip.event_record(event, accepted(stream)), "hipEventRecord", error);
}

static pslite_status event_test(void *event, struct error *error) {
  return check_query(hip.event_query(event), "hipEventQuery", error);
}

static pslite_status event_wait(void *event, struct error *error) {
  return hip_check(hip.event_wait(event), "hipEventSynchronize", error);
}

static pslite_status copy(void *stream, enum device_direction direction, void *to, const void *from,
                          size_t size, struct error *error) {
  if (direction == DEVICE_TO_HOST)
    return hip_check(hip.copy_to_host(to, from, size, stream), "hipMemcpyDtoHAsync", error);
  if (direction == DEVICE_FROM_HOST)
    return hip_check(hip.copy_from_host(to, from, size, stream), "hipMemcpyHtoDAsync", error);
  return hip_check(hip.copy_within(to, from, size, stream), "hipMemcpyDtoDAsync", error);
}

/* ---- Sharing between processes ---- */

_Static_assert(sizeof(struct rocm_ipc_handle) == sizeof(struct device_handle), "an IPC handle");

/* HIP leaves the end of a handle as it was, and the whole handle is sent to the peer. */
static pslite_status ipc_export(const char *base, struct device_handle *handle,
                                struct error *error) {
  struct rocm_ipc_handle made = {0};
  int result = hip.ipc_export(&made, base);
  memcpy(handle, &made, sizeof made);
  return hip_check(result, "hipIpcGetMemHandle", error);
}

static pslite_status ipc_open(const struct device_handle *handle, char **address,
                              struct error *error) {
  struct rocm_ipc_handle given;
  memcpy(&given, handle, sizeof given);
  return hip_check(hip.ipc_open(address, given, ROCM_IPC_ENABLES_PEERS), "hipIpcOpenMemHandle",
                   error);
}

static void ipc_close(const char *address) {
  hip_succeeded(hip.ipc_close(address));
}

/* ---- Direct access by a network adapter ---- */

/* The place depends on the release of the RDMA driver. */
static bool has_peer_memory(void) {
  return access("/sys/kernel/mm/memory_peers/amdkfd/version", F_OK) == 0 ||
         access("/sys/kernel/memory_peers/amdkfd/version", F_OK) == 0 ||
         access("/sys/memory_peers/amdkfd/version", F_OK) == 0;
}

/* HIP has no flush for an adapter's writes, and no attribute for dma-buf. */
static bool holds_for_every_gpu(int device) {
  (void)device;
  return true;
}

/* HIP's own export came only after ROCm 6.4, and gives no offset. A small allocation is a part of a
 * larger block, and the dma-buf holds the whole block. */
static pslite_status export_dmabuf(const void *address, size_t size, int *fd, uint64_t *offset,
                                   struct error *error) {
  int result = hip.hsa_export(address, size, fd, offset);
  if (result == 0)
    return PSLITE_OK;
  const char *text = "unknown error";
  hip.hsa_error_text(result, &text);
  return FAIL(error, PSLITE_SYSTEM, "hsa_amd_portable_export_dmabuf failed: %s (%#x)", text,
              (unsigned)result);
}

const struct gpu_backend hip_backend = {
    .terms = &terms,
    .id_tag = ID_TAG,
    .adopt_driver = hip_adopt_started,
    .start_driver = start_driver,
    .has_peer_memory = has_peer_memory,
    .describe = describe,
    .current_bus = current_bus,
    .locate = locate,
    .has_stream = has_stream,
    .stream_context = stream_context,
    .is_in_primary_context = is_in_primary_context,
    .stream_destroy = stream_destroy,
    .event_destroy = event_destroy,
    .orders_direct_writes = holds_for_every_gpu,
    .can_export_dmabuf = holds_for_every_gpu,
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
    .find_sum_kernel = hip_find_sum_kernel,
    .sum = hip_sum,
    .ipc_export = ipc_export,
    .ipc_open = ipc_open,
    .ipc_close = ipc_close,
    .export_dmabuf = export_dmabuf,
};
