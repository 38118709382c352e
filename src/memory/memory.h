/* A node's memory: the pin budget, the pool's slabs, the caller's registered ranges, and buffers
 * for values in passing. Any thread may call; a call may register, but never waits for a peer. */
#ifndef PSLITE_MEMORY_MEMORY_H
#define PSLITE_MEMORY_MEMORY_H

#include "base/error.h"
#include "config/settings.h"
#include "gpu/device.h"
#include "memory/region.h"

struct memory;

/* Pins nothing and maps nothing yet. `settings` and `log` outlive it. */
pslite_status memory_create(const struct settings *settings, struct log *log,
                            struct memory **memory, struct error *error);

/* Frees what the caller left allocated or registered. No registrar is attached any more. */
void memory_destroy(struct memory *memory);

/* ---- For the van that pins ---- */

struct registrar {
  void *context;
  const char *call; /* "ibv_reg_mr on mlx5_0", for messages */
  size_t max_size;  /* of one registration */
  size_t max_count;
  int numa_node; /* where slabs should lie; -1: anywhere */
  /* Returns 0 or an errno. `traits` has REGION_WRITABLE and REGION_PRIVATE as they apply. */
  int (*pin)(void *context, void *address, size_t size, unsigned traits, void **registration);
  void (*unpin)(void *context, void *registration);
  /* Optional. As a writable `pin`, for the whole of a dma-buf that stands for those addresses. */
  int (*pin_dmabuf)(void *context, int fd, void *address, size_t size, void **registration);
  const char *dmabuf_call;
};

/* The PCI address of the GPU that was current when the node started, or "". */
const char *memory_gpu_bus(const struct memory *memory);

/* From now on new slabs and ranges are pinned. Raises the soft RLIMIT_MEMLOCK to the hard one.
 * The registrar is copied. A node has one at most. */
void memory_attach(struct memory *memory, const struct registrar *registrar);

/* Pins what the caller allocated or registered before memory_attach. Call it once the van has set
 * aside what it needs itself. */
void memory_pin_existing(struct memory *memory);

/* Unpins everything that is still pinned. No transfer is under way. */
void memory_detach(struct memory *memory);

/* An estimate of what the process may still pin: the limit less VmPin; SIZE_MAX with no limit, or
 * if a trial shows that it doesn't bind. Needs a registrar. */
size_t memory_pin_room(struct memory *memory);

/* What the pool may grow to: its size, or less where the budget binds. */
size_t memory_pool_capacity(struct memory *memory);

/* Keeps `size` bytes of that room out of the slabs and ranges pinned from now on, for queues that
 * the van has yet to make. Replaces the previous figure. Never blocks. */
void memory_set_aside(struct memory *memory, size_t size);

/* Makes a slab of exactly `size` bytes (whole pages) with `traits`, and gives the caller its one
 * reference. It counts in the pool's size but is not refused by it: the van plans its slabs within
 * settings->pool_size. A refusal to pin is PSLITE_UNAVAILABLE, explained as below. A slab that is
 * only shared has no pages yet: cut it with an arena, or call region_commit. */
pslite_status memory_make_slab(struct memory *memory, size_t size, unsigned traits,
                               struct region **slab, struct error *error);

/* Writes why `call` failed with errno `number` while pinning about `size` bytes: the errno in
 * words, the limits, what is pinned already, and the fix for where the process runs. It blames the
 * limit only where the limit can be the cause. */
void memory_explain_refusal(struct memory *memory, const char *call, size_t size, int number,
                            char *text, size_t capacity);

/* Writes "RLIMIT_MEMLOCK is 8 MiB (soft and hard)", with what is pinned already. */
void memory_describe_limit(char *text, size_t capacity);

/* "To lift the limit in Docker: docker run --ulimit memlock=-1", for where the process runs. */
const char *memory_limit_fix(void);

/* ---- For the caller: the contracts are those of pslite/memory.h ---- */

pslite_status memory_alloc(struct memory *memory, size_t size, void **address, struct error *error);
pslite_status memory_free(struct memory *memory, void *address, struct error *error);
pslite_status memory_register(struct memory *memory, const void *address, size_t size,
                              struct error *error);
pslite_status memory_deregister(struct memory *memory, const void *address, size_t size,
                                struct error *error);

/* ---- For the transport ---- */

/* Of the allocated or registered regions that hold `address` and have all of `traits`, the one that
 * reaches furthest beyond it, with a reference; or NULL. Cheap when there are none. */
struct region *memory_find(struct memory *memory, const void *address, unsigned traits);

/* Whether the region with that id still exists. One that the caller holds no reference to can go
 * at any time, once nothing is allocated in it. Not for the data path. */
bool memory_has_region(struct memory *memory, uint64_t id);

/* Shows that the adapter can both read and write `scratch`, which lies on that GPU. */
struct direct_trial {
  pslite_status (*run)(void *context, int device, struct span scratch, struct error *error);
  void *context;
};

/* A pinned region, with a reference, that holds `wanted`, which lies in `buffer`. The first use of
 * each way to register a GPU's memory blocks for the trial. A failure names its cause and the fix,
 * and is cheap when repeated. */
pslite_status memory_expose(struct memory *memory, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error);

/* A buffer for values in passing. Zero is an empty one. */
struct buffer {
  char *address; /* aligned to a cache line */
  size_t capacity;
  struct region *region; /* its slab, or NULL for plain memory */
};

/* A buffer in a slab of the pool with all of `traits` (REGION_SHARED or REGION_PINNED), growing the
 * pool if its size and the budget allow. False, with no message, if there is none to be had; that
 * is cheap when repeated. It doesn't wait for another thread that is growing the pool. */
bool memory_try_pool_buffer(struct memory *memory, size_t size, unsigned traits,
                            struct buffer *buffer);

/* A plain buffer, recycled so that a steady state neither allocates nor faults. Fails with
 * PSLITE_LIMIT, without allocating, if the buffers in use would pass settings->hold_limit. */
pslite_status memory_get_buffer(struct memory *memory, size_t size, struct buffer *buffer,
                                struct error *error);

/* Returns either kind and zeroes `*buffer`. Harmless for an empty one. */
void memory_put_buffer(struct memory *memory, struct buffer *buffer);

/* Hands a buffer to the application, which ends it with memory_free, and zeroes `*buffer`. */
pslite_status memory_give_buffer(struct memory *memory, struct buffer *buffer, struct error *error);

/* Called about once a second: lets go of the recycled buffers and big empty slabs that have lain
 * unused for IDLE_TRIMS calls, which outlasts the pause between two training steps. */
#define IDLE_TRIMS 10
void memory_trim(struct memory *memory);

/* Fills pinned_bytes, pinned_regions, held_bytes, registrations and the pool's figures. */
void memory_get_stats(struct memory *memory, pslite_stats *stats);

#endif
