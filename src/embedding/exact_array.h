/* An array that takes only the pages that its size needs, and takes them at once, so that the
 * system's count of used memory is always true. It grows and shrinks without being copied. A zeroed
 * struct is an empty array. The owner does any locking. */
#ifndef PSLITE_EMBEDDING_EXACT_ARRAY_H
#define PSLITE_EMBEDDING_EXACT_ARRAY_H

#include "embedding/allowance.h"

struct exact_array {
  void *address;
  size_t size;
};

/* Makes the array at least `size` bytes long, which may move it. The new bytes are zeros. A failure
 * changes nothing. `allowance` may be NULL. */
pslite_status exact_array_grow(struct exact_array *array, size_t size, struct allowance *allowance,
                               struct error *error);

/* Frees the pages beyond `size`. With 0, it frees the array. */
void exact_array_shrink(struct exact_array *array, size_t size);

#endif
