/* A region is a range of memory that a van can use without a copy. It is shared with the peers on
 * this host, or registered with the node's network devices, or both. A region that the library has
 * mapped itself is called a slab.
 *
 * A registration domain is one device that memory is registered with; memory_attach adds one. These
 * rules let every van use every pinned region without asking which devices have it:
 * - A region with REGION_PINNED has a registration in every attached domain. If one domain refuses
 *   a region, the region is registered in none.
 * - A new domain is attached only after every REGION_PINNED region is registered in it.
 * - A region loses REGION_PINNED only when the last domain is detached.
 *
 * A region's address, size, kind, id and descriptor do not change while a reference is held. */
#ifndef PSLITE_MEMORY_REGION_H
#define PSLITE_MEMORY_REGION_H

#include "base/error.h"
#include "base/list.h"
#include "base/util.h"
#include "pslite/status.h"

#include <pthread.h>
#include <stdatomic.h>

#define MAX_DOMAINS 16

enum memory_kind { MEMORY_HOST, MEMORY_DEVICE };

/* The traits that a region has, or that a caller asks for. */
enum {
  REGION_SHARED = 1,   /* another process can map the region through `fd` */
  REGION_PINNED = 2,   /* the region is registered in every attached domain */
  REGION_WRITABLE = 4, /* a device may write to the region */
  /* The region is one van's own, as from memory_make_private_slab. It is registered in that van's
   * domain alone, so it never has REGION_PINNED. Peers have no access to it. */
  REGION_PRIVATE = 8
};

struct region {
  char *address;
  size_t size;
  atomic_uint traits; /* a slab may gain REGION_PINNED after a domain is attached */
  enum memory_kind kind;
  uint64_t id;            /* never 0, and never used twice within a node */
  int fd;                 /* a memfd of exactly `size` bytes that cannot shrink, or -1 */
  bool is_dmabuf;         /* the region lies on a GPU, and is registered through a dma-buf */
  uint64_t dmabuf_offset; /* where the region begins in that dma-buf */

  /* What region_pin_for_device has done to a slab. Only the slab's owner uses this field. */
  enum { PIN_UNTRIED, PIN_HELD, PIN_REFUSED } device_pin;
  int device; /* the GPU that the slab was pinned for, or that a MEMORY_DEVICE region lies on */

  /* The pages of a shared slab that region_detach has made private. Peers and devices still see
   * the old pages at these addresses. */
  atomic_size_t detached_count;
  _Atomic uint64_t *detached;  /* one bit for each page */
  pthread_mutex_t detach_lock; /* held while pages are detached or the region is being registered */

  /* Only src/memory uses the remaining fields. */
  atomic_size_t references;
  atomic_uint quarantines;
  bool owns_mapping; /* the region is a slab, not a range of the caller's memory */
  bool for_van;      /* the slab is a van's, not the pool's */
  bool is_transient; /* see transient.h */
  unsigned registration_count;
  void *registrations[MAX_DOMAINS]; /* by domain; NULL where the region is not registered */
  struct registry *registry;        /* NULL after the registry is destroyed */
  struct list entry;                /* in the registry's list, under the registry's lock */
};

/* A range of bytes, and the region that holds it. `region` is NULL for other memory. */
struct span {
  char *address;
  size_t size;
  struct region *region;
};

static inline bool region_has(const struct region *region, unsigned traits) {
  return (region->traits & traits) == traits;
}

/* Returns what the domain's registrar made for the region. The domain must be attached, and the
 * region must have REGION_PINNED or be a private slab of that domain. */
static inline void *region_registration(const struct region *region, unsigned domain) {
  return region->registrations[domain];
}

/* Any thread may take or drop a reference. Dropping the last one unpins the region, and unmaps it
 * if it is a slab. */
void region_hold(struct region *region);
void region_drop(struct region *region);

/* A quarantine protects a region that an unreachable peer may still be reading. Until it ends,
 * buffers that are freed in the region are neither reused nor released. Calls may be nested. The
 * caller must hold a reference. */
void region_quarantine(struct region *region);
void region_end_quarantine(struct region *region);

static inline bool region_quarantined(struct region *region) {
  return atomic_load(&region->quarantines) != 0;
}

/* Pins a slab for copies to and from any GPU. The slab stays pinned until it is freed. */
pslite_status region_pin_for_device(struct region *region, int device, struct error *error);

/* Allocates the pages of a part of a shared region, so that touching them cannot raise SIGBUS. An
 * arena does this by itself. Returns 0 or an errno. */
int region_commit(struct region *region, size_t offset, size_t size);

/* ---- Taking pages back from a peer (detach.c) ---- */

/* Makes the pages that a range of a shared slab touches private to this process. The pages keep
 * their content, but other processes that map the slab see no later write. Other threads may use
 * the pages during the call. Returns 0 or an errno. */
int region_detach(struct region *region, char *address, size_t size);

/* Shares the detached pages of a freed buffer again. Their content is lost. */
void region_reattach(struct region *region, char *address, size_t size);

/* Returns how many of the `size` bytes at `address` come before the first detached page. */
size_t region_attached_size(const struct region *region, const char *address, size_t size);

/* Returns how many of the `size` bytes at `address` a van can use without a copy. `address` must
 * lie in the region. */
static inline size_t region_reach(const struct region *region, const char *address, size_t size) {
  size = min_size(size, (size_t)(region->address + region->size - address));
  return LIKELY(!atomic_load(&region->detached_count))
             ? size
             : region_attached_size(region, address, size);
}

/* Call this after a device has written to a range. If pages were detached during the write, the
 * device wrote to the old pages, and this copies the bytes to the new ones. Returns 0 or an errno.
 */
int region_collect(const struct region *region, char *address, size_t size);

/* ---- Only for src/memory, which makes one of these calls at a time ---- */

/* Returns a region of memory that the caller owns, with one reference and no traits. Returns NULL
 * when out of memory. */
struct region *region_create(struct registry *registry, const void *address, size_t size);

/* Maps a slab with one reference. The slab gets all of `traits` except REGION_PINNED. */
pslite_status region_create_slab(struct registry *registry, size_t size, unsigned traits,
                                 bool for_van, struct region **slab, struct error *error);

#endif
