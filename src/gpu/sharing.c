/* Maps the GPU allocations of other processes. The driver maps an allocation once for the whole
 * process. It also refuses a new allocation while an older one from the same address is mapped. So
 * the process has one cache of mappings, whose key is the owner and its buffer id. */
#include "base/list.h"
#include "gpu/vendor.h"

#include <pthread.h>
#include <stdlib.h>

#define MAX_MAPPINGS 1024
#define IDLE_TIME (5 * SECOND)

struct device_mapping {
  struct list entry;
  struct device_origin origin;
  int device;
  char *address;
  unsigned users;
  int64_t used_at;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list mappings = {&mappings, &mappings}; /* the least recently used first */
static atomic_size_t mapping_count;                   /* may be read without the lock */

pslite_status device_export(const struct device_buffer *buffer, struct device_handle *handle,
                            struct error *error) {
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(buffer->device, buffer->context, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->ipc_export(buffer->base, handle, error);
  gpu_backend()->leave(&scope);
  return status;
}

static void unmap(struct device_mapping *mapping) {
  struct gpu_scope scope;
  struct error ignored = {0};
  if (gpu_backend()->enter(mapping->device, NULL, &scope, &ignored) == PSLITE_OK) {
    gpu_backend()->ipc_close(mapping->address);
    gpu_backend()->leave(&scope);
  }
  list_remove(&mapping->entry);
  mapping_count--;
  free(mapping);
}

/* Whether the owner must have freed `old`, because `later` lies at the same addresses. */
static bool replaces(const struct device_origin *later, const struct device_origin *old) {
  return later->process == old->process && later->id != old->id &&
         later->base < old->base + old->size && old->base < later->base + later->size;
}

static struct device_mapping *find(int device, const struct device_origin *origin) {
  for (struct list *entry = mappings.previous; entry != &mappings; entry = entry->previous) {
    struct device_mapping *mapping = CONTAINER_OF(entry, struct device_mapping, entry);
    if (mapping->origin.id == origin->id && mapping->origin.process == origin->process &&
        mapping->origin.size == origin->size && mapping->device == device)
      return mapping;
  }
  return NULL;
}

static pslite_status map(int device, const struct device_origin *origin,
                         struct device_mapping **made, struct error *error) {
  if ((origin->id & GPU_ID_TAG_MASK) != gpu_backend()->id_tag)
    return FAIL(error, PSLITE_UNAVAILABLE, "it is on a GPU of another vendor than %s",
                device_terms()->vendor);
  LIST_EACH (entry, &mappings) {
    struct device_mapping *old = CONTAINER_OF(entry, struct device_mapping, entry);
    if (!old->users && (mapping_count >= MAX_MAPPINGS || replaces(origin, &old->origin)))
      unmap(old);
  }
  struct device_mapping *mapping = calloc(1, sizeof *mapping);
  if (!mapping)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to note a mapping of a peer's GPU buffer");
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(device, NULL, &scope, error);
  if (status == PSLITE_OK) {
    status = gpu_backend()->ipc_open(&origin->handle, &mapping->address, error);
    gpu_backend()->leave(&scope);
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

pslite_status device_get_mapping(int device, const struct device_origin *origin,
                                 struct device_mapping **mapping, char **address,
                                 struct error *error) {
  pthread_mutex_lock(&lock);
  *mapping = find(device, origin);
  pslite_status status = *mapping ? PSLITE_OK : map(device, origin, mapping, error);
  if (status == PSLITE_OK) {
    (*mapping)->users++;
    *address = (*mapping)->address;
  }
  pthread_mutex_unlock(&lock);
  return status;
}

void device_put_mapping(struct device_mapping *mapping) {
  pthread_mutex_lock(&lock);
  mapping->users--;
  mapping->used_at = clock_now();
  list_remove(&mapping->entry);
  list_append(&mappings, &mapping->entry);
  pthread_mutex_unlock(&lock);
}

pslite_status device_fetch(struct device_queue *queue, int device, void *to,
                           const struct device_origin *origin, uint64_t offset, size_t size,
                           struct error *error) {
  struct device_mapping *mapping = NULL;
  char *address = NULL;
  pslite_status status = device_get_mapping(device, origin, &mapping, &address, error);
  if (status != PSLITE_OK)
    return status;
  uint64_t number = 0;
  status = device_queue_copy(queue, DEVICE_WITHIN, to, address + offset, size, &number, error);
  if (status == PSLITE_OK)
    status = device_queue_wait(queue, number, error);
  device_put_mapping(mapping);
  return status;
}

/* Another thread may hold the lock while it waits for the driver, and the next call will do. */
void device_unmap_idle(void) {
  if (!atomic_load(&mapping_count) || pthread_mutex_trylock(&lock) != 0)
    return;
  int64_t time = clock_now() - IDLE_TIME;
  LIST_EACH (entry, &mappings) {
    struct device_mapping *mapping = CONTAINER_OF(entry, struct device_mapping, entry);
    if (!mapping->users && mapping->used_at < time)
      unmap(mapping);
  }
  pthread_mutex_unlock(&lock);
}

void device_unmap_process(uint64_t process) {
  if (!atomic_load(&mapping_count))
    return;
  pthread_mutex_lock(&lock);
  LIST_EACH (entry, &mappings) {
    struct device_mapping *mapping = CONTAINER_OF(entry, struct device_mapping, entry);
    if (!mapping->users && (process == DEVICE_ANY_PROCESS || mapping->origin.process == process))
      unmap(mapping);
  }
  pthread_mutex_unlock(&lock);
}
