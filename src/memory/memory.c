/* Joins the parts of a node's memory, and decides which of them serves each call. */
#include "memory/memory.h"

#include "base/text.h"
#include "memory/allocations.h"
#include "memory/gpu_cache.h"
#include "memory/pages.h"
#include "memory/pool.h"
#include "memory/ranges.h"
#include "memory/recycler.h"
#include "memory/refusal.h"
#include "memory/transient.h"
#include "topology/topology.h"

#include <stdlib.h>
#include <string.h>

#define REACH_TRAITS (REGION_SHARED | REGION_PINNED)

/* Locks are taken in this order: the GPU cache's, `changes`, the pool's, the index's, the
 * registry's. */
struct memory {
  struct index index;
  _Alignas(CACHE_LINE) struct pool pool;
  _Alignas(CACHE_LINE) struct recycler recycler;
  struct allocations allocations;
  /* For each set of traits, the least size for which the pool has recently failed to grow, or
   * SIZE_MAX. */
  atomic_size_t failed_growth[REACH_TRAITS + 1];

  /* This lock guards the six fields below. It is held while memory is mapped or pinned, which can
   * take seconds, so the data path only tries it. */
  pthread_mutex_t changes;
  struct registry registry;
  struct budget budget;
  struct ranges ranges;
  struct transients transients;
  struct log *log;
  unsigned trims;

  struct gpu_cache gpu_cache;
  struct topology *topology;
};

/* Lets the pool try to grow again, after a change that may have made room. */
static void forget_refusals(struct memory *memory) {
  memory->pool.refused = SIZE_MAX;
  for (size_t i = 0; i < COUNT_OF(memory->failed_growth); i++)
    memory->failed_growth[i] = SIZE_MAX;
}

pslite_status memory_create(const struct settings *settings, struct log *log,
                            struct memory **memory, struct error *error) {
  struct topology *topology = topology_create(settings, log);
  struct memory *made = topology ? aligned_alloc(_Alignof(struct memory), sizeof *made) : NULL;
  *memory = made;
  if (!made) {
    topology_destroy(topology);
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory for a node's pool");
  }
  memset(made, 0, sizeof *made);
  made->topology = topology;
  pthread_mutex_init(&made->changes, NULL);
  made->log = log;
  registry_init(&made->registry);
  index_init(&made->index);
  made->budget.registry = &made->registry;
  made->ranges = (struct ranges){.budget = &made->budget, .index = &made->index, .log = log};
  made->transients =
      (struct transients){.budget = &made->budget, .log = log, .mode = settings->transient_pins};
  pool_init(&made->pool, &made->budget, &made->index, log, settings->pool_size);
  recycler_init(&made->recycler, settings->hold_limit);
  allocations_init(&made->allocations);
  gpu_cache_init(&made->gpu_cache, &made->registry, &made->changes, log);
  if (!settings->gpu_direct_far && settings->gpu_direct != GPU_DIRECT_REQUIRE)
    made->gpu_cache.topology = topology;
  char gpu[DEVICE_BUS_CAPACITY];
  device_current_bus(gpu);
  topology_set_gpu(topology, gpu);
  forget_refusals(made);
  return PSLITE_OK;
}

void memory_destroy(struct memory *memory) {
  if (!memory)
    return;
  allocations_destroy(&memory->allocations, &memory->recycler);
  recycler_destroy(&memory->recycler);
  gpu_cache_destroy(&memory->gpu_cache);
  ranges_destroy(&memory->ranges);
  slabs_destroy(&memory->pool);
  index_destroy(&memory->index);
  registry_destroy(&memory->registry);
  topology_destroy(memory->topology);
  pthread_mutex_destroy(&memory->changes);
  free(memory);
}

/* ---- For a van that registers memory ---- */

struct topology *memory_topology(const struct memory *memory) {
  return memory->topology;
}

/* Checks that a new domain can hold the regions that are pinned, and explains in `why` if not. */
static bool pinned_regions_fit(struct memory *memory, const struct domain *domain, char *why) {
  size_t size = 0;
  size_t count = registry_count_pinned(&memory->registry, &size);
  if (!budget_has_regions(domain, count))
    refusal_explain_regions(domain, count, why, REFUSAL_CAPACITY);
  else if (size && !budget_allows(&memory->budget, size))
    refusal_explain_budget(&memory->budget, domain->registrar.call, size, 0, why, REFUSAL_CAPACITY);
  else
    return true;
  return false;
}

