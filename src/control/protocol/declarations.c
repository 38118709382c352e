#include "control/protocol/declarations.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DECLARATIONS 65536

const struct declaration *declarations_find(const struct declarations *declarations, uint32_t app) {
  for (size_t i = 0; i < declarations->count; i++)
    if (declarations->all[i].app == app)
      return &declarations->all[i];
  return NULL;
}

const struct declaration *declarations_add(struct declarations *declarations, uint32_t app,
                                           int worker_rank, const char *placement) {
  const struct declaration *first = declarations_find(declarations, app);
  if (first || declarations->count == MAX_DECLARATIONS)
    return first;
  struct declaration *all = realloc(declarations->all, (declarations->count + 1) * sizeof *all);
  if (!all)
    return NULL;
  declarations->all = all;
  struct declaration *added = &all[declarations->count++];
  *added = (struct declaration){app, worker_rank, ""};
  (void)snprintf(added->placement, sizeof added->placement, "%s", placement);
  return added;
}

void declarations_clear(struct declarations *declarations) {
  free(declarations->all);
  *declarations = (struct declarations){0};
}

pslite_status declarations_compare(const char *placement, int first_rank, const char *first,
                                   struct error *error) {
  if (strcmp(placement, first) == 0)
    return PSLITE_OK;
  return FAIL(error, PSLITE_INVALID,
              "this places the keys by %s, but worker %d has opened the same application with "
              "placement by %s, so they would look for a key on different servers. Use one "
              "placement for an application",
              placement, first_rank, first);
}
