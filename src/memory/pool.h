/* The pool: a few large slabs that hold the caller's allocations and the library's buffers.
 * pool.c cuts buffers from the slabs that there are; slabs.c adds and frees slabs. */
#ifndef PSLITE_MEMORY_POOL_H
#define PSLITE_MEMORY_POOL_H

#include "base/error.h"
#include "memory/arena.h"
#include "memory/index.h"
#include "memory/refusal.h"

#define POOL_DEFAULT_SIZE (256 * MIB)
/* An empty slab with more pages than this is freed after a while. */
#define SLAB_KEPT_SIZE (8 * MIB)
/* With more than this it is freed at once, when the caller frees its last allocation. */
#define SLAB_HUGE_SIZE (64 * MIB)

enum owner { OWNER_LIBRARY, OWNER_CALLER };

struct slab {
  struct list entry;
  struct arena arena;  /* the slab holds a reference to its region */
  enum owner made_for; /* both kinds of buffer may lie in it */
  size_t lent;         /* in the library's buffers */
  unsigned idle_trims; /* since a buffer was last cut from it */
};

struct pool {
  struct budget *budget;
  struct index *index;
  struct log *log;
  size_t setting; /* PSLITE_POOL_SIZE, or 0 */

  pthread_mutex_t lock; /* guards these two, and the slabs in the list with their traits */
  struct list slabs;    /* oldest first */
  size_t lent;

  /* The rest belongs to slabs.c. */
  atomic_size_t refused; /* the least size that the device has lately refused; or SIZE_MAX */
  char refusal[REFUSAL_CAPACITY]; /* why */
  bool has_reported_smaller;
};

/* ---- pool.c: any thread may call ---- */

void pool_init(struct pool *pool, struct budget *budget, struct index *index, struct log *log,
               size_t setting);

/* The most that the library's buffers and the vans' slabs may take together. */
size_t pool_size(const struct pool *pool);

enum pool_result { POOL_TAKEN, POOL_NEEDS_SLAB, POOL_FULL };

/* Cuts `size` bytes, which are whole pages, from a slab with `traits`. Only the library's buffers
 * can find the pool full. */
enum pool_result pool_take(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                           struct buffer *buffer);

/* Makes one of the library's buffers the caller's. */
void pool_disown(struct pool *pool, const struct buffer *buffer);

/* Returns whether that left a huge slab empty. */
bool pool_give(struct pool *pool, const struct buffer *buffer, enum owner owner);

size_t pool_lent(struct pool *pool);

/* Puts a new slab in the list, and cuts its first buffer. False if it has no pages for
 * that; the slab is then not in the list. */
bool pool_add_slab(struct pool *pool, struct slab *slab, size_t size, struct buffer *buffer);

/* ---- slabs.c: the owner makes one call at a time ---- */

/* As pool_take, from a further slab that is pinned. PSLITE_UNAVAILABLE means that none can be, and
 * is explained in `why` (of REFUSAL_CAPACITY). */
pslite_status slabs_add_pinned(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                               struct buffer *buffer, char *why, struct error *error);

/* As pool_take, from a further slab that is not. It is shared if it can be. */
pslite_status slabs_add_unpinned(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                                 struct buffer *buffer, struct error *error);

/* Pins the slabs that are in use and were made before the device was opened. */
void slabs_pin_all(struct pool *pool);

/* Reports PSLITE_STEP_SMALLER_POOL if the limit keeps the pool under its size. */
void slabs_report_limit(struct pool *pool);

/* Frees the empty slabs that are huge, or that are big and have long been idle. */
void slabs_free_huge(struct pool *pool);
void slabs_trim(struct pool *pool);

void slabs_destroy(struct pool *pool);

#endif
