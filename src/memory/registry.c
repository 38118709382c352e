#include "memory/registry.h"

#include "base/clock.h"
#include "memory/pages.h"

#include <errno.h>
#include <unistd.h>

static struct region *region_at(struct list *entry) {
  return CONTAINER_OF(entry, struct region, entry);
}

void registry_init(struct registry *registry) {
  *registry = (struct registry){.lock = PTHREAD_MUTEX_INITIALIZER};
  list_init(&registry->regions);
}

void registry_destroy(struct registry *registry) {
  for (struct list *entry; (entry = list_pop(&registry->regions));) {
    registry_unpin(registry, region_at(entry));
    region_at(entry)->registry = NULL;
  }
  pthread_mutex_destroy(&registry->lock);
}

/* ---- One region in one domain ---- */

/* What one registration counts against RLIMIT_MEMLOCK, which does not cover a GPU's memory. */
static size_t charge_of(const struct region *region) {
  return region->kind == MEMORY_HOST ? pages_spanned(region->address, region->size) : 0;
}

static size_t slab_size_of(const struct region *region) {
  return region->owns_mapping ? charge_of(region) : 0;
}

static size_t private_size_of(const struct region *region) {
  return region_has(region, REGION_PRIVATE) ? charge_of(region) : 0;
}

static int call_registrar(const struct registrar *registrar, const struct region *region,
                          int dmabuf, void **registration) {
  if (!region->is_dmabuf)
    return registrar->pin(registrar->context, region->address, region->size,
                          region->traits & (REGION_WRITABLE | REGION_PRIVATE), registration);
  if (!registrar->pin_dmabuf)
    return EOPNOTSUPP;
  return registrar->pin_dmabuf(registrar->context, dmabuf, region->dmabuf_offset, region->address,
                               region->size, registration);
}

/* A device would keep a slab's detached pages after region_reattach had replaced them, and would
 * then move bytes that the process does not see. So such a slab is refused with EBUSY. */
static int register_unless_detached(const struct registrar *registrar, struct region *region,
                                    int dmabuf, void **registration) {
  pthread_mutex_lock(&region->detach_lock);
  int number =
      region->detached_count ? EBUSY : call_registrar(registrar, region, dmabuf, registration);
  pthread_mutex_unlock(&region->detach_lock);
  return number;
}

static struct pin_result add_registration(struct registry *registry, unsigned index,
                                          struct region *region, int dmabuf) {
  struct domain *domain = &registry->domains[index];
  const struct registrar *registrar = &domain->registrar;
  void *registration = NULL;
  int number = register_unless_detached(registrar, region, dmabuf, &registration);
  if (number) {
    bool by_dmabuf = region->is_dmabuf && registrar->pin_dmabuf;
    return (struct pin_result){.number = number,
                               .domain = domain,
                               .call = by_dmabuf ? registrar->dmabuf_call : registrar->call,
                               .size = max_size(region->size, charge_of(region))};
  }
  region->registrations[index] = registration;
  if (region->registration_count++ == 0) {
    registry->pinned_slab_bytes += slab_size_of(region);
    registry->private_bytes += private_size_of(region);
  }
  registry->pinned_bytes += charge_of(region);
  registry->registrations++;
  domain->region_count++;
  return (struct pin_result){0};
}

static void end_registration(struct registry *registry, unsigned index, struct region *region) {
  struct domain *domain = &registry->domains[index];
  if (!region->registrations[index])
    return;
  domain->registrar.unpin(domain->registrar.context, region->registrations[index]);
  region->registrations[index] = NULL;
  if (--region->registration_count == 0) {
    region->traits &= ~(unsigned)REGION_PINNED;
    registry->pinned_slab_bytes -= slab_size_of(region);
    registry->private_bytes -= private_size_of(region);
  }
  registry->pinned_bytes -= charge_of(region);
  domain->region_count--;
}

/* ---- Domains ---- */

const struct domain *registry_next_domain(const struct registry *registry,
                                          const struct domain *after) {
  for (size_t i = after ? (size_t)(after - registry->domains) + 1 : 0; i < MAX_DOMAINS; i++)
    if (registry->domains[i].is_attached)
      return &registry->domains[i];
  return NULL;
}

bool registry_prepare_domain(struct registry *registry, const struct registrar *registrar,
                             unsigned *domain) {
  unsigned index = 0;
  while (index < MAX_DOMAINS && registry->domains[index].is_attached)
    index++;
  if (index == MAX_DOMAINS)
    return false;
  struct registrar *copy = &registry->domains[index].registrar;
  *copy = *registrar;
  if (!copy->max_size)
    copy->max_size = SIZE_MAX;
  if (!copy->max_count)
    copy->max_count = SIZE_MAX;
  *domain = index;
  return true;
}

