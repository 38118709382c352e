#include "memory/pool.h"

void pool_init(struct pool *pool, struct budget *budget, struct index *index, struct log *log,
               size_t setting) {
  *pool = (struct pool){.budget = budget,
                        .index = index,
                        .log = log,
                        .setting = setting,
                        .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                        .refused = SIZE_MAX};
  list_init(&pool->slabs);
}

size_t pool_size(const struct pool *pool) {
  return pool->setting ? pool->setting : POOL_DEFAULT_SIZE;
}

static bool cut(struct slab *slab, size_t size, struct buffer *buffer) {
  char *address = arena_take(&slab->arena, size);
  if (!address)
    return false;
  slab->idle_trims = 0;
  *buffer = (struct buffer){.address = address, .capacity = size, .region = slab->arena.region};
  return true;
}

static void lend(struct pool *pool, struct slab *slab, size_t size) {
  slab->lent += size;
  pool->lent += size;
}

static enum pool_result take_locked(struct pool *pool, size_t size, unsigned traits,
                                    enum owner owner, struct buffer *buffer) {
  size_t in_use = pool->lent + pool->budget->registry->van_bytes;
  if (owner == OWNER_LIBRARY && size > saturating_subtract(pool_size(pool), in_use))
    return POOL_FULL;
  LIST_EACH (entry, &pool->slabs) {
    struct slab *slab = CONTAINER_OF(entry, struct slab, entry);
    struct region *region = slab->arena.region;
    if (region_has(region, traits) && !region_quarantined(region) && cut(slab, size, buffer)) {
      lend(pool, slab, owner == OWNER_LIBRARY ? size : 0);
      return POOL_TAKEN;
    }
  }
  return POOL_NEEDS_SLAB;
}

enum pool_result pool_take(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                           struct buffer *buffer) {
  pthread_mutex_lock(&pool->lock);
  enum pool_result result = take_locked(pool, size, traits, owner, buffer);
  pthread_mutex_unlock(&pool->lock);
  return result;
}

bool pool_reuse(struct pool *pool, size_t size, unsigned traits, struct buffer *buffer) {
  bool is_taken = false;
  pthread_mutex_lock(&pool->lock);
  LIST_EACH (entry, &pool->slabs) {
    struct slab *slab = CONTAINER_OF(entry, struct slab, entry);
    struct region *region = slab->arena.region;
    is_taken = region_has(region, traits) && !region_quarantined(region) &&
               arena_has_committed_run(&slab->arena, size) && cut(slab, size, buffer);
    if (is_taken)
      break;
  }
  pthread_mutex_unlock(&pool->lock);
  return is_taken;
}

bool pool_add_slab(struct pool *pool, struct slab *slab, size_t size, struct buffer *buffer) {
  /* Allocating the buffer's pages can take long, so it happens before the lock is taken. */
  if (!cut(slab, size, buffer))
    return false;
  pthread_mutex_lock(&pool->lock);
  lend(pool, slab, slab->made_for == OWNER_LIBRARY ? size : 0);
  list_append(&pool->slabs, &slab->entry);
  pthread_mutex_unlock(&pool->lock);
  return true;
}

/* Finds a buffer's slab. A slab stays in the list for as long as it holds a buffer. */
static struct slab *slab_of(struct pool *pool, const struct buffer *buffer) {
  struct list *entry = pool->slabs.next;
  while (CONTAINER_OF(entry, struct slab, entry)->arena.region != buffer->region)
    entry = entry->next;
  return CONTAINER_OF(entry, struct slab, entry);
}

static void end_loan(struct pool *pool, struct slab *slab, size_t size) {
  slab->lent -= size;
  pool->lent -= size;
}

void pool_disown(struct pool *pool, const struct buffer *buffer) {
  pthread_mutex_lock(&pool->lock);
  end_loan(pool, slab_of(pool, buffer), buffer->capacity);
  pthread_mutex_unlock(&pool->lock);
}

bool pool_give(struct pool *pool, const struct buffer *buffer, enum owner owner) {
  region_reattach(buffer->region, buffer->address, buffer->capacity);
  pthread_mutex_lock(&pool->lock);
  struct slab *slab = slab_of(pool, buffer);
  end_loan(pool, slab, owner == OWNER_LIBRARY ? buffer->capacity : 0);
  arena_give(&slab->arena, buffer->address, buffer->capacity);
  bool emptied = slab->made_for == OWNER_CALLER && slab->arena.committed > SLAB_HUGE_SIZE &&
                 arena_empty(&slab->arena);
  pthread_mutex_unlock(&pool->lock);
  return emptied;
}

size_t pool_lent(struct pool *pool) {
  pthread_mutex_lock(&pool->lock);
  size_t lent = pool->lent;
  pthread_mutex_unlock(&pool->lock);
  return lent;
}
