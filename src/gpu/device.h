/* The library's interface to GPUs: recognising their memory, waiting for the work that fills it,
 * copying it and summing it. The interface is the same for every vendor; backend.h is the vendor's
 * side.
 *
 * The GPU driver belongs to the process, so all nodes of a process share the state behind these
 * functions. Any thread may call. Only device_probe loads or initialises the driver, because a
 * program that has not done so itself has no GPU memory. */
#ifndef PSLITE_GPU_DEVICE_H
#define PSLITE_GPU_DEVICE_H

#include "base/clock.h"
#include "base/error.h"
#include "pslite/aggregate.h"

#include <stdatomic.h>

#define MAX_DEVICES 64
#define DEVICE_VENDOR_COUNT 2
#define DEVICE_BUS_CAPACITY 32

enum device_kind {
  DEVICE_NONE,   /* host memory, pinned or not */
  DEVICE_PLAIN,  /* an ordinary allocation, which other processes can map */
  DEVICE_POOLED, /* an allocation from a stream-ordered pool */
  DEVICE_MAPPED, /* addresses that the program may map to other physical memory */
  DEVICE_MANAGED /* memory that the driver moves between the host and the GPU */
};

/* The allocation that holds an address. */
struct device_buffer {
  enum device_kind kind;
  int device;
  void *context; /* the context that made the allocation, or NULL */
  char *base;
  size_t size;
  uint64_t id; /* never used twice within the process */
};

/* ---- The driver (vendor.c) ---- */

/* Only for device_in_use and src/gpu. */
extern _Atomic int64_t device_absent_at;
bool device_look_for_driver(int64_t now);

/* Whether the program may be using a GPU driver. This looks at most once in each tick of the
 * kernel's clock. A program needs far longer than a tick to load the driver, start it and allocate.
 */
static inline bool device_in_use(void) {
  int64_t now = clock_tick();
  return UNLIKELY(atomic_load(&device_absent_at) != now) && device_look_for_driver(now);
}

/* The vendor's names and advice, for messages. */
struct device_terms {
  const char *platform; /* the name of the programming interface */
  const char *vendor;
  unsigned pci_vendor;
  const char *kinds[DEVICE_MANAGED + 1]; /* by enum device_kind */
  const char *allocator;                 /* the function that allocates DEVICE_PLAIN memory */
  const char *visible_devices;           /* the variable that selects a process's GPUs */
  const char *peer_access_check;         /* the command that shows which GPUs reach each other */
  const char *peermem;                   /* the kernel module for peer memory */
  const char *allocation_fix;            /* what to do if a small allocation fails */
  const char *dmabuf_fix;                /* what to do if dma-buf does not work */
  const char *peermem_fix;               /* what to do if peer memory does not work */
  const char *bus_window_fix;            /* what to do if an adapter refuses a large buffer */
};

/* Those of the vendor whose GPUs the library uses in this process. */
const struct device_terms *device_terms(void);

/* Returns a name such as "managed memory", for messages. */
const char *device_kind_name(enum device_kind kind);

/* ---- Memory (buffer.c) ---- */

/* Finds out where a range lies. For host memory, and for an empty range, it sets only the kind, to
 * DEVICE_NONE. Fails if the range begins on a GPU but does not end in the same memory, or if
 * the library already uses the GPUs of another vendor. */
pslite_status device_locate(const void *address, size_t size, struct device_buffer *buffer,
                            struct error *error);

pslite_status device_allocate(int device, size_t size, char **address, struct error *error);

/* `address` may be NULL. */
void device_free(int device, char *address);

/* Lets every GPU copy directly to and from a range of host memory. Unpin the range before it is
 * unmapped. PSLITE_UNAVAILABLE means that the vendor's driver never pins such memory. */
pslite_status device_pin(int device, const void *address, size_t size, bool read_only,
                         struct error *error);
void device_unpin(int device, const void *address);

/* Writes the PCI address of the calling thread's current GPU, in the form that sysfs uses. If the
 * thread has no current GPU, it writes "" and returns false. */
bool device_current_bus(char bus[DEVICE_BUS_CAPACITY]);

/* Writes the PCI address of a GPU, in upper or lower case, or "". The driver must be in use. */
void device_bus(int device, char bus[DEVICE_BUS_CAPACITY]);

/* ---- The program's streams (stream.c) ---- */

/* A point in a stream. A zeroed one has been reached. */
struct device_event {
  void *event;
  void *context;
};

/* Marks the end of the work that is queued on `stream` now. Does not block. If `stream` is a
 * default stream, it belongs to the context of `buffer`, or for host memory to the thread's current
 * one. */
pslite_status device_event_begin(const struct device_buffer *buffer, void *stream,
                                 struct device_event *event, struct error *error);

/* Returns PSLITE_PENDING, with no message, if the event has not been reached. */
pslite_status device_event_test(const struct device_event *event, struct error *error);

/* Blocks until the event has been reached. */
pslite_status device_event_wait(const struct device_event *event, struct error *error);

/* Frees the event, which then counts as reached. */
void device_event_end(struct device_event *event);

/* What a thread had before it entered a GPU's context. */
struct gpu_scope {
  int capture_mode;
  int device;
};

