/* Sizes the pool's slabs, pins them within the budget, and frees empty ones. */
#include "base/text.h"
#include "memory/pages.h"
#include "memory/pool.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first pinned slab is small, because all of its pages are allocated at once. An unpinned slab
 * gets its pages as they are used. */
#define FIRST_PINNED_SIZE (8 * MIB)
#define FIRST_UNPINNED_SIZE (64 * MIB)

static struct slab *slab_at(struct list *entry) {
  return CONTAINER_OF(entry, struct slab, entry);
}

static bool is_pinned(const struct slab *slab) {
  return region_has(slab->arena.region, REGION_PINNED);
}

/* The slab must be in neither the pool's list nor the index. */
static void free_slab(struct slab *slab) {
  struct region *region = slab->arena.region;
  arena_destroy(&slab->arena);
  region_drop(region);
  free(slab);
}

static pslite_status map_region(struct pool *pool, size_t size, unsigned traits,
                                struct region **region, struct error *error) {
  struct registry *registry = pool->budget->registry;
  struct error cause = {0};
  pslite_status status =
      region_create_slab(registry, size, REGION_SHARED | REGION_WRITABLE, false, region, &cause);
  if (status == PSLITE_OK)
    return status;
  if (status != PSLITE_SYSTEM || (traits & REGION_SHARED))
    return FAIL(error, status, "%s", cause.text);
  log_step(pool->log, PSLITE_STEP_STAGING,
           "the pool's memory is not shared: %s.\n  The job continues; values are copied to peers "
           "on this host.",
           cause.text);
  return region_create_slab(registry, size, REGION_WRITABLE, false, region, error);
}

static pslite_status make_slab(struct pool *pool, size_t size, unsigned traits, struct slab **slab,
                               struct error *error) {
  struct region *region = NULL;
  pslite_status status = map_region(pool, size, traits, &region, error);
  if (status != PSLITE_OK)
    return status;
  pages_prefer_node(region->address, size, registry_numa_node(pool->budget->registry));
  *slab = calloc(1, sizeof **slab);
  status = *slab ? arena_init(&(*slab)->arena, region, 0, size, error)
                 : FAIL(error, PSLITE_NO_MEMORY, "out of memory for the record of a slab");
  if (status != PSLITE_OK) {
    free(*slab);
    region_drop(region);
    return status;
  }
  list_init(&(*slab)->entry);
  return PSLITE_OK;
}

/* ---- Shrinking ---- */

static bool is_empty(struct slab *slab) {
  return !region_quarantined(slab->arena.region) && arena_empty(&slab->arena);
}

/* Frees an empty slab's pages now. Unmapping is not enough, because peers on this host may keep the
 * slab mapped for a while. */
static void release_pages(struct pool *pool, struct slab *slab) {
  struct region *region = slab->arena.region;
  if (region->references == 1)
    registry_unpin(pool->budget->registry, region);
  if (!is_pinned(slab))
    pages_release(region->address, region->size);
}

/* Frees the empty slabs that are `chosen`, and returns whether there were any. */
static bool free_empty(struct pool *pool, bool (*chosen)(const struct slab *slab)) {
  struct list leaving;
  list_init(&leaving);
  pthread_mutex_lock(&pool->lock);
  LIST_EACH (entry, &pool->slabs) {
    if (chosen(slab_at(entry)) && is_empty(slab_at(entry))) {
      index_remove(pool->index, slab_at(entry)->arena.region);
      list_remove(entry);
      list_append(&leaving, entry);
    }
  }
  pthread_mutex_unlock(&pool->lock);
  if (list_empty(&leaving))
    return false;
  LIST_EACH (entry, &leaving) {
    release_pages(pool, slab_at(entry));
    free_slab(slab_at(entry));
  }
  pool->refused = SIZE_MAX;
  return true;
}

static bool is_huge(const struct slab *slab) {
  return slab->made_for == OWNER_CALLER && slab->arena.committed > SLAB_HUGE_SIZE;
}

static bool is_big_and_idle(const struct slab *slab) {
  return slab->arena.committed > SLAB_KEPT_SIZE && slab->idle_trims >= IDLE_TRIMS;
}

