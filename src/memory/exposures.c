#include "memory/exposures.h"

#include "base/text.h"
#include "memory/pages.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_EXPOSURES 256
#define TRIAL_SIZE (256 * KIB)

/* An allocation, or a range that the caller has registered. */
struct exposure {
  struct list entry;
  char *address;
  size_t size;
  uint64_t id;           /* of an allocation */
  size_t promises;       /* of a range */
  struct region *region; /* NULL if it is untried or refused */
  struct failure refusal;
  unsigned idle_trims;
};

static struct exposure *exposure_at(struct list *entry) {
  return CONTAINER_OF(entry, struct exposure, entry);
}

void exposures_init(struct exposures *exposures, struct registry *registry,
                    pthread_mutex_t *changes, struct log *log) {
  *exposures = (struct exposures){
      .registry = registry, .changes = changes, .log = log, .lock = PTHREAD_MUTEX_INITIALIZER};
  list_init(&exposures->entries);
}

/* Transfers that use the region hold their own references. */
static void forget(struct exposure *exposure) {
  if (exposure->region)
    region_drop(exposure->region);
  failure_clear(&exposure->refusal);
  list_remove(&exposure->entry);
  free(exposure);
}

void exposures_destroy(struct exposures *exposures) {
  LIST_EACH (entry, &exposures->entries)
    forget(exposure_at(entry));
  for (size_t device = 0; device < MAX_DEVICES; device++)
    for (size_t way = 0; way < DIRECT_WAY_COUNT; way++)
      failure_clear(&exposures->verdicts[device][way].failure);
  pthread_mutex_destroy(&exposures->lock);
}

static pslite_status out_of_memory(size_t size, struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY, "out of memory while registering %s on a GPU",
              size_text(size).text);
}

static struct exposure *add(struct exposures *exposures, const void *address, size_t size) {
  struct exposure *exposure = calloc(1, sizeof *exposure);
  if (!exposure)
    return NULL;
  exposure->address = (char *)address;
  exposure->size = size;
  list_append(&exposures->entries, &exposure->entry);
  return exposure;
}

/* ---- Registering ---- */