static pslite_status attach_locked(struct memory *memory, const struct registrar *registrar,
                                   unsigned *domain, struct error *error) {
  struct registry *registry = &memory->registry;
  unsigned index = 0;
  if (!registry_prepare_domain(registry, registrar, &index))
    return FAIL(error, PSLITE_UNAVAILABLE,
                "can't use %s: a node registers memory with at most %d devices", registrar->call,
                MAX_DOMAINS);
  if (!registry->domain_count)
    budget_start(&memory->budget);
  char why[REFUSAL_CAPACITY];
  if (pinned_regions_fit(memory, &registry->domains[index], why)) {
    struct pin_result result = registry_attach(registry, index);
    if (!result.number) {
      *domain = index;
      return PSLITE_OK;
    }
    refusal_explain_pin(&memory->budget, &result, why, sizeof why);
  }
  return FAIL(error, PSLITE_UNAVAILABLE,
              "a further device can't be used, because it must register all the memory that is "
              "pinned already.\n  %s",
              why);
}

pslite_status memory_attach(struct memory *memory, const struct registrar *registrar,
                            unsigned *domain, struct error *error) {
  /* The program may have freed cached GPU memory, which the new device would then refuse. */
  if (memory->registry.domain_count)
    gpu_cache_drop_registrations(&memory->gpu_cache);
  pthread_mutex_lock(&memory->changes);
  pslite_status status = attach_locked(memory, registrar, domain, error);
  forget_refusals(memory);
  pthread_mutex_unlock(&memory->changes);
  return status;
}

void memory_pin_existing(struct memory *memory) {
  pthread_mutex_lock(&memory->changes);
  if (memory->registry.domain_count) {
    slabs_pin_all(&memory->pool);
    ranges_pin_all(&memory->ranges);
  }
  pthread_mutex_unlock(&memory->changes);
}

/* Regions lose REGION_PINNED with the last domain, so no search for that trait may be under way. */
static void detach_last(struct memory *memory, unsigned domain) {
  pthread_mutex_lock(&memory->pool.lock);
  pthread_rwlock_wrlock(&memory->index.lock);
  registry_detach(&memory->registry, domain);
  pthread_rwlock_unlock(&memory->index.lock);
  pthread_mutex_unlock(&memory->pool.lock);
}

void memory_detach(struct memory *memory, unsigned domain) {
  pthread_mutex_lock(&memory->changes);
  if (memory->registry.domain_count == 1)
    detach_last(memory, domain);
  else
    registry_detach(&memory->registry, domain);
  forget_refusals(memory);
  pthread_mutex_unlock(&memory->changes);
}

size_t memory_pin_room(struct memory *memory) {
  pthread_mutex_lock(&memory->changes);
  size_t room = budget_room(&memory->budget, 0);
  pthread_mutex_unlock(&memory->changes);
  return room;
}

size_t memory_pool_capacity(struct memory *memory) {
  pthread_mutex_lock(&memory->changes);
  size_t size = pool_size(&memory->pool);
  if (memory->registry.domain_count)
    size = min_size(
        size, max_size(budget_for_slabs(&memory->budget, 0), memory->registry.pinned_slab_bytes));
  pthread_mutex_unlock(&memory->changes);
  return size;
}

void memory_set_aside(struct memory *memory, unsigned domain, size_t size) {
  memory->registry.domains[domain].set_aside = size;
  forget_refusals(memory);
}

static pslite_status pin_van_slab(struct memory *memory, struct region *slab, unsigned domain,
                                  struct error *error) {
  struct registry *registry = &memory->registry;
  bool is_private = region_has(slab, REGION_PRIVATE);
  if (is_private ? !registry->domains[domain].is_attached : !registry->domain_count)
    return FAIL(error, PSLITE_UNAVAILABLE, "can't pin a slab: no device is open");
  int number = region_commit(slab, 0, slab->size);
  if (number)
    return FAIL(error, PSLITE_NO_MEMORY, "fallocate failed for a slab of %s: %s",
                size_text(slab->size).text, errno_text(number).text);
  struct pin_result result =
      is_private ? registry_pin_private(registry, domain, slab) : registry_pin(registry, slab, -1);
  if (result.number) {
    char why[REFUSAL_CAPACITY];
    refusal_explain_pin(&memory->budget, &result, why, sizeof why);
    return FAIL(error, PSLITE_UNAVAILABLE, "%s", why);
  }
  /* A van makes its private slab first. A report at that point would leave out its other slab. */
  if (!is_private)
    slabs_report_limit(&memory->pool);
  return PSLITE_OK;
}

