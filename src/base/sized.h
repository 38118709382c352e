/* Public structs that carry their own size, as older and newer programs pass them. */
#ifndef PSLITE_BASE_SIZED_H
#define PSLITE_BASE_SIZED_H

#include "base/error.h"

#include <string.h>

pslite_status sized_read_other(void *ours, size_t size, const void *theirs, const char *type,
                               struct error *error);

/* Copies the caller's struct into ours. Fields that the caller doesn't know are zero, as all are if
 * `theirs` is NULL. Fields that we don't know must be zero. `type` names it in messages. */
static inline pslite_status sized_read(void *ours, size_t size, const void *theirs,
                                       const char *type, struct error *error) {
  if (UNLIKELY(!theirs || *(const size_t *)theirs != size))
    return sized_read_other(ours, size, theirs, type, error);
  memcpy(ours, theirs, size);
  return PSLITE_OK;
}

/* Fills as much of the caller's struct as both know, and zeroes its rest, but for its size. */
pslite_status sized_write(void *theirs, const void *ours, size_t size, const char *type,
                          struct error *error);

#endif
