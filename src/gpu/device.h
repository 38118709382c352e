/* Memory on a GPU: recognising it, waiting for the work that fills it, and copying it. No vendor's
 * types appear here. The driver belongs to the process, so what is kept about it is shared by all
 * nodes. Any thread may call. Nothing but device_probe loads or initialises the driver: a program
 * that has not done so has no such memory. */
#ifndef PSLITE_GPU_DEVICE_H
#define PSLITE_GPU_DEVICE_H

#include "base/clock.h"
#include "base/error.h"

#include <stdatomic.h>

#define MAX_DEVICES 64
#define DEVICE_BUS_CAPACITY 32

enum device_kind {
  DEVICE_NONE,   /* host memory, pinned or not */
  DEVICE_PLAIN,  /* an allocation that other processes can map */
  DEVICE_POOLED, /* from a stream-ordered pool */
  DEVICE_MAPPED, /* addresses whose backing the program may change */
  DEVICE_MANAGED
};

/* The allocation that holds an address. */
struct device_buffer {
  enum device_kind kind;
  int device;
  void *context; /* that made it, or NULL */
  char *base;
  size_t size;
  uint64_t id; /* never repeats within the process */
};

/* ---- driver.c ---- */

extern _Atomic int64_t device_absent_at;
bool device_look_for_driver(int64_t now);

/* Whether the process has loaded the driver. It looks once in a tick of the kernel's clock, which
 * is far less than a program needs to load the driver, start it and allocate. */
static inline bool device_in_use(void) {
  struct timespec tick;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &tick);
  int64_t now = tick.tv_sec * SECOND + tick.tv_nsec;
  return UNLIKELY(atomic_load(&device_absent_at) != now) && device_look_for_driver(now);
}

/* ---- buffer.c ---- */

/* Fails if the range begins on a GPU and doesn't end in the same memory. An empty range, wherever
 * it is, counts as the host's. */
pslite_status device_locate(const void *address, size_t size, struct device_buffer *buffer,
                            struct error *error);

/* "cudaMallocAsync memory", for messages. */
const char *device_kind_name(enum device_kind kind);

pslite_status device_allocate(int device, size_t size, char **address, struct error *error);
void device_free(int device, char *address);

/* Lets every GPU copy to and from this host memory directly. Unpin it before it is unmapped. */
pslite_status device_pin(int device, const void *address, size_t size, bool read_only,
                         struct error *error);
void device_unpin(int device, const void *address);

/* The PCI address of the GPU that this thread is using, as sysfs writes it. False if it has none.
 */
bool device_current_bus(char bus[DEVICE_BUS_CAPACITY]);

/* ---- stream.c: the program's streams ---- */

/* A point in a stream. Zero is one that has been reached. */
struct device_event {
  void *event;
  void *context;
};

/* Marks the end of what is queued on `stream` now. A default stream is that of `buffer`, or of the
 * thread's current context for host memory. Doesn't block. */
pslite_status device_event_begin(const struct device_buffer *buffer, void *stream,
                                 struct device_event *event, struct error *error);

/* PSLITE_PENDING, with no message, if it has not been reached. */
pslite_status device_event_test(const struct device_event *event, struct error *error);
pslite_status device_event_wait(const struct device_event *event, struct error *error);
void device_event_end(struct device_event *event);

/* ---- queue.c: the library's copies ---- */

enum device_direction { DEVICE_TO_HOST, DEVICE_FROM_HOST, DEVICE_WITHIN };

/* Copies that run in order, apart from the program's streams. It has no lock. */
struct device_queue;

pslite_status device_queue_create(int device, struct device_queue **created, struct error *error);

/* NULL is allowed. */
void device_queue_destroy(struct device_queue *queue);

/* Starts a copy, and gives its number in the queue. After a failure no copy is under way. */
pslite_status device_queue_copy(struct device_queue *queue, enum device_direction direction,
                                void *to, const void *from, size_t size, uint64_t *number,
                                struct error *error);

/* Blocks until that copy, and those before it, have ended. 0 is no copy. */
pslite_status device_queue_wait(struct device_queue *queue, uint64_t number, struct error *error);

/* One copy, which has ended on return. */
pslite_status device_copy(int device, enum device_direction direction, void *to, const void *from,
                          size_t size, struct error *error);

/* ---- sharing.c: between the processes of a host ---- */

struct device_handle {
  char bytes[64];
};

/* An allocation as its owner sees it. */
struct device_origin {
  uint64_t process;
  uint64_t id;
  uint64_t base;
  uint64_t size;
  struct device_handle handle;
};

/* For DEVICE_PLAIN. */
pslite_status device_export(const struct device_buffer *buffer, struct device_handle *handle,
                            struct error *error);

/* Copies from another process's allocation, whose mapping is then cached, and waits. */
pslite_status device_fetch(struct device_queue *queue, int device, void *to,
                           const struct device_origin *origin, uint64_t offset, size_t size,
                           struct error *error);

/* Unmaps what was last used before `time`, since a mapping keeps the owner's memory from being
 * freed. Returns whether any of that process's is left. */
bool device_unmap_idle(uint64_t process, int64_t time);

/* ---- direct.c: access by a network adapter ---- */

/* Fails if what an adapter writes to this GPU could not be made visible to its kernels. */
pslite_status device_check_direct(int device, struct error *error);

/* Readies an allocation for being registered. */
void device_expose(const struct device_buffer *buffer);

/* A dma-buf of whole host pages. The caller closes it. */
pslite_status device_export_dmabuf(int device, const void *address, size_t size, int *fd,
                                   struct error *error);

/* Whether the kernel lets an adapter register GPU addresses as they are. */
bool device_has_peer_memory(void);

/* Makes the adapter's completed writes visible to the GPU's kernels. */
pslite_status device_flush_direct(int device, struct error *error);

#define DEVICE_DMABUF_FIX                                                                          \
  "dma-buf needs NVIDIA's open kernel modules, CUDA 11.7, Linux 5.12, rdma-core 34 and an "        \
  "adapter that supports it."
#define DEVICE_PEERMEM_FIX "To load nvidia-peermem, which needs MLNX_OFED: modprobe nvidia-peermem"

#endif