/* `domain` matters only if `traits` has REGION_PRIVATE. */
static pslite_status make_van_slab(struct memory *memory, size_t size, unsigned traits,
                                   unsigned domain, struct region **slab, struct error *error) {
  struct registry *registry = &memory->registry;
  *slab = NULL;
  if (!size || size > PAGES_MAX_SIZE)
    return FAIL(error, PSLITE_INVALID, "can't make a slab of %zu bytes", size);
  pthread_mutex_lock(&memory->changes);
  pslite_status status = region_create_slab(registry, size, traits, true, slab, error);
  if (status == PSLITE_OK)
    pages_prefer_node((*slab)->address, size,
                      traits & REGION_PRIVATE ? registry->domains[domain].registrar.numa_node
                                              : registry_numa_node(registry));
  if (status == PSLITE_OK && (traits & (REGION_PINNED | REGION_PRIVATE)))
    status = pin_van_slab(memory, *slab, domain, error);
  pthread_mutex_unlock(&memory->changes);
  if (status != PSLITE_OK && *slab) {
    region_drop(*slab);
    *slab = NULL;
  }
  return status;
}

pslite_status memory_make_slab(struct memory *memory, size_t size, unsigned traits,
                               struct region **slab, struct error *error) {
  return make_van_slab(memory, size, traits & (REACH_TRAITS | REGION_WRITABLE), 0, slab, error);
}

pslite_status memory_make_private_slab(struct memory *memory, unsigned domain, size_t size,
                                       struct region **slab, struct error *error) {
  return make_van_slab(memory, size, REGION_PRIVATE | REGION_WRITABLE, domain, slab, error);
}

void memory_explain_refusal(struct memory *memory, unsigned domain, const char *call, size_t size,
                            int number, char *text, size_t capacity) {
  struct refusal refusal =
      refusal_gather(&memory->budget, &memory->registry.domains[domain], call, size, number);
  refusal.margin = size; /* drivers round the size of a queue up to a power of two */
  refusal_explain(&refusal, text, capacity);
}

void memory_describe_limit(char *text, size_t capacity) {
  struct memlock memlock = budget_read_memlock();
  refusal_describe_limit(&memlock, text, capacity);
}

/* ---- For the public interface ---- */

/* Takes a buffer from the pool, which grows if it must. Pinned slabs come first. The caller holds
 * `changes`. A library's buffer can fail with PSLITE_LIMIT or PSLITE_UNAVAILABLE and no message. */
static pslite_status take_growing(struct memory *memory, size_t size, unsigned traits,
                                  enum owner owner, struct buffer *buffer, struct error *error) {
  struct pool *pool = &memory->pool;
  char why[REFUSAL_CAPACITY] = "";
  if (memory->registry.domain_count) {
    enum pool_result result = pool_take(pool, size, traits | REGION_PINNED, owner, buffer);
    if (result != POOL_NEEDS_SLAB)
      return result == POOL_TAKEN ? PSLITE_OK : PSLITE_LIMIT;
    struct error cause = {0};
    pslite_status status = slabs_add_pinned(pool, size, traits, owner, buffer, why, &cause);
    if (status == PSLITE_OK)
      return status;
    if (status != PSLITE_UNAVAILABLE)
      text_escape_lines(why, sizeof why, cause.text, strlen(cause.text));
  }
  if (traits & REGION_PINNED)
    return PSLITE_UNAVAILABLE;
  enum pool_result result = pool_take(pool, size, traits, owner, buffer);
  if (result == POOL_FULL)
    return PSLITE_LIMIT;
  pslite_status status = result == POOL_TAKEN
                             ? PSLITE_OK
                             : slabs_add_unpinned(pool, size, traits, owner, buffer, error);
  if (status == PSLITE_OK && owner == OWNER_CALLER && memory->registry.domain_count)
    log_step(memory->log, PSLITE_STEP_STAGING,
             "an allocation of %s is not pinned. The job continues; RDMA copies it through the "
             "pool.\n  %s",
             size_text(size).text, why);
  return status;
}

static size_t whole_pages(size_t size) {
  return round_up(max_size(size, 1), pages_size());
}

static pslite_status take_for_caller(struct memory *memory, size_t size, struct buffer *buffer,
                                     struct error *error) {
  unsigned traits = memory->registry.domain_count ? REGION_PINNED : 0;
  if (pool_take(&memory->pool, size, traits, OWNER_CALLER, buffer) == POOL_TAKEN)
    return PSLITE_OK;
  pthread_mutex_lock(&memory->changes);
  pslite_status status = take_growing(memory, size, 0, OWNER_CALLER, buffer, error);
  pthread_mutex_unlock(&memory->changes);
  return status;
}