void slabs_free_huge(struct pool *pool) {
  free_empty(pool, is_huge);
}

/* The oldest slabs keep as many unused pages as storage takes, for the values that replace it. */
void slabs_trim(struct pool *pool) {
  size_t to_keep = pool->stored;
  pthread_mutex_lock(&pool->lock);
  LIST_EACH (entry, &pool->slabs) {
    struct slab *slab = slab_at(entry);
    slab->idle_trims = is_empty(slab) && !to_keep ? slab->idle_trims + 1 : 0;
    to_keep = saturating_subtract(to_keep, slab->arena.committed - slab->arena.used);
  }
  pthread_mutex_unlock(&pool->lock);
  free_empty(pool, is_big_and_idle);
}

/* ---- Growing ---- */

static pslite_status no_pages(size_t size, struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY, "the host has no free memory for %s more of the pool",
              size_text(size).text);
}

/* Adds the slab to the pool and takes the first buffer from it. On failure it frees the slab. */
static pslite_status add_to_pool(struct pool *pool, struct slab *slab, size_t size,
                                 enum owner owner, struct buffer *buffer, struct error *error) {
  slab->made_for = owner;
  pslite_status status = index_add(pool->index, slab->arena.region, error);
  if (status == PSLITE_OK && !pool_add_slab(pool, slab, size, buffer)) {
    index_remove(pool->index, slab->arena.region);
    status = no_pages(size, error);
  }
  if (status != PSLITE_OK)
    free_slab(slab);
  return status;
}

struct slab_totals {
  size_t unpinned;
  size_t pinned;
  size_t pinned_empty;
  size_t pinned_for_library; /* the library's buffers, plus the free part of the library's slabs */
};

static struct slab_totals sum_slabs(struct pool *pool) {
  struct slab_totals totals = {0};
  pthread_mutex_lock(&pool->lock);
  LIST_EACH (entry, &pool->slabs) {
    struct slab *slab = slab_at(entry);
    size_t size = slab->arena.size;
    if (!is_pinned(slab)) {
      totals.unpinned += size;
      continue;
    }
    totals.pinned += size;
    totals.pinned_empty += is_empty(slab) ? size : 0;
    totals.pinned_for_library +=
        slab->lent + (slab->made_for == OWNER_LIBRARY ? size - slab->arena.used : 0);
  }
  pthread_mutex_unlock(&pool->lock);
  return totals;
}

static size_t halve(size_t size, size_t least) {
  return max_size(round_down(size / 2, pages_size()), least);
}

pslite_status slabs_add_unpinned(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                                 struct buffer *buffer, struct error *error) {
  size_t slab_size = max_size(max_size(size, FIRST_UNPINNED_SIZE), sum_slabs(pool).unpinned);
  for (;; slab_size = halve(slab_size, size)) {
    struct slab *slab = NULL;
    struct error cause = {0};
    pslite_status status = make_slab(pool, slab_size, traits, &slab, &cause);
    if (status == PSLITE_OK)
      return add_to_pool(pool, slab, size, owner, buffer, error);
    if (status != PSLITE_NO_MEMORY || slab_size == size)
      return FAIL(error, status, "%s", cause.text);
  }
}

/* Returns how much more the pool may pin before it reaches its size. Unless PSLITE_POOL_SIZE is
 * set, the size limits only the library's buffers, not the caller's. */
static size_t room_in_size(struct pool *pool, enum owner owner) {
  struct registry *registry = pool->budget->registry;
  if (pool->setting)
    return saturating_subtract(pool->setting, registry->pinned_slab_bytes);
  if (owner == OWNER_CALLER)
    return SIZE_MAX;
  return saturating_subtract(POOL_DEFAULT_SIZE,
                             sum_slabs(pool).pinned_for_library + registry->van_bytes);
}

static size_t room_to_pin(struct pool *pool, size_t size, enum owner owner) {
  size_t in_budget = saturating_subtract(budget_for_slabs(pool->budget, size),
                                         pool->budget->registry->pinned_slab_bytes);
  return round_down(min_size(in_budget, room_in_size(pool, owner)), pages_size());
}

