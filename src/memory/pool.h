/* The pool is a few large slabs that hold the caller's allocations and the library's buffers.
 * pool.c takes buffers from the existing slabs, and slabs.c adds and frees slabs. */
#ifndef PSLITE_MEMORY_POOL_H
#define PSLITE_MEMORY_POOL_H

#include "base/error.h"
#include "memory/arena.h"
#include "memory/index.h"
#include "memory/refusal.h"

#define POOL_DEFAULT_SIZE (256 * MIB)
/* An empty slab is freed after IDLE_TRIMS if it has pages for more than this many bytes. */
#define SLAB_KEPT_SIZE (8 * MIB)
/* A slab with more than this is freed as soon as the caller frees its last allocation there. */
#define SLAB_HUGE_SIZE (64 * MIB)

enum owner { OWNER_LIBRARY, OWNER_CALLER };

struct slab {
  struct list entry;
  struct arena arena;  /* the slab holds a reference to its region */
  enum owner made_for; /* buffers of either owner may still lie in the slab */
  size_t lent;         /* the bytes in the library's buffers */
  unsigned idle_trims; /* the trims for which the slab has been empty */
};

struct pool {
  struct budget *budget;
  struct index *index;
  struct log *log;
  size_t setting; /* PSLITE_POOL_SIZE, or 0 */

  pthread_mutex_t lock; /* guards the next two fields, and the listed slabs and their traits */
  struct list slabs;    /* oldest first */
  size_t lent;

  atomic_size_t stored; /* the bytes in storage; see memory_get_storage */

  /* The owner of slabs.c guards the fields below. Any thread may reset `refused`. */
  atomic_size_t refused; /* the least size that a device has recently refused, or SIZE_MAX */
  char refusal[REFUSAL_CAPACITY]; /* the explanation of that refusal */
  bool has_reported_smaller;
};

/* ---- pool.c: any thread may call ---- */

void pool_init(struct pool *pool, struct budget *budget, struct index *index, struct log *log,
               size_t setting);

/* Returns the most that the library's buffers and the vans' slabs may take together. */
size_t pool_size(const struct pool *pool);

enum pool_result { POOL_TAKEN, POOL_NEEDS_SLAB, POOL_FULL };

/* Takes `size` bytes, which must be whole pages, from a slab that has `traits`. POOL_FULL applies
 * only to the library's buffers. */
enum pool_result pool_take(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                           struct buffer *buffer);

/* Does what pool_take does for the caller, but only with memory that has its pages already. */
bool pool_reuse(struct pool *pool, size_t size, unsigned traits, struct buffer *buffer);

/* Transfers one of the library's buffers to the caller. */
void pool_disown(struct pool *pool, const struct buffer *buffer);

/* Gives a buffer back. Returns whether its slab is now empty and larger than SLAB_HUGE_SIZE. */
bool pool_give(struct pool *pool, const struct buffer *buffer, enum owner owner);

size_t pool_lent(struct pool *pool);

/* Adds a new slab to the list, and takes the first buffer from it. If the host has no pages for the
 * buffer, this returns false and does not add the slab. */
bool pool_add_slab(struct pool *pool, struct slab *slab, size_t size, struct buffer *buffer);

/* ---- slabs.c: the owner makes one call at a time ---- */

/* Adds a pinned slab and takes a buffer from it. If no slab can be pinned, this returns
 * PSLITE_UNAVAILABLE and explains that in `why`, which holds REFUSAL_CAPACITY bytes, not in
 * `error`. */
pslite_status slabs_add_pinned(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                               struct buffer *buffer, char *why, struct error *error);

/* Adds an unpinned slab and takes a buffer from it. The slab is shared if that is possible. */
pslite_status slabs_add_unpinned(struct pool *pool, size_t size, unsigned traits, enum owner owner,
                                 struct buffer *buffer, struct error *error);

/* Pins the slabs that hold buffers but are not pinned, as far as the budget allows. */
void slabs_pin_all(struct pool *pool);

/* Reports PSLITE_STEP_SMALLER_POOL if RLIMIT_MEMLOCK keeps the pool below its size. */
void slabs_report_limit(struct pool *pool);

/* These free the empty slabs that pass SLAB_HUGE_SIZE, and those that pass SLAB_KEPT_SIZE. */
void slabs_free_huge(struct pool *pool);
void slabs_trim(struct pool *pool);

void slabs_destroy(struct pool *pool);

#endif