/* A region keeps no descriptor of its dma-buf, so a later domain needs a new export. */
static struct pin_result extend_to_domain(struct registry *registry, unsigned domain,
                                          struct region *region) {
  int dmabuf = -1;
  struct error ignored = {0};
  if (region->is_dmabuf &&
      device_export_dmabuf(region->device, region->address, region->size, &dmabuf,
                           &region->dmabuf_offset, &ignored) != PSLITE_OK)
    return (struct pin_result){.number = EFAULT,
                               .domain = &registry->domains[domain],
                               .call = "exporting a dma-buf",
                               .size = region->size};
  struct pin_result result = add_registration(registry, domain, region, dmabuf);
  if (dmabuf >= 0)
    close(dmabuf);
  return result;
}

static void empty_domain(struct registry *registry, unsigned domain) {
  LIST_EACH (entry, &registry->regions)
    end_registration(registry, domain, region_at(entry));
}

/* The lock is held throughout. A transfer that drops a region's last reference therefore cannot
 * end, and its caller cannot unmap the memory, while that memory is being registered. */
struct pin_result registry_attach(struct registry *registry, unsigned domain) {
  struct pin_result result = {0};
  pthread_mutex_lock(&registry->lock);
  size_t pinned_before = registry->pinned_bytes;
  LIST_EACH (entry, &registry->regions)
    if (!result.number && region_has(region_at(entry), REGION_PINNED))
      result = extend_to_domain(registry, domain, region_at(entry));
  if (result.number) {
    result.undone = registry->pinned_bytes - pinned_before;
    empty_domain(registry, domain);
  } else {
    registry->domains[domain].is_attached = true;
    registry->domain_count++;
    registry->generation++;
  }
  pthread_mutex_unlock(&registry->lock);
  return result;
}

void registry_detach(struct registry *registry, unsigned domain) {
  pthread_mutex_lock(&registry->lock);
  empty_domain(registry, domain);
  registry->domains[domain].is_attached = false;
  registry->domains[domain].set_aside = 0;
  registry->domain_count--;
  registry->generation++;
  pthread_mutex_unlock(&registry->lock);
}

const struct registrar *registry_smallest_registrar(const struct registry *registry) {
  const struct registrar *smallest = &registry_next_domain(registry, NULL)->registrar;
  DOMAIN_EACH (domain, registry)
    if (domain->registrar.max_size < smallest->max_size)
      smallest = &domain->registrar;
  return smallest;
}

int registry_numa_node(const struct registry *registry) {
  const struct domain *first = registry_next_domain(registry, NULL);
  int node = first ? first->registrar.numa_node : -1;
  DOMAIN_EACH (domain, registry)
    if (domain->registrar.numa_node != node)
      return -1;
  return node;
}

/* ---- Regions ---- */

void registry_add(struct registry *registry, struct region *region) {
  region->id = ++registry->last_id;
  region->registry = registry;
  pthread_mutex_lock(&registry->lock);
  list_append(&registry->regions, &region->entry);
  if (region->for_van)
    registry->van_bytes += region->size;
  pthread_mutex_unlock(&registry->lock);
}

void registry_remove(struct registry *registry, struct region *region) {
  pthread_mutex_lock(&registry->lock);
  int64_t began = clock_now();
  registry_unpin(registry, region);
  if (region->is_transient) {
    registry->transient_unpin_time = clock_now() - began;
    registry->transient_bytes -= charge_of(region);
  }
  list_remove(&region->entry);
  if (region->for_van)
    registry->van_bytes -= region->size;
  pthread_mutex_unlock(&registry->lock);
}

bool registry_has(struct registry *registry, uint64_t id) {
  pthread_mutex_lock(&registry->lock);
  struct list *entry = registry->regions.next;
  while (entry != &registry->regions && region_at(entry)->id != id)
    entry = entry->next;
  pthread_mutex_unlock(&registry->lock);
  return entry != &registry->regions;
}

size_t registry_count_pinned(struct registry *registry, size_t *size) {
  size_t count = 0;
  *size = 0;
  pthread_mutex_lock(&registry->lock);
  LIST_EACH (entry, &registry->regions) {
    if (region_has(region_at(entry), REGION_PINNED)) {
      count++;
      *size += charge_of(region_at(entry));
    }
  }
  pthread_mutex_unlock(&registry->lock);
  return count;
}

struct pin_result registry_pin(struct registry *registry, struct region *region, int dmabuf) {
  struct pin_result result = {0};
  for (unsigned domain = 0; domain < MAX_DOMAINS && !result.number; domain++)
    if (registry->domains[domain].is_attached)
      result = add_registration(registry, domain, region, dmabuf);
  if (result.number) {
    result.undone = region->registration_count * charge_of(region);
    registry_unpin(registry, region);
  } else {
    /* The trait comes last, because other threads may be looking for pinned regions. */
    region->traits |= REGION_PINNED;
  }
  return result;
}

struct pin_result registry_pin_private(struct registry *registry, unsigned domain,
                                       struct region *slab) {
  return add_registration(registry, domain, slab, -1);
}

void registry_unpin(struct registry *registry, struct region *region) {
  for (unsigned domain = 0; region->registration_count; domain++)
    end_registration(registry, domain, region);
}
