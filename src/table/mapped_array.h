/* An array that grows without being copied, in huge pages where the kernel gives them. What has not
 * been written is zeros, and takes no memory. A zeroed struct is an empty array. */
#ifndef PSLITE_TABLE_MAPPED_ARRAY_H
#define PSLITE_TABLE_MAPPED_ARRAY_H

#include "base/util.h"

struct mapped_array {
  void *address;
  size_t capacity;
};

/* May move the array. False if there is no memory, which changes nothing. */
bool mapped_array_reserve(struct mapped_array *array, size_t size);

void mapped_array_free(struct mapped_array *array);

#endif
