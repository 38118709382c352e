/* The life of a region, from its creation to the drop of its last reference. */
#include "memory/region.h"

#include "base/text.h"
#include "memory/pages.h"
#include "memory/registry.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static struct region *allocate(const void *address, size_t size) {
  struct region *region = malloc(sizeof *region);
  if (region)
    *region = (struct region){.address = (char *)address,
                              .size = size,
                              .kind = MEMORY_HOST,
                              .fd = -1,
                              .detach_lock = PTHREAD_MUTEX_INITIALIZER,
                              .references = 1};
  return region;
}

struct region *region_create(struct registry *registry, const void *address, size_t size) {
  struct region *region = allocate(address, size);
  if (region)
    registry_add(registry, region);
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

pslite_status region_create_slab(struct registry *registry, size_t size, unsigned traits,
                                 bool for_van, struct region **slab, struct error *error) {
  struct region *region = allocate(NULL, size);
  if (!region)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory for the record of a slab");
  region->traits = traits & ~(unsigned)REGION_PINNED;
  pslite_status status = map_slab(region, error);
  if (status != PSLITE_OK) {
    region_drop(region);
    return status;
  }
  region->for_van = for_van;
  registry_add(registry, region);
  *slab = region;
  return PSLITE_OK;
}

void region_hold(struct region *region) {
  region->references++;
}

void region_drop(struct region *region) {
  if (--region->references)
    return;
  if (region->registry)
    registry_remove(region->registry, region);
  if (region->device_pin == PIN_HELD)
    device_unpin(region->device, region->address);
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
  region->device = device;
  return status;
}

int region_commit(struct region *region, size_t offset, size_t size) {
  return region->fd >= 0 ? pages_commit_file(region->fd, offset, size) : 0;
}
