/* The life of a region, from its entry in the registry to its last reference. */
#include "base/text.h"
#include "memory/pages.h"
#include "memory/registry.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void registry_init(struct registry *registry) {
  *registry = (struct registry){.lock = PTHREAD_MUTEX_INITIALIZER};
  list_init(&registry->regions);
}

void registry_destroy(struct registry *registry) {
  registry_detach(registry);
  for (struct list *entry; (entry = list_pop(&registry->regions));)
    CONTAINER_OF(entry, struct region, entry)->registry = NULL;
  pthread_mutex_destroy(&registry->lock);
}

void registry_attach(struct registry *registry, const struct registrar *registrar) {
  pthread_mutex_lock(&registry->lock);
  registry->registrar = *registrar;
  if (!registrar->max_size)
    registry->registrar.max_size = SIZE_MAX;
  if (!registrar->max_count)
    registry->registrar.max_count = SIZE_MAX;
  registry->attached = true;
  pthread_mutex_unlock(&registry->lock);
}

void registry_detach(struct registry *registry) {
  pthread_mutex_lock(&registry->lock);
  LIST_EACH (entry, &registry->regions)
    registry_unpin(registry, CONTAINER_OF(entry, struct region, entry));
  registry->attached = false;
  pthread_mutex_unlock(&registry->lock);
}

bool registry_has(struct registry *registry, uint64_t id) {
  pthread_mutex_lock(&registry->lock);
  struct list *entry = registry->regions.next;
  while (entry != &registry->regions && CONTAINER_OF(entry, struct region, entry)->id != id)
    entry = entry->next;
  pthread_mutex_unlock(&registry->lock);
  return entry != &registry->regions;
}

struct region *registry_add_range(struct registry *registry, const void *address, size_t size) {
  struct region *region = malloc(sizeof *region);
  if (!region)
    return NULL;
  *region = (struct region){.address = (char *)address,
                            .size = size,
                            .kind = MEMORY_HOST,
                            .id = ++registry->last_id,
                            .fd = -1,
                            .detach_lock = PTHREAD_MUTEX_INITIALIZER,
                            .references = 1,
                            .registry = registry};
  pthread_mutex_lock(&registry->lock);
  list_append(&registry->regions, &region->entry);
  pthread_mutex_unlock(&registry->lock);
  return region;
}

static pslite_status map_slab(struct region *slab, struct error *error) {
  bool shared = region_has(slab, REGION_SHARED);
  int number = shared ? pages_create_file(slab->size, &slab->fd) : 0;
  if (number == EFBIG)
    return FAIL(error, PSLITE_SYSTEM,
                "%s of shared memory is more than RLIMIT_FSIZE allows; to lift that limit: "
                "ulimit -f unlimited",
                size_text(slab->size).text);
  if (number)
    return FAIL_ERRNO(error, number, "memfd_create failed for %s of shared memory",
                      size_text(slab->size).text);
  number = shared ? pages_map_file(slab->fd, slab->size, &slab->address)
                  : pages_map_private(slab->size, &slab->address);
  if (number)
    return FAIL(error, PSLITE_NO_MEMORY,
                "mmap failed for a slab of %s: %s; check free memory, ulimit -v and "
                "vm.max_map_count",
                size_text(slab->size).text, errno_text(number).text);
  slab->owns_mapping = true;
  if (shared &&
      !(slab->detached = calloc(slab->size / pages_size() / 64 + 1, sizeof *slab->detached)))
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory for the record of a slab");
  return PSLITE_OK;
}

pslite_status registry_add_slab(struct registry *registry, size_t size, unsigned traits,
                                bool for_van, struct region **slab, struct error *error) {
  struct region *region = registry_add_range(registry, NULL, size);
  if (!region)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory for the record of a slab");
  region->traits = traits & ~(unsigned)REGION_PINNED;
  pslite_status status = map_slab(region, error);
  if (status != PSLITE_OK) {
    region_drop(region);
    return status;
  }
  if (registry->attached)
    pages_prefer_node(region->address, size, registry->registrar.numa_node);
  region->for_van = for_van;
  if (for_van)
    registry->van_bytes += size;
  *slab = region;
  return PSLITE_OK;
}

int registry_pin(struct registry *registry, struct region *region) {
  const struct registrar *registrar = &registry->registrar;
  void *registration = NULL;
  int number = registrar->pin(registrar->context, region->address, region->size,
                              region->traits & (REGION_WRITABLE | REGION_PRIVATE), &registration);
  if (number)
    return number;
  region->registration = registration;
  region->traits |= REGION_PINNED;
  size_t size = pages_spanned(region->address, region->size);
  registry->pinned_bytes += size;
  registry->pinned_slab_bytes += region->owns_mapping ? size : 0;
  registry->pinned_regions++;
  registry->registrations++;
  return 0;
}

int registry_pin_device(struct registry *registry, struct region *region, int fd) {
  const struct registrar *registrar = &registry->registrar;
  region->kind = MEMORY_DEVICE;
  region->is_dmabuf = fd >= 0;
  void *registration = NULL;
  int number = fd >= 0 ? registrar->pin_dmabuf(registrar->context, fd, region->address,
                                               region->size, &registration)
                       : registrar->pin(registrar->context, region->address, region->size,
                                        REGION_WRITABLE, &registration);
  if (number)
    return number;
  region->registration = registration;
  region->traits = REGION_PINNED | REGION_WRITABLE;
  registry->pinned_regions++;
  registry->registrations++;
  return 0;
}

void registry_unpin(struct registry *registry, struct region *region) {
  if (!region_has(region, REGION_PINNED))
    return;
  registry->registrar.unpin(registry->registrar.context, region->registration);
  region->registration = NULL;
  region->traits &= ~(unsigned)REGION_PINNED;
  size_t size = region->kind == MEMORY_HOST ? pages_spanned(region->address, region->size) : 0;
  registry->pinned_bytes -= size;
  registry->pinned_slab_bytes -= region->owns_mapping ? size : 0;
  registry->pinned_regions--;
}

static void leave_registry(struct registry *registry, struct region *region) {
  pthread_mutex_lock(&registry->lock);
  registry_unpin(registry, region);
  list_remove(&region->entry);
  if (region->for_van)
    registry->van_bytes -= region->size;
  pthread_mutex_unlock(&registry->lock);
}

void region_hold(struct region *region) {
  region->references++;
}

void region_drop(struct region *region) {
  if (--region->references)
    return;
  if (region->registry)
    leave_registry(region->registry, region);
  if (region->device_pin == PIN_HELD)
    device_unpin(region->pinned_device, region->address);
  if (region->owns_mapping)
    munmap(region->address, region->size);
  if (region->fd >= 0)
    close(region->fd);
  free((void *)region->detached);
  free(region);
}

void region_quarantine(struct region *region) {
  region->quarantines++;
}

void region_end_quarantine(struct region *region) {
  region->quarantines--;
}

pslite_status region_pin_for_device(struct region *region, int device, struct error *error) {
  int number = region_commit(region, 0, region->size);
  pslite_status status = number ? FAIL_ERRNO(error, number, "fallocate failed")
                                : device_pin(device, region->address, region->size, false, error);
  region->device_pin = status == PSLITE_OK ? PIN_HELD : PIN_REFUSED;
  region->pinned_device = device;
  return status;
}

int region_commit(struct region *region, size_t offset, size_t size) {
  return region->fd >= 0 ? pages_commit_file(region->fd, offset, size) : 0;
}
