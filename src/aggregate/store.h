/* The stored values of the keys that one of a server's threads receives. The caller holds `lock`.
 */
#ifndef PSLITE_AGGREGATE_STORE_H
#define PSLITE_AGGREGATE_STORE_H

#include "aggregate/loops.h"
#include "aggregate/table.h"

#include <pthread.h>

struct store {
  pthread_mutex_t lock;
  const struct type_loops *type, *sum_type;
  pslite_rule rule;
  struct table table;
  struct growing values;
  struct growing pushes;      /* under PSLITE_AVERAGE, what to divide each key's value by */
  struct selection selection; /* for a request that is served in one go */

  /* The open round. */
  struct growing sums;     /* laid out as the values are; zeros outside `named` */
  struct growing is_named; /* a byte for each key */
  struct selection named;
};

/* How far through a selection a push has come. Starts zeroed. */
struct progress {
  size_t run, numbers;
};

void store_init(struct store *store, const struct loops *loops, pslite_type type, pslite_rule rule);
void store_destroy(struct store *store);

/* As table_select, and makes room for the values. */
pslite_status store_select(struct store *store, const pslite_request *request,
                           struct selection *selection);

/* Applies the next `size` bytes of a push. */
void store_apply(struct store *store, const struct selection *selection, struct progress *progress,
                 const void *bytes, size_t size);

/* Answers a request: a pull with the values of its selection. */
void store_answer(struct store *store, pslite_request *request, const struct selection *selection);

/* Takes a selection's keys into the open round. */
pslite_status store_name(struct store *store, const struct selection *selection);

/* Adds the next `size` bytes of a push to the round's sums. Its keys have been named. */
void store_sum(struct store *store, const struct selection *selection, struct progress *progress,
               const void *bytes, size_t size);

/* Where the value or the sum of the key at `position` starts in `array`. */
static inline void *store_place(const struct store *store, const struct growing *array,
                                size_t position) {
  return (char *)array->address + table_start(&store->table, position) * store->type->sum_size;
}

/* Under PSLITE_AVERAGE, turns the round's sums and its keys' values into means. */
void store_take_means(struct store *store, uint64_t worker_count);

/* Forgets the round, after applying it by the rule if `apply`. */
void store_end_round(struct store *store, bool apply);

#endif
