/* Answers requests from a store. An answer is a copy of the values, which later pushes cannot
 * change.
 *
 * A large answer can be copied in steps, between which its thread serves other requests. A store
 * has at most one such answer open, and finishes it before a later request or a round touches its
 * keys. The caller holds the store's lock. */
#ifndef PSLITE_TABLE_STORE_ANSWER_H
#define PSLITE_TABLE_STORE_ANSWER_H

#include "table/store.h"

/* A pull gets the values of `selection`, or is rejected for lack of memory. The answer may
 * overwrite the values that the request pushed. Only the request's own handler may allow steps. */
void store_answer(struct store *store, pslite_request *request, const struct selection *selection,
                  bool may_take_steps);

/* Finishes the open answer, if there is one. Call this before a round ends. */
void store_finish_answer(struct store *store);

/* The same, but only if the answer has one of these keys. Call this before a request uses them. */
void store_make_way(struct store *store, const struct selection *selection);

#endif
