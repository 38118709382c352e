/* An array in a memory mapping of its own, so that it grows without being copied. It uses huge
 * pages if the kernel gives them. Bytes that were never written read as zeros, and take no memory.
 * A zeroed struct is an empty array. The owner does any locking. */
#ifndef PSLITE_TABLE_MAPPED_ARRAY_H
#define PSLITE_TABLE_MAPPED_ARRAY_H

#include "base/util.h"

struct mapped_array {
  void *address;
  size_t capacity;
};

/* Makes room for `size` bytes, which may change `address`. If there is no memory, it returns false
 * and changes nothing. */
bool mapped_array_reserve(struct mapped_array *array, size_t size);

/* Zeroes the bytes from `start` to `end`, behind which the array has only zeros. Their memory goes
 * back to the system. */
void mapped_array_trim(struct mapped_array *array, size_t start, size_t end);

void mapped_array_free(struct mapped_array *array);

#endif