/* `fd` is a dma-buf of the range, or -1. */
static pslite_status pin(struct exposures *exposures, char *address, size_t size, int fd,
                         struct region **pinned, struct error *error) {
  struct registry *registry = exposures->registry;
  pthread_mutex_lock(exposures->changes);
  struct region *region = registry_add_range(registry, address, size);
  int number = region ? registry_pin_device(registry, region, fd) : ENOMEM;
  pthread_mutex_unlock(exposures->changes);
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
static pslite_status pin_by(struct exposures *exposures, enum direct_way way, int device,
                            char *address, size_t size, struct region **region,
                            struct error *error) {
  if (way == BY_PEERMEM)
    return pin(exposures, address, size, -1, region, error);
  if (!exposures->registry->registrar.pin_dmabuf)
    return FAIL(error, PSLITE_UNAVAILABLE, "libibverbs has no ibv_reg_dmabuf_mr");
  char *start = address - (uintptr_t)address % pages_size();
  size = pages_spanned(address, size);
  int fd = -1;
  pslite_status status = device_export_dmabuf(device, start, size, &fd, error);
  if (status != PSLITE_OK)
    return status;
  status = pin(exposures, start, size, fd, region, error);
  close(fd);
  return status;
}

static pslite_status try_way(struct exposures *exposures, enum direct_way way, int device,
                             const struct direct_trial *trial, struct error *error) {
  char *scratch = NULL;
  struct region *region = NULL;
  pslite_status status = device_allocate(device, TRIAL_SIZE, &scratch, error);
  if (status == PSLITE_OK)
    status = pin_by(exposures, way, device, scratch, TRIAL_SIZE, &region, error);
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

static pslite_status check_way(struct exposures *exposures, enum direct_way way, int device,
                               const struct direct_trial *trial, struct error *error) {
  struct verdict *verdict = &exposures->verdicts[device][way];
  if (!verdict->is_known) {
    verdict->is_known = true;
    pslite_status status = try_way(exposures, way, device, trial, error);
    if (status != PSLITE_OK)
      failure_record(&verdict->failure, status, error->text);
    else if (way == BY_DMABUF)
      log_write(exposures->log, PSLITE_LOG_INFO, "GPU %d uses GPUDirect RDMA through dma-buf",
                device);
  }
  return failure_report(&verdict->failure, error);
}

/* Frees the GPU's window on the bus of what no transfer is using. */
static bool make_room(struct exposures *exposures) {
  bool made = false;
  LIST_EACH (entry, &exposures->entries) {
    struct exposure *exposure = exposure_at(entry);
    if (exposure->region && exposure->region->references == 1) {
      region_drop(exposure->region);
      exposure->region = NULL;
      made = true;
    }
  }
  return made;
}

static pslite_status expose_by(struct exposures *exposures, enum direct_way way,
                               const struct device_buffer *buffer, struct exposure *exposure,
                               const struct direct_trial *trial, struct error *error) {
  int device = buffer->device;
  pslite_status status = check_way(exposures, way, device, trial, error);
  if (status != PSLITE_OK)
    return status;
  struct region *region = NULL;
  status = pin_by(exposures, way, device, exposure->address, exposure->size, &region, error);
  /* Such buffers are short-lived, and each refusal would cost the others their registrations. */
  if (status != PSLITE_OK && buffer->kind == DEVICE_POOLED)
    return FAIL(error, status, "%s. The driver may keep %s from adapters. Use cudaMalloc",
                error->text, device_kind_name(buffer->kind));
  if (status != PSLITE_OK && make_room(exposures))
    status = pin_by(exposures, way, device, exposure->address, exposure->size, &region, error);
  exposure->region = region;
  return status == PSLITE_OK
             ? status
             : FAIL(error, status,
                    "%s. If the GPU's BAR1 is full (nvidia-smi -q -d MEMORY), use smaller "
                    "allocations, or enable Resizable BAR",
                    error->text);
}

static pslite_status expose(struct exposures *exposures, const struct device_buffer *buffer,
                            struct exposure *exposure, const struct direct_trial *trial,
                            struct error *error) {
  int device = buffer->device;
  pslite_status status = device_check_direct(device, error);
  if (status != PSLITE_OK)
    return status;
  device_expose(buffer);
  if (expose_by(exposures, BY_DMABUF, buffer, exposure, trial, error) == PSLITE_OK)
    return PSLITE_OK;
  char first[ERROR_CAPACITY / 2] = "";
  text_append(first, sizeof first, "%s", error->text);
  bool is_news = !exposures->verdicts[device][BY_PEERMEM].is_known;
  if (expose_by(exposures, BY_PEERMEM, buffer, exposure, trial, error) != PSLITE_OK)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "GPUDirect RDMA does not work on GPU %d.\n  Through dma-buf: %s\n  Through "
                "nvidia-peermem: %s",
                device, first, error->text);
  log_write(exposures->log, is_news ? PSLITE_LOG_INFO : PSLITE_LOG_DEBUG,
            "GPU %d uses GPUDirect RDMA through nvidia-peermem, not dma-buf: %s", device, first);
  return PSLITE_OK;
}

/* ---- The cache ---- */

static bool covers(const struct exposure *exposure, struct span span) {
  size_t offset = (uintptr_t)span.address - (uintptr_t)exposure->address;
  return offset < exposure->size && span.size <= exposure->size - offset;
}

static bool overlaps(const struct exposure *exposure, const struct device_buffer *buffer) {
  uintptr_t ours = (uintptr_t)exposure->address, theirs = (uintptr_t)buffer->base;
  return ours < theirs + buffer->size && theirs < ours + exposure->size;
}

/* A buffer id says nothing of the rest of a mapped range, so that is known only by a promise. */
static struct exposure *find(struct exposures *exposures, const struct device_buffer *buffer,
                             struct span wanted) {
  struct list *head = &exposures->entries;
  for (struct list *entry = head->previous; entry != head; entry = entry->previous) {
    struct exposure *exposure = exposure_at(entry);
    if (covers(exposure, wanted) &&
        (buffer->kind == DEVICE_MAPPED ? exposure->promises != 0
                                       : !exposure->promises && exposure->id == buffer->id))
      return exposure;
  }
  return NULL;
}

static struct exposure *add_allocation(struct exposures *exposures,
                                       const struct device_buffer *buffer) {
  size_t count = 0;
  LIST_EACH (entry, &exposures->entries)
    count += !exposure_at(entry)->promises;
  LIST_EACH (entry, &exposures->entries) {
    struct exposure *old = exposure_at(entry);
    if (!old->promises && (count >= MAX_EXPOSURES || overlaps(old, buffer))) {
      forget(old);
      count--;
    }
  }
  struct exposure *exposure = add(exposures, buffer->base, buffer->size);
  if (exposure)
    exposure->id = buffer->id;
  return exposure;
}

static pslite_status get_locked(struct exposures *exposures, const struct device_buffer *buffer,
                                struct span wanted, const struct direct_trial *trial,
                                struct region **region, struct error *error) {
  struct exposure *exposure = find(exposures, buffer, wanted);
  if (!exposure && buffer->kind == DEVICE_MAPPED)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "%s may be remapped unseen, so GPUDirect RDMA uses it only between "
                "pslite_register and pslite_deregister. Register it, or use cudaMalloc",
                device_kind_name(buffer->kind));
  if (!exposure && !(exposure = add_allocation(exposures, buffer)))
    return out_of_memory(buffer->size, error);
  list_remove(&exposure->entry);
  list_append(&exposures->entries, &exposure->entry);
  exposure->idle_trims = 0;
  if (!exposure->region && exposure->refusal.status == PSLITE_OK &&
      expose(exposures, buffer, exposure, trial, error) != PSLITE_OK)
    failure_record(&exposure->refusal, PSLITE_UNAVAILABLE, error->text);
  if (!exposure->region)
    return failure_report(&exposure->refusal, error);
  region_hold(exposure->region);
  *region = exposure->region;
  return PSLITE_OK;
}