/* Makes the context of `buffer` the thread's current one until device_leave. Meanwhile `*stream`
 * names, for host memory too, the stream that it named for that buffer. */
pslite_status device_enter(const struct device_buffer *buffer, void **stream,
                           struct gpu_scope *scope, struct error *error);
void device_leave(struct gpu_scope *scope);

/* ---- The library's copies and sums (queue.c) ---- */

enum device_direction { DEVICE_TO_HOST, DEVICE_FROM_HOST, DEVICE_WITHIN };

/* A queue runs copies in order, independently of the program's streams. It has no lock, so only one
 * thread may use it at a time. */
struct device_queue;

pslite_status device_queue_create(int device, struct device_queue **created, struct error *error);

/* `queue` may be NULL. */
void device_queue_destroy(struct device_queue *queue);

/* Starts a copy, and sets `*number` to its number in the queue. After a failure, none of the
 * queue's copies is still under way. */
pslite_status device_queue_copy(struct device_queue *queue, enum device_direction direction,
                                void *to, const void *from, size_t size, uint64_t *number,
                                struct error *error);

/* Blocks until that copy and all earlier ones have ended. Returns at once for the number 0. */
pslite_status device_queue_wait(struct device_queue *queue, uint64_t number, struct error *error);

/* Makes one copy, and blocks until it has ended. */
pslite_status device_copy(int device, enum device_direction direction, void *to, const void *from,
                          size_t size, struct error *error);

struct device_range {
  char *to;
  const char *from;
  size_t size;
};

/* Makes several copies within the memory of GPUs, and blocks until all have ended. */
pslite_status device_copy_ranges(int device, const struct device_range *ranges, size_t count,
                                 struct error *error);

#define DEVICE_MAX_ADDENDS 32

/* Sets `out` to the sum of the addends, divided by `divisor`. The result has the bits that
 * reduce/sum.h gives when it adds them in this order, except for the payload of a NaN. Each array
 * is aligned to the size of a number. `out` may be one of the addends. */
struct device_sum {
  char *out;
  uint64_t count; /* of the numbers in each array; not 0 */
  uint32_t addend_count;
  uint32_t divisor; /* 1, or at least `addend_count` */
  const char *addends[DEVICE_MAX_ADDENDS];
  /* Unless this is NULL, `out` overlaps no addend, and gets a partial sum (see reduce/sum.h). If
   * that overflows and `divisor` is more than 1, `out` is useless, and this uint32_t is set to 1.
   */
  char *overflow_flag;
};

/* Whether device_sum on the buffer's GPU may be given addresses in that buffer. */
bool device_can_sum_in(const struct device_buffer *buffer);

/* Does all that device_sum needs and that the driver may refuse. The first call for a GPU and a
 * type compiles the kernel. */
pslite_status device_prepare_sum(int device, pslite_type type, struct error *error);

/* Blocks until the sum is complete. */
pslite_status device_sum(int device, pslite_type type, const struct device_sum *sum,
                         struct error *error);

/* ---- Sharing between the processes of a host (sharing.c) ---- */

/* What another process needs to map an allocation. */
struct device_handle {
  char bytes[64];
};

/* An allocation, as the process that owns it describes it. */
struct device_origin {
  uint64_t process;
  uint64_t id;
  uint64_t base;
  uint64_t size;
  struct device_handle handle;
};

/* The buffer's kind must be DEVICE_PLAIN. */
pslite_status device_export(const struct device_buffer *buffer, struct device_handle *handle,
                            struct error *error);

/* Maps another process's allocation, unless it is mapped already. `*address` is valid until
 * device_put_mapping, after which the allocation stays mapped for later calls. */
struct device_mapping;
pslite_status device_get_mapping(int device, const struct device_origin *origin,
                                 struct device_mapping **mapping, char **address,
                                 struct error *error);
void device_put_mapping(struct device_mapping *mapping);

/* Copies from another process's allocation, and blocks until the copy has ended. */
pslite_status device_fetch(struct device_queue *queue, int device, void *to,
                           const struct device_origin *origin, uint64_t offset, size_t size,
                           struct error *error);

/* A mapping keeps its owner's memory from being freed. The first of these ends the mappings that
 * have not been used for some seconds. The second ends all unused ones of one owner. */
void device_unmap_idle(void);
void device_unmap_process(uint64_t process);
#define DEVICE_ANY_PROCESS 0

/* ---- Direct access by a network adapter (direct.c) ---- */

/* Fails if an adapter's writes to this GPU cannot be made visible to the GPU's kernels. */
pslite_status device_check_direct(int device, struct error *error);

/* Prepares an allocation for being registered with an adapter. */
void device_prepare_direct(const struct device_buffer *buffer);

/* Makes a dma-buf that holds a range of whole host pages. The range begins `*offset` bytes into it.
 * The caller closes `*fd`. */
pslite_status device_export_dmabuf(int device, const void *address, size_t size, int *fd,
                                   uint64_t *offset, struct error *error);

/* Makes an adapter's completed writes visible to the GPU's kernels. */
pslite_status device_flush_direct(int device, struct error *error);

#endif
