/* A node's memory. It has four parts:
 * - The pool holds the caller's allocations and the buffers that vans can use without a copy.
 * - The ranges are the caller's own memory, given to pslite_register.
 * - The recycler keeps plain buffers for values that pass through the library.
 * - The GPU cache keeps the registrations of GPU memory.
 * To pin memory is to register it with the node's network devices; region.h has the rules.
 *
 * Any thread may call. A call may block while memory is mapped or registered, but it never waits
 * for a peer. */
#ifndef PSLITE_MEMORY_MEMORY_H
#define PSLITE_MEMORY_MEMORY_H

#include "base/error.h"
#include "config/settings.h"
#include "gpu/device.h"
#include "memory/region.h"

struct memory;
struct topology;

/* Maps and pins nothing yet. `settings` and `log` must outlive the memory. */
pslite_status memory_create(const struct settings *settings, struct log *log,
                            struct memory **memory, struct error *error);

/* Also frees what the caller left allocated or registered. Detach every domain first. */
void memory_destroy(struct memory *memory);

/* ---- For a van that registers memory ---- */

/* How to register memory with one device. The functions may run on any thread. */
struct registrar {
  void *context;
  const char *adapter; /* the device's name in topology/topology.h, or NULL */
  const char *call;    /* names `pin` in messages, as in "ibv_reg_mr on mlx5_0" */
  size_t max_size;     /* the device's limit on one registration, or 0 for none */
  size_t max_count;    /* the device's limit on the number of registrations, or 0 for none */
  int numa_node;       /* where slabs should lie, or -1 for anywhere */
  /* Forked children lack every page that `pin` touches. It therefore refuses a part of a page,
   * whose rest may hold other data that a child needs. */
  bool takes_whole_pages;
  /* Returns an errno, or returns 0 and sets `*registration` to anything but NULL. `traits` may have
   * REGION_WRITABLE and REGION_PRIVATE. */
  int (*pin)(void *context, void *address, size_t size, unsigned traits, void **registration);
  void (*unpin)(void *context, void *registration);
  /* May be NULL. As `pin` with REGION_WRITABLE, for a range that begins `offset` bytes into a
   * dma-buf. */
  int (*pin_dmabuf)(void *context, int fd, uint64_t offset, void *address, size_t size,
                    void **registration);
  const char *dmabuf_call; /* names `pin_dmabuf` in messages, even if that is NULL */
};

/* Returns the topology as seen from the thread that made the memory, and from its current GPU. */
struct topology *memory_topology(const struct memory *memory);

/* Adds a registration domain with a copy of `registrar`, and sets `*domain` to its number. From now
 * on, new slabs and ranges are registered in this domain too.
 *
 * Attaching the first domain raises the soft RLIMIT_MEMLOCK to the hard limit, and cannot fail.
 * A later domain must first register every pinned region. If the budget or the device does not
 * allow that, the call fails with PSLITE_UNAVAILABLE and the other domains go on as before. The
 * pool grows to fill the budget, so attach all of a van's devices before making its slabs. */
pslite_status memory_attach(struct memory *memory, const struct registrar *registrar,
                            unsigned *domain, struct error *error);

/* Pins what the caller has allocated or registered and what is not pinned yet, as far as the budget
 * allows. Call this after memory_attach, once the van has set aside what it needs itself. */
void memory_pin_existing(struct memory *memory);

/* Ends the domain's registrations, and leaves those of the other domains. No transfer may be under
 * way in this domain. A later memory_attach may use the number again. */
void memory_detach(struct memory *memory, unsigned domain);

/* Estimates how much more the kernel will let the process pin, over all domains. Returns SIZE_MAX
 * if there is no limit or it is not enforced. A domain must be attached. */
size_t memory_pin_room(struct memory *memory);

/* Returns the size that the pool may grow to: its configured size, or less under the budget. */
size_t memory_pool_capacity(struct memory *memory);

/* Keeps `size` bytes of the budget for queues that the domain's van has yet to make. Slabs and
 * ranges that are pinned later leave that much free. Replaces the domain's previous figure, and
 * never blocks. */
void memory_set_aside(struct memory *memory, unsigned domain, size_t size);

/* Makes a slab of exactly `size` bytes, which must be whole pages, and gives the caller its one
 * reference. `traits` may have REGION_SHARED, REGION_PINNED and REGION_WRITABLE. The slab counts
 * towards the pool's size, but that size does not limit this call: the van must plan its slabs
 * within settings->pool_size. If a device refuses the slab, the status is PSLITE_UNAVAILABLE. A
 * slab that is only shared has no pages yet, so use it through an arena or call region_commit. */
pslite_status memory_make_slab(struct memory *memory, size_t size, unsigned traits,
                               struct region **slab, struct error *error);

/* As memory_make_slab, for memory that only one van uses, such as its message slots. The slab has
 * REGION_PRIVATE and REGION_WRITABLE, and is registered and charged in that van's domain alone. */
pslite_status memory_make_private_slab(struct memory *memory, unsigned domain, size_t size,
                                       struct region **slab, struct error *error);

/* Explains why `call` failed with the errno `number` while it pinned about `size` bytes on the
 * domain's device. The text gives the limits, what is pinned already, and a fix that suits the
 * launch environment. It blames RLIMIT_MEMLOCK only if that limit can be the cause. */
void memory_explain_refusal(struct memory *memory, unsigned domain, const char *call, size_t size,
                            int number, char *text, size_t capacity);