pslite_status memory_alloc(struct memory *memory, size_t size, void **address,
                           struct error *error) {
  if (!address)
    return FAIL(error, PSLITE_INVALID, "can't allocate: `address` is NULL");
  *address = NULL;
  /* The kernel would make a memfd larger than the host's memory, and then kill processes to fill
   * it. */
  if (size > SLAB_HUGE_SIZE && size > pages_on_host())
    return FAIL(error, PSLITE_NO_MEMORY, "can't allocate %s: the host has %s of memory and swap",
                size_text(size).text, size_text(pages_on_host()).text);
  struct buffer buffer = {0};
  pslite_status status = take_for_caller(memory, whole_pages(size), &buffer, error);
  if (status != PSLITE_OK)
    return FAIL(error, status, "can't allocate %s: %s", size_text(size).text, error->text);
  status = allocations_add(&memory->allocations, &buffer, error);
  if (status == PSLITE_OK)
    *address = buffer.address;
  else
    pool_give(&memory->pool, &buffer, OWNER_CALLER);
  return status;
}

pslite_status memory_free(struct memory *memory, void *address, struct error *error) {
  if (!address)
    return PSLITE_OK;
  struct buffer buffer;
  if (!allocations_remove(&memory->allocations, address, &buffer))
    return FAIL(error, PSLITE_INVALID,
                "can't free %p: it is freed already, or didn't come from this node's pslite_alloc "
                "or pslite_take_values",
                address);
  if (!buffer.region) {
    recycler_put(&memory->recycler, &buffer, false);
  } else if (pool_give(&memory->pool, &buffer, OWNER_CALLER) &&
             pthread_mutex_trylock(&memory->changes) == 0) {
    slabs_free_huge(&memory->pool);
    forget_refusals(memory);
    pthread_mutex_unlock(&memory->changes);
  }
  return PSLITE_OK;
}

pslite_status memory_register(struct memory *memory, const void *address, size_t size,
                              struct error *error) {
  struct device_buffer buffer;
  pslite_status status = device_locate(address, size, &buffer, error);
  if (status != PSLITE_OK || buffer.kind != DEVICE_NONE)
    return status == PSLITE_OK ? gpu_cache_add_range(&memory->gpu_cache, address, size, error)
                               : status;
  pthread_mutex_lock(&memory->changes);
  status = ranges_add(&memory->ranges, address, size, error);
  pthread_mutex_unlock(&memory->changes);
  return status;
}

pslite_status memory_deregister(struct memory *memory, const void *address, size_t size,
                                struct error *error) {
  if (gpu_cache_remove_range(&memory->gpu_cache, address, size))
    return PSLITE_OK;
  pthread_mutex_lock(&memory->changes);
  pslite_status status = ranges_remove(&memory->ranges, address, size, error);
  forget_refusals(memory);
  pthread_mutex_unlock(&memory->changes);
  return status;
}

/* ---- For the transport ---- */

struct region *memory_find(struct memory *memory, const void *address, unsigned traits) {
  return index_find(&memory->index, address, traits);
}

pslite_status memory_check_distance(struct memory *memory, int device, struct error *error) {
  return gpu_cache_check_distance(&memory->gpu_cache, device, error);
}

/* A slab is pinned whole or not at all, because its pages may be detached at any time. A range that
 * was found unfit for the transfer would be refused again. */
static struct region *pin_piece(struct memory *memory, char *address, size_t size,
                                unsigned traits) {
  if (size < MIN_TRANSIENT_SIZE || !transients_are_wanted(&memory->transients))
    return NULL;
  struct region *known = index_find(&memory->index, address, 0);
  if (known)
    region_drop(known);
  if (known || pthread_mutex_trylock(&memory->changes) != 0)
    return NULL;
  if (size > MAX_TRANSIENT_SIZE) /* leave no tail that is too short to pin */
    size = MAX_TRANSIENT_SIZE / (size < MAX_TRANSIENT_SIZE + MIN_TRANSIENT_SIZE ? 2 : 1);
  struct region *piece = transients_pin(&memory->transients, address, size, traits);
  pthread_mutex_unlock(&memory->changes);
  return piece;
}

struct region *memory_pin_transient(struct memory *memory, char *address, size_t size,
                                    unsigned traits, struct region **piece) {
  if (!*piece || (uintptr_t)address - (uintptr_t)(*piece)->address >= (*piece)->size) {
    memory_drop_transient(piece);
    *piece = pin_piece(memory, address, size, traits);
  }
  if (*piece)
    region_hold(*piece);
  return *piece;
}

