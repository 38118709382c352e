/* Every region of a node, and the registrar that pins them. The owner makes one call at a time;
 * regions leave from any thread, with their last reference. */
#ifndef PSLITE_MEMORY_REGISTRY_H
#define PSLITE_MEMORY_REGISTRY_H

#include "base/error.h"
#include "memory/memory.h"

#include <pthread.h>

struct registry {
  pthread_mutex_t lock; /* guards `regions`, and keeps the registrar attached while one leaves */
  struct list regions;
  struct registrar registrar;
  uint64_t last_id;

  /* Any thread may read these. Sizes count whole pages. */
  atomic_bool attached;
  atomic_size_t pinned_bytes;
  atomic_size_t pinned_slab_bytes;
  atomic_size_t pinned_regions;
  atomic_size_t registrations;
  atomic_size_t van_bytes; /* in the slabs of memory_make_slab */
};

void registry_init(struct registry *registry);

/* Regions that are still held live on, unpinned. */
void registry_destroy(struct registry *registry);

void registry_attach(struct registry *registry, const struct registrar *registrar);
void registry_detach(struct registry *registry);

/* From any thread. */
bool registry_has(struct registry *registry, uint64_t id);

/* A region of the caller's memory, with one reference and no traits. NULL when out of memory. */
struct region *registry_add_range(struct registry *registry, const void *address, size_t size);

/* Maps a slab with one reference and `traits`, but for REGION_PINNED. Sets a message on failure. */
pslite_status registry_add_slab(struct registry *registry, size_t size, unsigned traits,
                                bool for_van, struct region **slab, struct error *error);

/* Both need a registrar, and a region that nobody else can reach. Returns 0 or an errno. */
int registry_pin(struct registry *registry, struct region *region);
void registry_unpin(struct registry *registry, struct region *region);

/* As registry_pin, for a GPU's memory, which RLIMIT_MEMLOCK does not cover. `fd` is a dma-buf of
 * the region, or -1. */
int registry_pin_device(struct registry *registry, struct region *region, int fd);

#endif
