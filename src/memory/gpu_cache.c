#include "memory/gpu_cache.h"

#include "base/text.h"
#include "memory/pages.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_ALLOCATIONS 256
#define TRIAL_SIZE (256 * KIB)

/* An allocation, or a range that the caller has registered. */
struct cached_range {
  struct list entry;
  char *address;
  size_t size;
  uint64_t id;           /* of an allocation */
  size_t range_count;    /* of a range */
  struct region *region; /* NULL if it is untried or refused */
  struct failure refusal;
  unsigned idle_trims;
};

static struct cached_range *cached_at(struct list *entry) {
  return CONTAINER_OF(entry, struct cached_range, entry);
}

void gpu_cache_init(struct gpu_cache *cache, struct registry *registry, pthread_mutex_t *changes,
                    struct log *log) {
  *cache = (struct gpu_cache){
      .registry = registry, .changes = changes, .log = log, .lock = PTHREAD_MUTEX_INITIALIZER};
  list_init(&cache->entries);
}

/* Transfers that use the region hold their own references. */
static void forget(struct cached_range *cached) {
  if (cached->region)
    region_drop(cached->region);
  failure_clear(&cached->refusal);
  list_remove(&cached->entry);
  free(cached);
}

void gpu_cache_destroy(struct gpu_cache *cache) {
  LIST_EACH (entry, &cache->entries)
    forget(cached_at(entry));
  for (size_t device = 0; device < MAX_DEVICES; device++)
    for (size_t way = 0; way < DIRECT_WAY_COUNT; way++)
      failure_clear(&cache->verdicts[device][way].failure);
  pthread_mutex_destroy(&cache->lock);
}

static pslite_status out_of_memory(size_t size, struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY, "out of memory while registering %s on a GPU",
              size_text(size).text);
}

static struct cached_range *add(struct gpu_cache *cache, const void *address, size_t size) {
  struct cached_range *cached = calloc(1, sizeof *cached);
  if (!cached)
    return NULL;
  cached->address = (char *)address;
  cached->size = size;
  list_append(&cache->entries, &cached->entry);
  return cached;
}

/* ---- Registering ---- */

/* `fd` is a dma-buf of the range, or -1. */
static pslite_status pin(struct gpu_cache *cache, char *address, size_t size, int fd,
                         struct region **pinned, struct error *error) {
  struct registry *registry = cache->registry;
  pthread_mutex_lock(cache->changes);
  struct region *region = registry_add_range(registry, address, size);
  int number = region ? registry_pin_device(registry, region, fd) : ENOMEM;
  pthread_mutex_unlock(cache->changes);
  if (!number) {
    *pinned = region;
    return PSLITE_OK;
  }
  if (region)
    region_drop(region);
  return FAIL(error, PSLITE_UNAVAILABLE, "%s failed for %s of GPU memory: %s",
              fd >= 0 ? registry->registrar.dmabuf_call : registry->registrar.call,
              size_text(size).text, errno_text(number).text);
}

/* A dma-buf has whole pages, and the registration keeps it alive. */
static pslite_status pin_by(struct gpu_cache *cache, enum direct_way way, int device, char *address,
                            size_t size, struct region **region, struct error *error) {
  if (way == BY_PEERMEM)
    return pin(cache, address, size, -1, region, error);
  if (!cache->registry->registrar.pin_dmabuf)
    return FAIL(error, PSLITE_UNAVAILABLE, "libibverbs has no ibv_reg_dmabuf_mr");
  char *start = address - (uintptr_t)address % pages_size();
  size = pages_spanned(address, size);
  int fd = -1;
  pslite_status status = device_export_dmabuf(device, start, size, &fd, error);
  if (status != PSLITE_OK)
    return status;
  status = pin(cache, start, size, fd, region, error);
  close(fd);
  return status;
}

static pslite_status try_way(struct gpu_cache *cache, enum direct_way way, int device,
                             const struct direct_trial *trial, struct error *error) {
  char *scratch = NULL;
  struct region *region = NULL;
  pslite_status status = device_allocate(device, TRIAL_SIZE, &scratch, error);
  if (status == PSLITE_OK)
    status = pin_by(cache, way, device, scratch, TRIAL_SIZE, &region, error);
  if (status != PSLITE_OK)
    error_set(error, "%s. %s", error->text,
              way == BY_DMABUF ? DEVICE_DMABUF_FIX : DEVICE_PEERMEM_FIX);
  else
    status = trial->run(trial->context, device, (struct span){scratch, TRIAL_SIZE, region}, error);
  if (region)
    region_drop(region);
  device_free(device, scratch);
  return status;
}

