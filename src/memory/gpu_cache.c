#include "memory/gpu_cache.h"

#include "base/text.h"
#include "memory/pages.h"
#include "topology/topology.h"

#include <stdlib.h>
#include <unistd.h>

#define MAX_ALLOCATIONS 256
#define TRIAL_SIZE (256 * KIB)

/* One of the program's allocations on a GPU, or a range there that it gave to pslite_register. */
struct cached_range {
  struct list entry;
  char *address;
  size_t size;
  uint64_t id;           /* an allocation's buffer id */
  size_t range_count;    /* how often the range was registered; 0 for an allocation */
  struct region *region; /* NULL if registration is untried or was refused */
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

/* Transfers that use the entry's region hold their own references to it. */
static void reset(struct cached_range *cached) {
  if (cached->region)
    region_drop(cached->region);
  cached->region = NULL;
  failure_clear(&cached->refusal);
}

static void forget(struct cached_range *cached) {
  reset(cached);
  list_remove(&cached->entry);
  free(cached);
}

static void forget_verdicts(struct gpu_cache *cache) {
  for (size_t device = 0; device < MAX_DEVICES; device++) {
    for (size_t way = 0; way < DIRECT_WAY_COUNT; way++) {
      cache->verdicts[device][way].is_known = false;
      failure_clear(&cache->verdicts[device][way].failure);
    }
  }
}

void gpu_cache_destroy(struct gpu_cache *cache) {
  LIST_EACH (entry, &cache->entries)
    forget(cached_at(entry));
  forget_verdicts(cache);
  pthread_mutex_destroy(&cache->lock);
}

/* Makes every entry untried again. */
static void drop_registrations(struct gpu_cache *cache) {
  LIST_EACH (entry, &cache->entries)
    reset(cached_at(entry));
}

/* A thread that runs a trial holds the lock, and may be waiting for the van that calls here. */
void gpu_cache_drop_registrations(struct gpu_cache *cache) {
  struct timespec until;
  clock_gettime(CLOCK_REALTIME, &until);
  until.tv_sec++;
  if (pthread_mutex_timedlock(&cache->lock, &until) != 0)
    return;
  drop_registrations(cache);
  pthread_mutex_unlock(&cache->lock);
}

/* Trials and refusals hold only for the domains that were attached at the time. */
static void follow_domains(struct gpu_cache *cache) {
  unsigned generation = cache->registry->generation;
  if (LIKELY(generation == cache->generation))
    return;
  cache->generation = generation;
  drop_registrations(cache);
  forget_verdicts(cache);
}

static pslite_status no_domain(struct error *error) {
  return FAIL(error, PSLITE_UNAVAILABLE, "no RDMA device is open");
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

/* The caller holds `changes`. `dmabuf` is a dma-buf that has the range at `offset`, or -1. */
static pslite_status pin_locked(struct registry *registry, int device, struct span range,
                                int dmabuf, uint64_t offset, struct region **pinned,
                                struct error *error) {
  if (!registry->domain_count)
    return no_domain(error);
  DOMAIN_EACH (domain, registry)
    if (dmabuf >= 0 && !domain->registrar.pin_dmabuf)
      return FAIL(error, PSLITE_UNAVAILABLE, "the device's library lacks %s",
                  domain->registrar.dmabuf_call);
  struct region *region = region_create(registry, range.address, range.size);
  if (!region)
    return out_of_memory(range.size, error);
  region->kind = MEMORY_DEVICE;
  region->device = device;
  region->is_dmabuf = dmabuf >= 0;
  region->dmabuf_offset = offset;
  region->traits = REGION_WRITABLE;
  struct pin_result result = registry_pin(registry, region, dmabuf);
  if (!result.number) {
    *pinned = region;
    return PSLITE_OK;
  }
  region_drop(region);
  return FAIL(error, PSLITE_UNAVAILABLE, "%s failed for %s of GPU memory: %s", result.call,
              size_text(range.size).text, errno_text(result.number).text);
}

static pslite_status pin(struct gpu_cache *cache, int device, struct span range, int dmabuf,
                         uint64_t offset, struct region **pinned, struct error *error) {
  pthread_mutex_lock(cache->changes);
  pslite_status status = pin_locked(cache->registry, device, range, dmabuf, offset, pinned, error);
  pthread_mutex_unlock(cache->changes);
  return status;
}

/* A dma-buf covers whole pages. Its registrations keep it alive after its descriptor is closed. */
static pslite_status pin_by(struct gpu_cache *cache, enum direct_way way, int device, char *address,
                            size_t size, struct region **region, struct error *error) {
  if (way == BY_PEERMEM)
    return pin(cache, device, (struct span){address, size, NULL}, -1, 0, region, error);
  char *start = address - (uintptr_t)address % pages_size();
  size = pages_spanned(address, size);
  int fd = -1;
  uint64_t offset = 0;
  pslite_status status = device_export_dmabuf(device, start, size, &fd, &offset, error);
  if (status != PSLITE_OK)
    return status;
  status = pin(cache, device, (struct span){start, size, NULL}, fd, offset, region, error);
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
              way == BY_DMABUF ? device_terms()->dmabuf_fix : device_terms()->peermem_fix);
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

/* Ends the registrations that no transfer is using, because each takes a part of the GPU's limited
 * address window on the PCIe bus. Returns whether there were any. */
static bool make_room(struct gpu_cache *cache) {
  bool made = false;
  LIST_EACH (entry, &cache->entries) {
    struct cached_range *cached = cached_at(entry);
    if (cached->region && cached->region->references == 1) {
      reset(cached);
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
  /* Pooled buffers are short-lived. Making room for each one would keep ending the registrations of
   * all other buffers. */
  if (status != PSLITE_OK && buffer->kind == DEVICE_POOLED)
    return FAIL(error, status, "%s. The driver may keep %s from adapters. Use %s", error->text,
                device_kind_name(buffer->kind), device_terms()->allocator);
  if (status != PSLITE_OK && make_room(cache))
    status = pin_by(cache, way, device, cached->address, cached->size, &region, error);
  cached->region = region;
  return status == PSLITE_OK
             ? status
             : FAIL(error, status, "%s. %s", error->text, device_terms()->bus_window_fix);
}

/* A region is registered with every adapter or with none, so one that is near is enough. */
pslite_status gpu_cache_check_distance(struct gpu_cache *cache, int device, struct error *error) {
  if (!cache->topology)
    return PSLITE_OK;
  char gpu[DEVICE_BUS_CAPACITY], far[256] = "";
  device_bus(device, gpu);
  bool is_near = false;
  pthread_mutex_lock(cache->changes);
  DOMAIN_EACH (domain, cache->registry) {
    const char *adapter = domain->registrar.adapter;
    if (adapter && topology_is_too_far(cache->topology, adapter, gpu))
      text_append(far, sizeof far, "%s%s", far[0] ? ", " : "", adapter);
    else
      is_near = true;
  }
  pthread_mutex_unlock(cache->changes);
  if (is_near || !far[0])
    return PSLITE_OK;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "GPU %d shares no PCIe switch with %s, and GPUDirect RDMA through the processor is "
              "usually slower than a copy.\n  If another adapter is nearer, select the GPU before "
              "pslite_start. To use GPUDirect anyway, set PSLITE_GPU_DIRECT_FAR=1.",
              device, far);
}

static pslite_status register_by_either(struct gpu_cache *cache, const struct device_buffer *buffer,
                                        struct cached_range *cached,
                                        const struct direct_trial *trial, struct error *error) {
  int device = buffer->device;
  pslite_status status = device_check_direct(device, error);
  if (status == PSLITE_OK)
    status = gpu_cache_check_distance(cache, device, error);
  if (status != PSLITE_OK)
    return status;
  device_prepare_direct(buffer);
  if (register_by(cache, BY_DMABUF, buffer, cached, trial, error) == PSLITE_OK)
    return PSLITE_OK;
  char first[ERROR_CAPACITY / 2] = "";
  text_append(first, sizeof first, "%s", error->text);
  bool is_first_use = !cache->verdicts[device][BY_PEERMEM].is_known;
  if (register_by(cache, BY_PEERMEM, buffer, cached, trial, error) != PSLITE_OK)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "GPUDirect RDMA does not work on GPU %d.\n  Through dma-buf: %s\n  Through "
                "%s: %s",
                device, first, device_terms()->peermem, error->text);
  log_write(cache->log, is_first_use ? PSLITE_LOG_INFO : PSLITE_LOG_DEBUG,
            "GPU %d uses GPUDirect RDMA through %s, not dma-buf: %s", device,
            device_terms()->peermem, first);
  return PSLITE_OK;
}

/* Gives the entry a region, or records why it has none. */
static void register_entry(struct gpu_cache *cache, const struct device_buffer *buffer,
                           struct cached_range *cached, const struct direct_trial *trial) {
  struct error error = {0};
  if (register_by_either(cache, buffer, cached, trial, &error) != PSLITE_OK)
    failure_record(&cached->refusal, PSLITE_UNAVAILABLE, error.text);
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

/* An allocation is found by its buffer id. The program can remap a part of DEVICE_MAPPED memory
 * without changing that id, so such memory is found only within a range that it has registered. */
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
                "pslite_register and pslite_deregister. Register it, or use %s",
                device_kind_name(buffer->kind), device_terms()->allocator);
  if (!cached && !(cached = add_allocation(cache, buffer)))
    return out_of_memory(buffer->size, error);
  list_remove(&cached->entry);
  list_append(&cache->entries, &cached->entry);
  cached->idle_trims = 0;
  if (!cached->region && cached->refusal.status == PSLITE_OK)
    register_entry(cache, buffer, cached, trial);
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
  if (!cache->registry->domain_count)
    return no_domain(error);
  if (buffer->kind == DEVICE_MANAGED)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "managed memory moves, so an adapter can't reach it. Use %s",
                device_terms()->allocator);
  pthread_mutex_lock(&cache->lock);
  follow_domains(cache);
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
