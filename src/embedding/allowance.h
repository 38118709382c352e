/* How much memory the embedding tables and published tensors of one server may take. Two limits
 * apply: the setting PSLITE_TABLE_MEMORY, and what is free in the system (see system_memory.h).
 *
 * Room for rows is first promised, and later used or withdrawn. A promise leaves the system's
 * margin free. Other processes may take memory meanwhile, so each allocation is checked again,
 * against half of the margin. Any thread may call, with any lock held. */
#ifndef PSLITE_EMBEDDING_ALLOWANCE_H
#define PSLITE_EMBEDDING_ALLOWANCE_H

#include "base/error.h"
#include "embedding/system_memory.h"

#include <pthread.h>

struct allowance {
  uint64_t limit;       /* the setting, or UINT64_MAX */
  pthread_mutex_t lock; /* guards the rest */
  uint64_t used, promised;
  struct memory_files files; /* found at the first measurement */
  struct system_memory system;
  int64_t measured_at;
  uint64_t allocated; /* since then */
};

/* A `limit` of 0 means none. `proc` is as for memory_files_find. */
void allowance_init(struct allowance *allowance, uint64_t limit, const char *proc);
void allowance_destroy(struct allowance *allowance);

/* Promises `size` bytes, or fails with PSLITE_LIMIT. */
pslite_status allowance_promise(struct allowance *allowance, uint64_t size, struct error *error);

/* Counts `size` bytes as used at once, or fails with PSLITE_LIMIT. If the process has their pages
 * already, only the setting limits them. */
pslite_status allowance_take(struct allowance *allowance, uint64_t size, bool has_pages,
                             struct error *error);

/* Promises room for at most `count` things of `size` bytes, as far as room is plentiful. Returns
 * for how many. */
uint64_t allowance_offer(struct allowance *allowance, uint64_t count, uint64_t size);

/* Withdraws `promised` bytes, and adds `used`, which is negative for deleted rows. */
void allowance_settle(struct allowance *allowance, uint64_t promised, int64_t used);

/* Fails with PSLITE_LIMIT if the process should not allocate `size` more bytes now. */
pslite_status allowance_allocate(struct allowance *allowance, uint64_t size, struct error *error);

#endif
