/* The stored values of the keys that one of a server's threads receives. The table gives each key a
 * position, and the store keeps the values in that order. Every function but the first three
 * needs `lock` to be held. store_answer.h has the functions for answers, store_round.h those for
 * rounds, and store_export.h, store_import.h and store_drop.h the shard operations. */
#ifndef PSLITE_TABLE_STORE_H
#define PSLITE_TABLE_STORE_H

#include "base/thread.h"
#include "cluster/cluster.h"
#include "reduce/loops.h"
#include "table/table.h"

#include <pthread.h>
#include <stdatomic.h>

/* A server that replaces a lost one cannot tell which keys were lost. So any key that it does not
 * hold may be one of them. All stores of a server read the same struct. */
struct value_loss {
  atomic_bool is_pending;   /* this server is a replacement, and the loss has not been accepted */
  atomic_bool is_from_load; /* the cause is rather a load that failed halfway */
  int server_rank;
  struct cluster *cluster;
  /* The map at the time of the loss. Shards that the server has gained since then are whole. */
  _Atomic(const struct shard_map *) map;
};

/* store_answer.c owns this. */
struct stepped_answer {
  pslite_request *request; /* NULL unless an answer is open */
  struct run run;
  char *buffer;
  size_t copied; /* in numbers */
  /* Only the store's own thread uses these. `loop` is NULL unless it has the task. */
  struct loop *loop;
  struct task task;
};

struct store {
  pthread_mutex_t lock;
  /* The loops for the numbers that workers send, and for those that `update` sees. Under
   * PSLITE_AVERAGE, both accumulate in a wider type. */
  const struct type_loops *type, *sum_type;
  const struct value_loss *loss;
  uint64_t layout; /* never 0; rises when keys move, which makes earlier selections invalid */
  pslite_rule rule;
  struct table table;
  struct mapped_array values;
  struct mapped_array push_counts; /* under PSLITE_AVERAGE, the divisor of each key's value */
  struct selection selection;      /* for a request that is served without releasing the lock */
  struct stepped_answer stepped;

  struct store_export *export; /* NULL unless one is open */
  /* An export begins when no push is partly applied. While it waits, no new push starts so. */
  size_t partial_pushes;
  bool awaits_export;
  const struct shard_set *dropped; /* NULL unless a drop has yet to remove some of these */
  bool is_loading;                 /* requests wait for `loaded` */
  pthread_cond_t loaded;

  /* The open round. */
  struct mapped_array sums;        /* laid out like `values`; zeros outside `round_keys` */
  struct mapped_array is_in_round; /* one byte for each key */
  struct selection round_keys;
  bool has_stale_round_keys; /* `is_in_round` has changed, and `round_keys` does not show that */
  /* A key is tentative if only the open round has pushed it. It is removed if the round fails. */
  struct mapped_array is_tentative; /* one byte for each key */
  size_t first_tentative;           /* no earlier key is tentative; SIZE_MAX if none is */
};

/* How much of a push has been applied: whole runs, and numbers of the next run. Starts zeroed. */
struct progress {
  size_t run, numbers;
};

void store_init(struct store *store, const struct loops *loops, pslite_type type, pslite_rule rule,
                const struct value_loss *loss);
void store_destroy(struct store *store);

/* Takes the lock on behalf of a request, once no load is replacing the store's keys. */
static inline void store_lock_for_request(struct store *store) {
  pthread_mutex_lock(&store->lock);
  while (UNLIKELY(store->is_loading))
    pthread_cond_wait(&store->loaded, &store->lock);
}

enum {
  SELECT_REPLACING = 1, /* the request does not need the keys' values, so they may have been lost */
  SELECT_FOR_ROUND = 2  /* new keys are tentative */
};

/* Finds a request's keys as table_select does, and makes room for the values of new keys. It
 * refuses a request that needs a lost value. */
pslite_status store_select(struct store *store, const pslite_request *request, unsigned flags,
                           struct selection *selection, struct error *error);

/* Applies the next `size` bytes of a push. */
void store_apply(struct store *store, const struct selection *selection, bool replaces,
                 struct progress *progress, const void *bytes, size_t size);

/* Returns the progress of a push whose first `offset` bytes have been applied. */
struct progress store_progress_at(const struct store *store, const struct selection *selection,
                                  size_t offset);

/* Returns where the key at `position` starts in `array`, which is `values` or `sums`. */
static inline void *store_address(const struct store *store, const struct mapped_array *array,
                                  size_t position) {
  return (char *)array->address + table_start(&store->table, position) * store->type->sum_size;
}

/* ---- For this folder only ---- */

/* Removes every key, and frees their memory. */
void store_clear(struct store *store);

/* Runs `loop` to combine the next `size` bytes of a push with `array`. */
void store_write(const struct store *store, const struct mapped_array *array, sum_loop loop,
                 const struct selection *selection, struct progress *progress, const char *bytes,
                 size_t size);

/* Writes a run's values to `out` in `type`, divided as the rule says. Returns where they end. */
char *store_read(const struct store *store, const struct type_loops *type, struct run run,
                 char *out);

/* Returns PSLITE_NO_MEMORY, with a message that gives the store's size. */
pslite_status store_refuse_growth(const struct store *store, struct error *error);

static inline size_t store_size(const struct store *store) {
  return table_start(&store->table, store->table.count) * store->type->sum_size;
}

static inline bool store_has_tentative(const struct store *store) {
  return store->first_tentative != SIZE_MAX;
}

/* The values of scattered keys are prefetched this many runs before they are needed. */
#define RUNS_AHEAD 24

static inline void store_prefetch(const struct store *store, const struct mapped_array *array,
                                  const struct selection *selection, size_t index) {
  if (index + RUNS_AHEAD < selection->count &&
      selection->runs[index + RUNS_AHEAD].position != ABSENT)
    __builtin_prefetch(store_address(store, array, selection->runs[index + RUNS_AHEAD].position));
}

#endif