pslite_status memory_expose(struct memory *memory, const struct device_buffer *buffer,
                            struct span wanted, const struct direct_trial *trial,
                            struct region **region, struct error *error) {
  return gpu_cache_get(&memory->gpu_cache, buffer, wanted, trial, region, error);
}

bool memory_has_region(struct memory *memory, uint64_t id) {
  return registry_has(&memory->registry, id);
}

/* Grows the pool for one of the library's buffers, unless that has lately failed or another thread
 * is changing the memory. The caller has another way, so the cause of a failure is dropped. */
static bool try_to_grow(struct memory *memory, size_t size, unsigned traits,
                        struct buffer *buffer) {
  atomic_size_t *failed_growth = &memory->failed_growth[traits & REACH_TRAITS];
  if (size >= *failed_growth || pthread_mutex_trylock(&memory->changes) != 0)
    return false;
  struct error ignored = {0};
  pslite_status status = take_growing(memory, size, traits, OWNER_LIBRARY, buffer, &ignored);
  if (status != PSLITE_OK && status != PSLITE_LIMIT)
    *failed_growth = size;
  pthread_mutex_unlock(&memory->changes);
  return status == PSLITE_OK;
}

bool memory_try_pool_buffer(struct memory *memory, size_t size, unsigned traits,
                            struct buffer *buffer) {
  *buffer = (struct buffer){0};
  if (size > PAGES_MAX_SIZE)
    return false;
  size = whole_pages(size);
  enum pool_result result = pool_take(&memory->pool, size, traits, OWNER_LIBRARY, buffer);
  return result == POOL_TAKEN ||
         (result == POOL_NEEDS_SLAB && try_to_grow(memory, size, traits, buffer));
}

pslite_status memory_get_buffer(struct memory *memory, size_t size, struct buffer *buffer,
                                struct error *error) {
  return recycler_get(&memory->recycler, size, buffer, error);
}

void memory_put_buffer(struct memory *memory, struct buffer *buffer) {
  if (buffer->region)
    pool_give(&memory->pool, buffer, OWNER_LIBRARY);
  else if (buffer->address)
    recycler_put(&memory->recycler, buffer, true);
  *buffer = (struct buffer){0};
}

pslite_status memory_give_buffer(struct memory *memory, struct buffer *buffer,
                                 struct error *error) {
  if (!buffer->address)
    return PSLITE_OK;
  pslite_status status = allocations_add(&memory->allocations, buffer, error);
  if (status != PSLITE_OK)
    return status;
  if (buffer->region)
    pool_disown(&memory->pool, buffer);
  else
    recycler_disown(&memory->recycler, buffer);
  *buffer = (struct buffer){0};
  return PSLITE_OK;
}

bool memory_reuse_storage(struct memory *memory, size_t size, struct buffer *buffer) {
  *buffer = (struct buffer){0};
  bool is_reused = pool_reuse(&memory->pool, whole_pages(size), REGION_PINNED, buffer) ||
                   pool_reuse(&memory->pool, whole_pages(size), 0, buffer);
  memory->pool.stored += buffer->capacity;
  return is_reused;
}

pslite_status memory_get_storage(struct memory *memory, size_t size, struct buffer *buffer,
                                 struct error *error) {
  pslite_status status = take_for_caller(memory, whole_pages(size), buffer, error);
  memory->pool.stored += status == PSLITE_OK ? buffer->capacity : 0;
  return status;
}

void memory_put_storage(struct memory *memory, struct buffer *buffer) {
  memory->pool.stored -= buffer->capacity;
  if (buffer->address)
    (void)pool_give(&memory->pool, buffer, OWNER_CALLER);
  *buffer = (struct buffer){0};
}

void memory_trim(struct memory *memory) {
  recycler_trim(&memory->recycler);
  gpu_cache_trim(&memory->gpu_cache);
  if (pthread_mutex_trylock(&memory->changes) != 0)
    return;
  slabs_trim(&memory->pool);
  if (++memory->trims % IDLE_TRIMS == 0)
    forget_refusals(memory);
  pthread_mutex_unlock(&memory->changes);
}

void memory_get_stats(struct memory *memory, pslite_stats *stats) {
  stats->pinned_bytes = memory->registry.pinned_bytes;
  stats->pinned_regions = 0;
  for (unsigned domain = 0; domain < MAX_DOMAINS; domain++)
    stats->pinned_regions += memory->registry.domains[domain].region_count;
  stats->held_bytes = recycler_held(&memory->recycler) + pool_lent(&memory->pool);
  stats->pool_size = pool_size(&memory->pool);
  stats->pool_bytes = pool_lent(&memory->pool);
  stats->registrations = memory->registry.registrations;
}
