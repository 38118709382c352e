/* What a vendor's backend provides to src/gpu. A backend lives in a folder of its own, such as
 * gpu/cuda, and only translates: each operation is a few calls of the vendor's driver. The files in
 * src/gpu itself hold the logic that all vendors share, and name no vendor.
 *
 * Any thread may call an operation. Streams, events and contexts are the vendor's handles. */
#ifndef PSLITE_GPU_BACKEND_H
#define PSLITE_GPU_BACKEND_H

#include "gpu/device.h"

/* Both vendors give their default streams the handles up to 2. Such a handle means a stream of the
 * current context. */
#define GPU_LEGACY_STREAM ((void *)1) /* the same stream as NULL */
static inline bool gpu_is_default_stream(const void *stream) {
  return (uintptr_t)stream <= 2;
}

/* The bits of a buffer's id that tell its vendor to the processes that it is shared with. */
#define GPU_ID_TAG_MASK (UINT64_C(1) << 63)

/* The arguments and the shape of a kernel that sums. */
struct gpu_sum_launch {
  const struct device_sum *arrays;
  double scale; /* for a sum that would overflow: the largest power of two up to 1 / divisor */
  unsigned blocks, threads;
};

struct gpu_backend {
  const struct device_terms *terms;
  uint64_t id_tag; /* what its buffers' ids have within GPU_ID_TAG_MASK */

  /* ---- Finding the driver ---- */

  /* Starts to use the driver if the program may be using it, and returns whether it does. Neither
   * loads nor initialises the driver. Is cheap if the process has loaded no new libraries. */
  bool (*adopt_driver)(bool has_new_libraries);
  /* Loads and initialises the driver. Writes its name and version, and counts its GPUs. */
  pslite_status (*start_driver)(char *name, size_t capacity, int *gpu_count, struct error *error);
  /* Whether the kernel lets an adapter register GPU addresses as it registers host addresses. */
  bool (*has_peer_memory)(void);

  /* ---- These need the driver, but no scope ---- */

  void (*describe)(int device, char *name, size_t capacity, char bus[DEVICE_BUS_CAPACITY]);
  bool (*current_bus)(char bus[DEVICE_BUS_CAPACITY]);
  /* Finds the allocation that holds an address. For host memory it sets only the kind, to
   * DEVICE_NONE. PSLITE_SYSTEM means that the driver could not tell where the address lies. */
  pslite_status (*locate)(const void *address, struct device_buffer *buffer, struct error *error);
  /* Whether a handle is one of the vendor's streams. NULL if the driver cannot tell. */
  bool (*has_stream)(void *stream);
  /* Finds the context of one of the program's streams; see device_event_begin. */
  pslite_status (*stream_context)(const struct device_buffer *buffer, void *stream, void **context,
                                  struct error *error);
  bool (*is_in_primary_context)(const struct device_buffer *buffer);
  void (*stream_destroy)(void *stream);
  void (*event_destroy)(void *event);
  /* Whether the GPU's kernels see a network adapter's writes without a flush. If that always
   * holds, the two operations for flushing may be NULL. */
  bool (*orders_direct_writes)(int device);
  bool (*can_flush_direct_writes)(int device);
  bool (*can_export_dmabuf)(int device);

  /* Begins a scope, in which `context` is the calling thread's current one. If `context` is NULL,
   * the scope uses the primary context of `device`. Calls within a scope do not disturb a graph
   * that the program is capturing. After a failure there is no scope to leave. */
  pslite_status (*enter)(int device, void *context, struct gpu_scope *scope, struct error *error);
  void (*leave)(struct gpu_scope *scope);

  /* ---- These need a scope ---- */

  pslite_status (*allocate)(size_t size, char **address, struct error *error);
  void (*release)(const char *address);
  pslite_status (*pin)(const void *address, size_t size, bool read_only, struct error *error);
  void (*unpin)(const void *address);

  /* The new stream never waits for the program's default stream. */
  pslite_status (*stream_create)(void **stream, struct error *error);
  pslite_status (*stream_is_capturing)(void *stream, bool *is_capturing, struct error *error);
  /* Both tests return PSLITE_PENDING, with no message, while the work has not ended. */
  pslite_status (*stream_test)(void *stream, struct error *error);
  pslite_status (*event_test)(void *event, struct error *error);
  pslite_status (*stream_wait)(void *stream, struct error *error);
  pslite_status (*event_wait)(void *event, struct error *error);
  pslite_status (*event_create)(void **event, struct error *error);
  pslite_status (*event_record)(void *event, void *stream, struct error *error);
  /* Queues a copy on the stream, and does not wait for it. */
  pslite_status (*copy)(void *stream, enum device_direction direction, void *to, const void *from,
                        size_t size, struct error *error);
  /* Finds the kernel that sums a type on the scope's GPU, and compiles it if that is needed. */
  pslite_status (*find_sum_kernel)(int device, pslite_type type, void **kernel,
                                   struct error *error);
  /* Queues that kernel on the stream, and does not wait for it. */
  pslite_status (*sum)(void *stream, void *kernel, const struct gpu_sum_launch *launch,
                       struct error *error);

  pslite_status (*ipc_export)(const char *base, struct device_handle *handle, struct error *error);
  pslite_status (*ipc_open)(const struct device_handle *handle, char **address,
                            struct error *error);
  void (*ipc_close)(const char *address);

  void (*prepare_direct)(const char *base); /* see device_prepare_direct; may be NULL */
  pslite_status (*export_dmabuf)(const void *address, size_t size, int *fd, uint64_t *offset,
                                 struct error *error);
  pslite_status (*flush_direct_writes)(struct error *error);
};

extern const struct gpu_backend cuda_backend, hip_backend;

#endif
