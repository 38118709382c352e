/* How each application's keys are placed, as its first worker declared. The scheduler tells all
 * workers of each, so that they can still check their own once it is lost. */
#ifndef PSLITE_CONTROL_PROTOCOL_DECLARATIONS_H
#define PSLITE_CONTROL_PROTOCOL_DECLARATIONS_H

#include "base/error.h"

#define PLACEMENT_CAPACITY 16

struct declaration {
  uint32_t app;
  int worker_rank;
  char placement[PLACEMENT_CAPACITY];
};

/* Zeroed when empty. */
struct declarations {
  struct declaration *all;
  size_t count;
};

/* NULL if there is none. Valid until the next addition. */
const struct declaration *declarations_find(const struct declarations *declarations, uint32_t app);

/* Returns the application's first declaration, which may be this one, or NULL if there is no room.
 */
const struct declaration *declarations_add(struct declarations *declarations, uint32_t app,
                                           int worker_rank, const char *placement);

void declarations_clear(struct declarations *declarations);

/* PSLITE_INVALID, naming both, unless `placement` is the first worker's. */
pslite_status declarations_compare(const char *placement, int first_rank, const char *first,
                                   struct error *error);

#endif