/* The pool doubles while it is small, and then grows by a quarter. */
static size_t next_pinned_size(struct pool *pool, size_t size, size_t room) {
  size_t total = sum_slabs(pool).pinned;
  size_t step = max_size(max_size(FIRST_PINNED_SIZE, min_size(total, SLAB_HUGE_SIZE)), total / 4);
  /* Buffers often have the same size, so a multiple of that size wastes no pinned memory. */
  size_t unit = max_size(size, CHUNK_SIZE);
  step = max_size(step / unit, 1) * unit;
  /* If little room would be left, this slab takes it, since a very small slab is of little use. */
  return step > room || room - step < FIRST_PINNED_SIZE ? room : step;
}

static void report_smaller(struct pool *pool, size_t size, const char *cause, const char *fix) {
  pool->has_reported_smaller = true;
  log_step(pool->log, PSLITE_STEP_SMALLER_POOL,
           "the RDMA pool is %s, not %s: %s.\n  The job continues; large values are copied "
           "through the pool.\n  %s",
           size_text(size).text, size_text(pool_size(pool)).text, cause, fix);
}

void slabs_report_limit(struct pool *pool) {
  if (pool->has_reported_smaller)
    return;
  size_t size =
      max_size(budget_for_slabs(pool->budget, 0), pool->budget->registry->pinned_slab_bytes);
  if (size >= pool_size(pool))
    return;
  char limit[REFUSAL_CAPACITY];
  struct memlock memlock = budget_memlock(pool->budget);
  refusal_describe_limit(&memlock, limit, sizeof limit);
  report_smaller(pool, size, limit, memory_limit_fix());
}

/* Returns 0, or the errno of a refusal, which it explains in `why`. */
static int pin_region(struct pool *pool, struct region *region, char *why) {
  struct pin_result result = registry_pin(pool->budget->registry, region, -1);
  if (result.number)
    refusal_explain_pin(pool->budget, &result, why, REFUSAL_CAPACITY);
  return result.number;
}

/* Allocates the slab's pages and pins them. On failure it frees the slab. `*number` gets the errno
 * of a refusal. */
static pslite_status pin_slab(struct pool *pool, struct slab *slab, int *number, char *why,
                              struct error *error) {
  struct region *region = slab->arena.region;
  pslite_status status = PSLITE_OK;
  if (region_commit(region, 0, region->size) != 0)
    status = no_pages(region->size, error);
  else if ((*number = pin_region(pool, region, why)) != 0)
    status = PSLITE_UNAVAILABLE;
  slab->arena.committed = region->size;
  if (status != PSLITE_OK)
    free_slab(slab);
  return status;
}

/* Tries a slab of `wanted` bytes. While memory is short, it tries smaller ones, down to `size`. */
static pslite_status make_pinned(struct pool *pool, size_t size, size_t wanted, unsigned traits,
                                 struct slab **slab, char *why, struct error *error) {
  for (;; wanted = halve(wanted, size)) {
    int number = 0;
    pslite_status status = make_slab(pool, wanted, traits, slab, error);
    if (status == PSLITE_OK)
      status = pin_slab(pool, *slab, &number, why, error);
    if ((status != PSLITE_NO_MEMORY && number != ENOMEM) || wanted == size)
      return status;
  }
}

static void explain_no_room(struct pool *pool, size_t size, enum owner owner, char *why) {
  const struct registry *registry = pool->budget->registry;
  const struct registrar *registrar = registry_smallest_registrar(registry);
  const struct domain *full = budget_find_full_domain(pool->budget, 1);
  if (size > registrar->max_size)
    snprintf(why, REFUSAL_CAPACITY,
             "%s takes at most %s in one region (max_mr_size). Allocate smaller buffers, or "
             "register this one with pslite_register.",
             registrar->call, size_text(registrar->max_size).text);
  else if (full)
    refusal_explain_regions(full, full->region_count, why, REFUSAL_CAPACITY);
  else if (size > room_in_size(pool, owner))
    snprintf(why, REFUSAL_CAPACITY,
             "PSLITE_POOL_SIZE is %s, and the pool has pinned %s. Raise it, or leave it unset.",
             size_text(pool_size(pool)).text, size_text(registry->pinned_slab_bytes).text);
  else
    refusal_explain_budget(pool->budget, registrar->call, size, budget_for_slabs(pool->budget, 0),
                           why, REFUSAL_CAPACITY);
}