static pslite_status check_way(struct gpu_cache *cache, enum direct_way way, int device,
                               const struct direct_trial *trial, struct error *error) {
  struct verdict *verdict = &cache->verdicts[device][way];
  if (!verdict->is_known) {
    verdict->is_known = true;
    pslite_status status = try_way(cache, way, device, trial, error);
    if (status != PSLITE_OK)
      failure_record(&verdict->failure, status, error->text);
    else if (way == BY_DMABUF)
      log_write(cache->log, PSLITE_LOG_INFO, "GPU %d uses GPUDirect RDMA through dma-buf", device);
  }
  return failure_report(&verdict->failure, error);
}

/* Frees the GPU's window on the bus of what no transfer is using. */
static bool make_room(struct gpu_cache *cache) {
  bool made = false;
  LIST_EACH (entry, &cache->entries) {
    struct cached_range *cached = cached_at(entry);
    if (cached->region && cached->region->references == 1) {
      region_drop(cached->region);
      cached->region = NULL;
      made = true;
    }
  }
  return made;
}

static pslite_status register_by(struct gpu_cache *cache, enum direct_way way,
                                 const struct device_buffer *buffer, struct cached_range *cached,
                                 const struct direct_trial *trial, struct error *error) {
  int device = buffer->device;
  pslite_status status = check_way(cache, way, device, trial, error);
  if (status != PSLITE_OK)
    return status;
  struct region *region = NULL;
  status = pin_by(cache, way, device, cached->address, cached->size, &region, error);
  /* Such buffers are short-lived, and each refusal would cost the others their registrations. */
  if (status != PSLITE_OK && buffer->kind == DEVICE_POOLED)
    return FAIL(error, status, "%s. The driver may keep %s from adapters. Use cudaMalloc",
                error->text, device_kind_name(buffer->kind));
  if (status != PSLITE_OK && make_room(cache))
    status = pin_by(cache, way, device, cached->address, cached->size, &region, error);
  cached->region = region;
  return status == PSLITE_OK
             ? status
             : FAIL(error, status,
                    "%s. If the GPU's BAR1 is full (nvidia-smi -q -d MEMORY), use smaller "
                    "allocations, or enable Resizable BAR",
                    error->text);
}

static pslite_status expose(struct gpu_cache *cache, const struct device_buffer *buffer,
                            struct cached_range *cached, const struct direct_trial *trial,
                            struct error *error) {
  int device = buffer->device;
  pslite_status status = device_check_direct(device, error);
  if (status != PSLITE_OK)
    return status;
  device_expose(buffer);
  if (register_by(cache, BY_DMABUF, buffer, cached, trial, error) == PSLITE_OK)
    return PSLITE_OK;
  char first[ERROR_CAPACITY / 2] = "";
  text_append(first, sizeof first, "%s", error->text);
  bool is_news = !cache->verdicts[device][BY_PEERMEM].is_known;
  if (register_by(cache, BY_PEERMEM, buffer, cached, trial, error) != PSLITE_OK)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "GPUDirect RDMA does not work on GPU %d.\n  Through dma-buf: %s\n  Through "
                "nvidia-peermem: %s",
                device, first, error->text);
  log_write(cache->log, is_news ? PSLITE_LOG_INFO : PSLITE_LOG_DEBUG,
            "GPU %d uses GPUDirect RDMA through nvidia-peermem, not dma-buf: %s", device, first);
  return PSLITE_OK;
}

/* ---- The cache ---- */

static bool covers(const struct cached_range *cached, struct span span) {
  size_t offset = (uintptr_t)span.address - (uintptr_t)cached->address;
  return offset < cached->size && span.size <= cached->size - offset;
}

static bool overlaps(const struct cached_range *cached, const struct device_buffer *buffer) {
  uintptr_t ours = (uintptr_t)cached->address, theirs = (uintptr_t)buffer->base;
  return ours < theirs + buffer->size && theirs < ours + cached->size;
}

