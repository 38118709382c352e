#include "base/sized.h"

/* No public struct will grow this large, so a larger size means that the field was never set. */
#define MAX_STRUCT_SIZE (4 * KIB)

static pslite_status check_size(size_t size, const char *type, struct error *error) {
  if (size < sizeof(size_t) || size > MAX_STRUCT_SIZE)
    return FAIL(error, PSLITE_INVALID, "%s.struct_size is %zu: set it to sizeof(%s)", type, size,
                type);
  return PSLITE_OK;
}

pslite_status sized_read_other(void *ours, size_t size, const void *theirs, const char *type,
                               struct error *error) {
  memset(ours, 0, size);
  if (theirs) {
    size_t their_size = *(const size_t *)theirs;
    pslite_status status = check_size(their_size, type, error);
    if (status != PSLITE_OK)
      return status;
    for (size_t i = size; i < their_size; i++)
      if (((const char *)theirs)[i] != 0)
        return FAIL(error, PSLITE_INVALID,
                    "%s has a field set at byte %zu, and this release of pslite knows only the "
                    "first %zu: zero the fields that you don't use, or run with a newer pslite",
                    type, i, size);
    memcpy(ours, theirs, min_size(size, their_size));
  }
  *(size_t *)ours = size;
  return PSLITE_OK;
}

pslite_status sized_write(void *theirs, const void *ours, size_t size, const char *type,
                          struct error *error) {
  if (!theirs)
    return FAIL(error, PSLITE_INVALID, "the %s to fill is NULL", type);
  size_t their_size = *(size_t *)theirs;
  pslite_status status = check_size(their_size, type, error);
  if (status != PSLITE_OK)
    return status;
  memset(theirs, 0, their_size);
  memcpy(theirs, ours, min_size(size, their_size));
  *(size_t *)theirs = their_size;
  return PSLITE_OK;
}
