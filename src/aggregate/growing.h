/* An array that grows without being copied, in huge pages where the kernel gives them. What has not
 * been written is zeros, and takes no memory. A zeroed struct is an empty array. */
#ifndef PSLITE_AGGREGATE_GROWING_H
#define PSLITE_AGGREGATE_GROWING_H

#include "base/util.h"

struct growing {
  void *address;
  size_t capacity;
};

/* May move the array. False if there is no memory, which changes nothing. */
bool growing_reserve(struct growing *array, size_t size);

void growing_free(struct growing *array);

#endif
