/* Copies public structs that begin with their own size. A program that was built with older or
 * newer headers passes a smaller or larger struct than the library's. */
#ifndef PSLITE_BASE_SIZED_H
#define PSLITE_BASE_SIZED_H

#include "base/error.h"

#include <string.h>

pslite_status sized_read_other(void *ours, size_t size, const void *theirs, const char *type,
                               struct error *error);

/* Copies the caller's struct into the library's. Fields that the caller lacks become zero, and all
 * do if `theirs` is NULL. Fails if a field that the library lacks is not zero. `type` names the
 * struct in messages. */
static inline pslite_status sized_read(void *ours, size_t size, const void *theirs,
                                       const char *type, struct error *error) {
  if (UNLIKELY(!theirs || *(const size_t *)theirs != size))
    return sized_read_other(ours, size, theirs, type, error);
  memcpy(ours, theirs, size);
  return PSLITE_OK;
}

/* Copies the fields that both structs have into the caller's struct, and zeroes its other fields.
 * The caller's size field does not change. */
pslite_status sized_write(void *theirs, const void *ours, size_t size, const char *type,
                          struct error *error);

#endif