/* A buffer id says nothing of the rest of a mapped range, so that is known only by a promise. */
static struct cached_range *find(struct gpu_cache *cache, const struct device_buffer *buffer,
                                 struct span wanted) {
  struct list *head = &cache->entries;
  for (struct list *entry = head->previous; entry != head; entry = entry->previous) {
    struct cached_range *cached = cached_at(entry);
    if (covers(cached, wanted) &&
        (buffer->kind == DEVICE_MAPPED ? cached->range_count != 0
                                       : !cached->range_count && cached->id == buffer->id))
      return cached;
  }
  return NULL;
}

static struct cached_range *add_allocation(struct gpu_cache *cache,
                                           const struct device_buffer *buffer) {
  size_t count = 0;
  LIST_EACH (entry, &cache->entries)
    count += !cached_at(entry)->range_count;
  LIST_EACH (entry, &cache->entries) {
    struct cached_range *old = cached_at(entry);
    if (!old->range_count && (count >= MAX_ALLOCATIONS || overlaps(old, buffer))) {
      forget(old);
      count--;
    }
  }
  struct cached_range *cached = add(cache, buffer->base, buffer->size);
  if (cached)
    cached->id = buffer->id;
  return cached;
}

static pslite_status get_locked(struct gpu_cache *cache, const struct device_buffer *buffer,
                                struct span wanted, const struct direct_trial *trial,
                                struct region **region, struct error *error) {
  struct cached_range *cached = find(cache, buffer, wanted);
  if (!cached && buffer->kind == DEVICE_MAPPED)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "%s may be remapped unseen, so GPUDirect RDMA uses it only between "
                "pslite_register and pslite_deregister. Register it, or use cudaMalloc",
                device_kind_name(buffer->kind));
  if (!cached && !(cached = add_allocation(cache, buffer)))
    return out_of_memory(buffer->size, error);
  list_remove(&cached->entry);
  list_append(&cache->entries, &cached->entry);
  cached->idle_trims = 0;
  if (!cached->region && cached->refusal.status == PSLITE_OK &&
      expose(cache, buffer, cached, trial, error) != PSLITE_OK)
    failure_record(&cached->refusal, PSLITE_UNAVAILABLE, error->text);
  if (!cached->region)
    return failure_report(&cached->refusal, error);
  region_hold(cached->region);
  *region = cached->region;
  return PSLITE_OK;
}

pslite_status gpu_cache_get(struct gpu_cache *cache, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error) {
  *region = NULL;
  if (!cache->registry->attached)
    return FAIL(error, PSLITE_UNAVAILABLE, "no RDMA device is open");
  if (buffer->kind == DEVICE_MANAGED)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "managed memory moves, so an adapter can't reach it. Use cudaMalloc");
  pthread_mutex_lock(&cache->lock);
  pslite_status status = get_locked(cache, buffer, wanted, trial, region, error);
  pthread_mutex_unlock(&cache->lock);
  return status;
}

static struct cached_range *find_range(struct gpu_cache *cache, const void *address, size_t size) {
  LIST_EACH (entry, &cache->entries) {
    struct cached_range *cached = cached_at(entry);
    if (cached->range_count && cached->address == address && cached->size == size)
      return cached;
  }
  return NULL;
}

pslite_status gpu_cache_add_range(struct gpu_cache *cache, const void *address, size_t size,
                                  struct error *error) {
  pthread_mutex_lock(&cache->lock);
  struct cached_range *cached = find_range(cache, address, size);
  if (!cached)
    cached = add(cache, address, size);
  if (cached)
    cached->range_count++;
  pthread_mutex_unlock(&cache->lock);
  return cached ? PSLITE_OK : out_of_memory(size, error);
}

bool gpu_cache_remove_range(struct gpu_cache *cache, const void *address, size_t size) {
  pthread_mutex_lock(&cache->lock);
  struct cached_range *cached = find_range(cache, address, size);
  bool found = cached != NULL;
  if (found && --cached->range_count == 0)
    forget(cached);
  pthread_mutex_unlock(&cache->lock);
  return found;
}

void gpu_cache_trim(struct gpu_cache *cache) {
  if (pthread_mutex_trylock(&cache->lock) != 0)
    return;
  LIST_EACH (entry, &cache->entries) {
    struct cached_range *cached = cached_at(entry);
    if (!cached->range_count && ++cached->idle_trims >= IDLE_TRIMS)
      forget(cached);
  }
  pthread_mutex_unlock(&cache->lock);
}
