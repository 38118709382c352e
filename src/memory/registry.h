/* The registry lists every region of a node and every registration domain, and keeps the rule that
 * region.h states: a region with REGION_PINNED has a registration in each attached domain.
 *
 * The registry's owner makes one call at a time, unless a function says otherwise. */
#ifndef PSLITE_MEMORY_REGISTRY_H
#define PSLITE_MEMORY_REGISTRY_H

#include "memory/memory.h"

#include <pthread.h>

struct domain {
  struct registrar registrar;
  bool is_attached;
  atomic_size_t region_count; /* the registrations that the domain holds now */
  atomic_size_t set_aside;    /* see memory_set_aside; any thread may write it */
};

struct registry {
  /* Guards `regions`, and keeps the domains as they are while another thread removes a region. */
  pthread_mutex_t lock;
  struct list regions;
  struct domain domains[MAX_DOMAINS];
  uint64_t last_id;

  /* Any thread may read the fields below. Sizes count whole pages of host memory. */
  atomic_uint domain_count;
  atomic_uint generation;          /* grows whenever a domain is attached or detached */
  atomic_size_t pinned_bytes;      /* what the kernel charges: a region counts once per domain */
  atomic_size_t pinned_slab_bytes; /* the size of the registered slabs, each counted once */
  atomic_size_t private_bytes;     /* the part of those slabs that is REGION_PRIVATE */
  atomic_size_t van_bytes;         /* the size of the vans' slabs, registered or not */
  atomic_size_t registrations;     /* the total that were ever made */
  atomic_size_t transient_bytes;   /* the size of the transient regions, each counted once */
  _Atomic int64_t transient_unpin_time; /* how long the latest of them took to unpin */
};

/* Visits each attached domain. */
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name being declared
#define DOMAIN_EACH(domain, registry)                                                              \
  for (const struct domain *domain = registry_next_domain((registry), NULL); domain;               \
       domain = registry_next_domain((registry), domain))
// NOLINTEND(bugprone-macro-parentheses)

/* The outcome of a call that registers memory. A call that fails has undone all that it did. */
struct pin_result {
  int number;                  /* 0, or the errno of the refusal that the other fields describe */
  const struct domain *domain; /* the domain that refused */
  const char *call;
  size_t size;   /* of the region that was refused */
  size_t undone; /* the bytes that the call had pinned before the refusal */
};

void registry_init(struct registry *registry);

/* Regions that somebody still holds live on, with no registration. */
void registry_destroy(struct registry *registry);

/* ---- Domains ---- */

/* Returns the attached domain that follows `after`, or the first if `after` is NULL. Returns NULL
 * if there is none. */
const struct domain *registry_next_domain(const struct registry *registry,
                                          const struct domain *after);

/* Stores the registrar in an unused domain, which is not attached yet. Returns false if every
 * domain is in use. */
bool registry_prepare_domain(struct registry *registry, const struct registrar *registrar,
                             unsigned *domain);

/* Registers every REGION_PINNED region in a prepared domain, and then attaches the domain. */
struct pin_result registry_attach(struct registry *registry, unsigned domain);

/* Ends the domain's registrations. With the last domain, every region loses REGION_PINNED. */
void registry_detach(struct registry *registry, unsigned domain);

/* Returns the registrar with the least `max_size`. At least one domain must be attached. */
const struct registrar *registry_smallest_registrar(const struct registry *registry);

/* Returns the NUMA node of the attached domains, or -1 unless they all have the same one. */
int registry_numa_node(const struct registry *registry);

/* ---- Regions ---- */

/* Lists a new region, and gives it its id. */
void registry_add(struct registry *registry, struct region *region);

/* Unpins a region and removes it from the list. Any thread may call. */
void registry_remove(struct registry *registry, struct region *region);

/* Whether a region with that id is listed. Any thread may call. */
bool registry_has(struct registry *registry, uint64_t id);

/* Returns how many regions have REGION_PINNED, and sets `*size` to the host memory in them. */
size_t registry_count_pinned(struct registry *registry, size_t *size);

/* Registers a region in every attached domain and gives it REGION_PINNED. At least one domain must
 * be attached. `dmabuf` is the region's dma-buf if the region has `is_dmabuf`, and otherwise -1. */
struct pin_result registry_pin(struct registry *registry, struct region *region, int dmabuf);

/* Registers a REGION_PRIVATE slab in one domain. */
struct pin_result registry_pin_private(struct registry *registry, unsigned domain,
                                       struct region *slab);

/* Ends all of a region's registrations. No other thread may be using the region. */
void registry_unpin(struct registry *registry, struct region *region);

#endif