/* Writes a text such as "RLIMIT_MEMLOCK is 8 MiB (soft and hard)", with what is pinned already. */
void memory_describe_limit(char *text, size_t capacity);

/* Returns how to lift RLIMIT_MEMLOCK in this process's launch environment, as one line. */
const char *memory_limit_fix(void);

/* ---- For the public interface; pslite/memory.h has the contracts ---- */

pslite_status memory_alloc(struct memory *memory, size_t size, void **address, struct error *error);
pslite_status memory_free(struct memory *memory, void *address, struct error *error);
pslite_status memory_register(struct memory *memory, const void *address, size_t size,
                              struct error *error);
pslite_status memory_deregister(struct memory *memory, const void *address, size_t size,
                                struct error *error);

/* ---- For the transport ---- */

/* Returns a region of the pool or a registered range that holds `address` and has all of `traits`,
 * with a new reference. Of several, it returns the one that ends last. Returns NULL if there is
 * none, and takes no lock if `address` lies below or above all regions. */
struct region *memory_find(struct memory *memory, const void *address, unsigned traits);

/* Memory outside the pool and the ranges can be pinned for the time of one transfer, in pieces of
 * these sizes. Each registration has a fixed cost, and delays the lane that makes it. */
#define MIN_TRANSIENT_SIZE (3 * MIB)
#define MAX_TRANSIENT_SIZE (8 * MIB)

/* Returns a pinned region that holds `address`, with a new reference, or NULL if the memory is to
 * be staged. `size` bytes of host memory from `address` remain to be transferred. `traits` may have
 * REGION_WRITABLE.
 *
 * `*piece` is the transfer's own reference to its latest such region, and starts as NULL. Every
 * reference must be dropped before the memory goes back to its owner. */
struct region *memory_pin_transient(struct memory *memory, char *address, size_t size,
                                    unsigned traits, struct region **piece);

static inline void memory_drop_transient(struct region **piece) {
  if (UNLIKELY(*piece)) {
    region_drop(*piece);
    *piece = NULL;
  }
}

/* Whether the region with that id still exists. An empty slab can be freed at any time unless the
 * caller holds a reference. This searches a list under a lock, so keep it off the data path. */
bool memory_has_region(struct memory *memory, uint64_t id);

/* A test of GPUDirect RDMA. `run` must show that the node's network devices can read and write
 * `scratch`, which lies on the GPU `device` and is registered in every domain. */
struct direct_trial {
  pslite_status (*run)(void *context, int device, struct span scratch, struct error *error);
  void *context;
};

/* Fails, as memory_expose then does, if the GPU is too far from the device of every domain for
 * GPUDirect RDMA to pay. It may load hwloc. */
pslite_status memory_check_distance(struct memory *memory, int device, struct error *error);

/* Registers GPU memory in every domain, or finds it in the cache. Sets `*region` to a pinned region
 * that holds `wanted`, with a new reference. `wanted` must lie in `buffer`.
 *
 * The first use of each method of registration on a GPU blocks while `trial` runs. So does the
 * first use after a domain is attached or detached. A failure names its cause and the fix, and is
 * cached.
 */
pslite_status memory_expose(struct memory *memory, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error);

/* A buffer for values that pass through the library. A zeroed one is empty. */
struct buffer {
  char *address; /* aligned to a cache line */
  size_t capacity;
  struct region *region; /* the slab that holds the buffer, or NULL for plain memory */
};

/* Takes a buffer from a slab of the pool that has all of `traits` (REGION_SHARED, REGION_PINNED).
 * The pool grows if its size and the budget allow, but the call does not wait for another thread
 * that is growing it. Returns false if there is no such buffer; repeating that call is cheap. */
bool memory_try_pool_buffer(struct memory *memory, size_t size, unsigned traits,
                            struct buffer *buffer);

/* Takes a plain buffer. Buffers are recycled, so a steady state neither allocates nor faults pages
 * in. Fails with PSLITE_LIMIT if the buffers in use would exceed settings->hold_limit. */
pslite_status memory_get_buffer(struct memory *memory, size_t size, struct buffer *buffer,
                                struct error *error);

/* Gives back a buffer of either kind, and zeroes `*buffer`. Does nothing for an empty one. */
void memory_put_buffer(struct memory *memory, struct buffer *buffer);

/* Makes a buffer the application's, which frees it with memory_free. Zeroes `*buffer`. */
pslite_status memory_give_buffer(struct memory *memory, struct buffer *buffer, struct error *error);

/* Storage is memory of the pool for values that a server keeps. Like the caller's allocations, it
 * is not limited by the pool's size. The first function takes only memory that has its pages
 * already, and returns false if there is none. Storage that is put back keeps its pages, and
 * memory_trim leaves as many unused pages as storage takes. An empty buffer may be put back. */
bool memory_reuse_storage(struct memory *memory, size_t size, struct buffer *buffer);
pslite_status memory_get_storage(struct memory *memory, size_t size, struct buffer *buffer,
                                 struct error *error);
void memory_put_storage(struct memory *memory, struct buffer *buffer);

/* Call this about once a second. It frees the recycled buffers, large empty slabs and GPU
 * registrations that were not used during the last IDLE_TRIMS calls. That time is longer than the
 * pause between two training steps. */
#define IDLE_TRIMS 10
void memory_trim(struct memory *memory);

/* Fills in pinned_bytes, pinned_regions, registrations, held_bytes, pool_size and pool_bytes. The
 * first three count a region once for each domain. */
void memory_get_stats(struct memory *memory, pslite_stats *stats);

#endif
