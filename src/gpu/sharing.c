/* Mappings of other processes' allocations. The driver maps each once for the whole process, and
 * refuses a new allocation while its predecessor at the same address is mapped: so there is one
 * cache, keyed by the owner and its buffer id. */
#include "base/list.h"
#include "gpu/driver.h"

#include <pthread.h>
#include <stdlib.h>

#define MAX_MAPPINGS 256

struct mapping {
  struct list entry;
  struct device_origin origin;
  int device;
  uintptr_t address;
  unsigned users;
  int64_t used_at;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list mappings = {&mappings, &mappings}; /* the least recently used first */
static size_t mapping_count;

pslite_status device_export(const struct device_buffer *buffer, struct device_handle *handle,
                            struct error *error) {
  struct visit visit;
  pslite_status status = buffer->context ? driver_enter_context(buffer->context, &visit, error)
                                         : driver_enter(buffer->device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status =
      driver_check(driver.ipc_export(handle, (uintptr_t)buffer->base), "cuIpcGetMemHandle", error);
  driver_leave(&visit);
  return status;
}

static void unmap(struct mapping *mapping) {
  struct visit visit;
  struct error ignored = {0};
  if (driver_enter(mapping->device, &visit, &ignored) == PSLITE_OK) {
    driver.ipc_close(mapping->address);
    driver_leave(&visit);
  }
  list_remove(&mapping->entry);
  mapping_count--;
  free(mapping);
}

static bool replaces(const struct device_origin *new, const struct device_origin *old) {
  return new->process == old->process &&new->id != old->id &&new->base < old->base + old->size &&
         old->base < new->base + new->size;
}

static struct mapping *find(int device, const struct device_origin *origin) {
  for (struct list *entry = mappings.previous; entry != &mappings; entry = entry->previous) {
    struct mapping *mapping = CONTAINER_OF(entry, struct mapping, entry);
    if (mapping->origin.id == origin->id && mapping->origin.process == origin->process &&
        mapping->origin.size == origin->size && mapping->device == device)
      return mapping;
  }
  return NULL;
}

static pslite_status map(int device, const struct device_origin *origin, struct mapping **made,
                         struct error *error) {
  LIST_EACH (entry, &mappings) {
    struct mapping *old = CONTAINER_OF(entry, struct mapping, entry);
    if (!old->users && (mapping_count >= MAX_MAPPINGS || replaces(origin, &old->origin)))
      unmap(old);
  }
  struct mapping *mapping = calloc(1, sizeof *mapping);
  if (!mapping)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to note a mapping of a peer's GPU buffer");
  struct visit visit;
  pslite_status status = driver_enter(device, &visit, error);
  if (status == PSLITE_OK) {
    status =
        driver_check(driver.ipc_open(&mapping->address, origin->handle, DRIVER_IPC_ENABLES_PEERS),
                     "cuIpcOpenMemHandle", error);
    driver_leave(&visit);
  }
  if (status != PSLITE_OK) {
    free(mapping);
    return status;
  }
  mapping->origin = *origin;
  mapping->device = device;
  list_append(&mappings, &mapping->entry);
  mapping_count++;
  *made = mapping;
  return PSLITE_OK;
}

pslite_status device_fetch(struct device_queue *queue, int device, void *to,
                           const struct device_origin *origin, uint64_t offset, size_t size,
                           struct error *error) {
  pthread_mutex_lock(&lock);
  struct mapping *mapping = find(device, origin);
  pslite_status status = mapping ? PSLITE_OK : map(device, origin, &mapping, error);
  if (status == PSLITE_OK)
    mapping->users++;
  pthread_mutex_unlock(&lock);
  if (status != PSLITE_OK)
    return status;

  uint64_t number = 0;
  status = device_queue_copy(queue, DEVICE_WITHIN, to, (const void *)(mapping->address + offset),
                             size, &number, error);
  if (status == PSLITE_OK)
    status = device_queue_wait(queue, number, error);

  pthread_mutex_lock(&lock);
  mapping->users--;
  mapping->used_at = clock_now();
  list_remove(&mapping->entry);
  list_append(&mappings, &mapping->entry);
  pthread_mutex_unlock(&lock);
  return status;
}

bool device_unmap_idle(uint64_t process, int64_t time) {
  bool any_left = false;
  pthread_mutex_lock(&lock);
  LIST_EACH (entry, &mappings) {
    struct mapping *mapping = CONTAINER_OF(entry, struct mapping, entry);
    if (mapping->origin.process != process)
      continue;
    if (mapping->users || mapping->used_at >= time)
      any_left = true;
    else
      unmap(mapping);
  }
  pthread_mutex_unlock(&lock);
  return any_left;
}