pslite_status exposures_get(struct exposures *exposures, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error) {
  *region = NULL;
  if (!exposures->registry->attached)
    return FAIL(error, PSLITE_UNAVAILABLE, "no RDMA device is open");
  if (buffer->kind == DEVICE_MANAGED)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "managed memory moves, so an adapter can't reach it. Use cudaMalloc");
  pthread_mutex_lock(&exposures->lock);
  pslite_status status = get_locked(exposures, buffer, wanted, trial, region, error);
  pthread_mutex_unlock(&exposures->lock);
  return status;
}

static struct exposure *find_promise(struct exposures *exposures, const void *address,
                                     size_t size) {
  LIST_EACH (entry, &exposures->entries) {
    struct exposure *exposure = exposure_at(entry);
    if (exposure->promises && exposure->address == address && exposure->size == size)
      return exposure;
  }
  return NULL;
}

pslite_status exposures_promise(struct exposures *exposures, const void *address, size_t size,
                                struct error *error) {
  pthread_mutex_lock(&exposures->lock);
  struct exposure *exposure = find_promise(exposures, address, size);
  if (!exposure)
    exposure = add(exposures, address, size);
  if (exposure)
    exposure->promises++;
  pthread_mutex_unlock(&exposures->lock);
  return exposure ? PSLITE_OK : out_of_memory(size, error);
}

bool exposures_end_promise(struct exposures *exposures, const void *address, size_t size) {
  pthread_mutex_lock(&exposures->lock);
  struct exposure *exposure = find_promise(exposures, address, size);
  bool found = exposure != NULL;
  if (found && --exposure->promises == 0)
    forget(exposure);
  pthread_mutex_unlock(&exposures->lock);
  return found;
}

void exposures_trim(struct exposures *exposures) {
  if (pthread_mutex_trylock(&exposures->lock) != 0)
    return;
  LIST_EACH (entry, &exposures->entries) {
    struct exposure *exposure = exposure_at(entry);
    if (!exposure->promises && ++exposure->idle_trims >= IDLE_TRIMS)
      forget(exposure);
  }
  pthread_mutex_unlock(&exposures->lock);
}
