/* The model of a server's state: a handler whose pushes its followers repeat, and its source.
 *
 * A value has a count for each worker, and then one more number. A push has 1 as its worker's
 * count, and says in that number which of the worker's pushes to the key it is. In the stored
 * value, that number counts the pushes that came out of turn. The rest of a value is padding. */
#ifndef PSLITE_TESTS_SIMULATION_MODEL_H
#define PSLITE_TESTS_SIMULATION_MODEL_H

#include "simulation/job.h"

struct model *model_serve(pslite_node *node);
/* After its node has ended. NULL is allowed. */
void model_destroy(struct model *model);
/* Returns the value of the key, or NULL if the store has none. */
const int32_t *model_find(const struct model *model, unsigned index);

/* Whether an export has records left to put. */
bool model_is_exporting(const struct model *model);

/* The keys are far apart, and each has its index in its lowest byte. */
static inline uint64_t key_at(unsigned index) {
  return (uint64_t)index << 20 | index;
}

#endif
