/* The stored values of the keys that one of a server's threads receives. The caller holds `lock`.
 */
#ifndef PSLITE_TABLE_STORE_H
#define PSLITE_TABLE_STORE_H

#include "base/error.h"
#include "reduce/loops.h"
#include "table/table.h"

#include <pthread.h>
#include <stdatomic.h>

struct loss {
  atomic_bool is_pending; /* this server is a replacement, and the loss has not been accepted */
  int rank;
};

struct store {
  pthread_mutex_t lock;
  /* Of the numbers that travel, and of those that `update` sees. Under PSLITE_AVERAGE both
   * accumulate in a wider type. */
  const struct type_loops *type, *sum_type;
  const struct loss *loss;
  uint64_t layout; /* rises when keys move, which outdates selections; never 0 */
  pslite_rule rule;
  struct table table;
  struct mapped_array values;
  struct mapped_array pushes; /* under PSLITE_AVERAGE, what to divide each key's value by */
  struct selection selection; /* for a request that is served in one go */

  /* The open round. */
  struct mapped_array sums;     /* laid out as the values are; zeros outside `named` */
  struct mapped_array is_named; /* a byte for each key */
  struct selection named;
  size_t first_tentative; /* no key before it is tentative; SIZE_MAX if none is */
  /* A byte for each key. A key that only the open round has pushed goes if the round fails. */
  struct mapped_array is_tentative;
};

/* How far through a selection a push has come. Starts zeroed. */
struct progress {
  size_t run, numbers;
};

void store_init(struct store *store, const struct loops *loops, pslite_type type, pslite_rule rule,
                const struct loss *loss);
void store_destroy(struct store *store);

enum {
  SELECT_REPLACING = 1, /* the keys' present values don't matter, so they may be lost ones */
  SELECT_FOR_ROUND = 2
};

/* As table_select, and makes room for the values. Refuses a request that needs a lost value. */
pslite_status store_select(struct store *store, const pslite_request *request, unsigned flags,
                           struct selection *selection, struct error *error);

/* Applies the next `size` bytes of a push. */
void store_apply(struct store *store, const struct selection *selection, bool replaces,
                 struct progress *progress, const void *bytes, size_t size);

struct progress store_progress_at(const struct store *store, const struct selection *selection,
                                  size_t offset);

/* Answers a request: a pull with the values of its selection. */
void store_answer(struct store *store, pslite_request *request, const struct selection *selection);

/* Takes a selection's keys into the open round. */
pslite_status store_name(struct store *store, const struct selection *selection,
                         struct error *error);

/* Adds the next `size` bytes of a push to the round's sums. Its keys have been named. */
void store_sum(struct store *store, const struct selection *selection, struct progress *progress,
               const void *bytes, size_t size);

/* Where the value or the sum of the key at `position` starts in `array`. */
static inline void *store_place(const struct store *store, const struct mapped_array *array,
                                size_t position) {
  return (char *)array->address + table_start(&store->table, position) * store->type->sum_size;
}

/* Under PSLITE_AVERAGE, turns the round's sums into means of `sum_type`, and puts a copy of each
 * key's present mean behind its sums. */
void store_take_means(struct store *store, uint64_t worker_count);

/* After store_take_means: where `update` finds and changes the value of the key at `position`. */
void *store_place_for_update(const struct store *store, size_t position);

enum round_outcome { ROUND_FAILED, ROUND_BY_RULE, ROUND_BY_UPDATE };

/* Applies the round, unless it has failed, and forgets it. */
void store_end_round(struct store *store, enum round_outcome outcome);

#endif
