/* A list of how each application's keys are placed on the servers, as declared by the first worker
 * that opened it. The scheduler tells every worker of each declaration, so that workers can still
 * check their own after the scheduler is lost. The list's owner does any locking. */
#ifndef PSLITE_CONTROL_PROTOCOL_DECLARATIONS_H
#define PSLITE_CONTROL_PROTOCOL_DECLARATIONS_H

#include "base/error.h"

#define PLACEMENT_CAPACITY 16
#define MOVABLE_PLACEMENT "hash"  /* the only one that follows the map of the shards */
#define CUSTOM_PLACEMENT "custom" /* a program's own; it is in no list, and compared with none */

struct declaration {
  uint32_t app;
  int worker_rank;
  char placement[PLACEMENT_CAPACITY];
};

/* A zeroed list is empty. */
struct declarations {
  struct declaration *all;
  size_t count;
};

/* Returns NULL if the application has no declaration. The result is valid until the next
 * addition. */
const struct declaration *declarations_find(const struct declarations *declarations, uint32_t app);

/* Returns the application's first declaration, which may be this one, or NULL if there is no room.
 */
const struct declaration *declarations_add(struct declarations *declarations, uint32_t app,
                                           int worker_rank, const char *placement);

void declarations_clear(struct declarations *declarations);

/* Returns PSLITE_INVALID, with a message that names both placements, if they differ. */
pslite_status declarations_compare(const char *placement, int first_rank, const char *first,
                                   struct error *error);

#endif
