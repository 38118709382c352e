/* A region is a range of memory that a van can reach without a copy: shared with the peers on this
 * host, registered with a device, or both. Its fields are fixed while a reference is held. */
#ifndef PSLITE_MEMORY_REGION_H
#define PSLITE_MEMORY_REGION_H

#include "base/error.h"
#include "base/list.h"
#include "base/util.h"
#include "pslite/status.h"

#include <pthread.h>
#include <stdatomic.h>

enum memory_kind { MEMORY_HOST, MEMORY_DEVICE };

/* What a region offers, or what is asked of one. */
enum {
  REGION_SHARED = 1,   /* `fd` maps it */
  REGION_PINNED = 2,   /* `registration` covers it */
  REGION_WRITABLE = 4, /* a device may write to it */
  REGION_PRIVATE = 8   /* when pinned, peers get no access: for message slots */
};

struct region {
  char *address;
  size_t size;
  atomic_uint traits; /* a slab may gain REGION_PINNED when a device is opened */
  enum memory_kind kind;
  uint64_t id;        /* never repeats within a node; not 0 */
  int fd;             /* a memfd of exactly `size` bytes, sealed against shrinking; or -1 */
  void *registration; /* the registrar's */
  bool is_dmabuf;     /* of a GPU's memory: how it is registered */

  /* Of a slab, by region_pin_for_device; its owner's. */
  enum { PIN_UNTRIED, PIN_HELD, PIN_REFUSED } device_pin;
  int pinned_device;

  /* Of a shared slab: the pages that region_detach has parted from `fd` and `registration`. */
  atomic_size_t detached_count;
  _Atomic uint64_t *detached; /* a bit for each page */
  pthread_mutex_t detach_lock;

  /* The rest is for src/memory alone. */
  atomic_size_t references;
  atomic_uint quarantines;
  bool owns_mapping;         /* a slab, not a range of the caller's */
  bool for_van;              /* made by memory_make_slab */
  struct registry *registry; /* NULL once that is gone */
  struct list entry;         /* in the registry, under its lock */
};

/* Bytes, and the region that holds them if there is one. */
struct span {
  char *address;
  size_t size;
  struct region *region;
};

/* References may be taken and dropped by any thread. Dropping the last one unpins and unmaps. */
void region_hold(struct region *region);
void region_drop(struct region *region);

/* A peer that we have lost touch with may still be reading this region. While it is quarantined,
 * what is freed in it is not reused or released. Calls nest; the caller holds a reference. */
void region_quarantine(struct region *region);
void region_end_quarantine(struct region *region);

static inline bool region_quarantined(struct region *region) {
  return atomic_load(&region->quarantines) != 0;
}

static inline bool region_has(const struct region *region, unsigned traits) {
  return (region->traits & traits) == traits;
}

/* ---- detach.c ---- */

/* Makes the pages that a range of a shared slab touches private to this process. They keep their
 * content, and whoever maps the slab's file sees no later write. Other threads may use the pages
 * meanwhile. Returns 0 or an errno. */
int region_detach(struct region *region, char *address, size_t size);

/* Shares again those of a freed buffer's pages that are detached, and forgets their content. */
void region_reattach(struct region *region, char *address, size_t size);

size_t region_attached_size(const struct region *region, const char *address, size_t size);

/* How many of `size` bytes from `address`, which lies in the region, a van can reach. */
static inline size_t region_reach(const struct region *region, const char *address, size_t size) {
  size = min_size(size, (size_t)(region->address + region->size - address));
  return LIKELY(!atomic_load(&region->detached_count))
             ? size
             : region_attached_size(region, address, size);
}

/* After a device has written to a range that was attached when it began: copies the bytes to those
 * pages that have been detached since. Returns 0 or an errno. */
int region_collect(const struct region *region, char *address, size_t size);

/* ---- region.c ---- */

/* Pins a slab, until it ends, for copies to and from any GPU. */
pslite_status region_pin_for_device(struct region *region, int device, struct error *error);

/* Gives pages to a part of a shared region, so that touching it can't raise SIGBUS. An arena does
 * this itself. Returns 0 or an errno. */
int region_commit(struct region *region, size_t offset, size_t size);

#endif