/* Returns the size of the largest slab that may be pinned now. It first frees the empty pinned
 * slabs, if that makes room for `size` bytes. */
static size_t make_room(struct pool *pool, size_t size, enum owner owner) {
  size_t largest =
      round_down(registry_smallest_registrar(pool->budget->registry)->max_size, pages_size());
  if (size > largest)
    return 0;
  size_t room = room_to_pin(pool, size, owner);
  if (room < size && room + sum_slabs(pool).pinned_empty >= size && free_empty(pool, is_pinned))
    room = room_to_pin(pool, size, owner);
  return budget_find_full_domain(pool->budget, 1) ? 0 : min_size(room, largest);
}

pslite_status slabs_add_pinned(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                               struct buffer *buffer, char *why, struct error *error) {
  why[0] = '\0';
  size_t room = make_room(pool, size, owner);
  if (room < size) {
    explain_no_room(pool, size, owner, why);
    return PSLITE_UNAVAILABLE;
  }
  if (size >= pool->refused) {
    memcpy(why, pool->refusal, REFUSAL_CAPACITY);
    return PSLITE_UNAVAILABLE;
  }
  size_t wanted = next_pinned_size(pool, size, room);
  struct slab *slab = NULL;
  pslite_status status = make_pinned(pool, size, wanted, traits, &slab, why, error);
  if (status == PSLITE_UNAVAILABLE) {
    pool->refused = size;
    memcpy(pool->refusal, why, REFUSAL_CAPACITY);
  }
  if (status == PSLITE_OK && !why[0])
    slabs_report_limit(pool);
  else if (why[0] && (status == PSLITE_OK || owner == OWNER_LIBRARY))
    report_smaller(pool, pool->budget->registry->pinned_slab_bytes, "a further slab was refused",
                   why);
  return status == PSLITE_OK ? add_to_pool(pool, slab, size, owner, buffer, error) : status;
}

/* Pins a slab that holds buffers already. If it cannot, it says why in `why` and returns false. */
static bool pin_in_use(struct pool *pool, struct slab *slab, char *why) {
  struct region *region = slab->arena.region;
  if (make_room(pool, region->size, OWNER_CALLER) < region->size) {
    explain_no_room(pool, region->size, OWNER_CALLER, why);
    return false;
  }
  int number = region_commit(region, 0, region->size);
  if (number)
    snprintf(
        why, REFUSAL_CAPACITY,
        "fallocate failed for a slab of %s: %s. Check free memory and the cgroup's memory.max.",
        size_text(region->size).text, errno_text(number).text);
  return !number && pin_region(pool, region, why) == 0;
}

/* Returns the next slab that is in use but not pinned, or NULL. `after` may be the list's head. */
static struct slab *next_unpinned(struct pool *pool, struct list *after) {
  pthread_mutex_lock(&pool->lock);
  struct list *entry = after->next;
  while (entry != &pool->slabs && (is_pinned(slab_at(entry)) || is_empty(slab_at(entry))))
    entry = entry->next;
  pthread_mutex_unlock(&pool->lock);
  return entry == &pool->slabs ? NULL : slab_at(entry);
}

void slabs_pin_all(struct pool *pool) {
  char why[REFUSAL_CAPACITY];
  for (struct slab *slab = next_unpinned(pool, &pool->slabs); slab;
       slab = next_unpinned(pool, &slab->entry))
    if (!pin_in_use(pool, slab, why))
      log_step(pool->log, PSLITE_STEP_STAGING,
               "memory that was allocated before the first RDMA link is not pinned. The job "
               "continues; RDMA copies it through the pool.\n  %s",
               why);
}

/* This does not call release_pages, because a peer's handler may still be reading the pages. */
void slabs_destroy(struct pool *pool) {
  for (struct list *entry; (entry = list_pop(&pool->slabs));) {
    index_remove(pool->index, slab_at(entry)->arena.region);
    free_slab(slab_at(entry));
  }
  pthread_mutex_destroy(&pool->lock);
}
