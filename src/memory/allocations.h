/* Records the buffers that the application owns, so that pslite_free can find one by its address.
 * Any thread may call. */
#ifndef PSLITE_MEMORY_ALLOCATIONS_H
#define PSLITE_MEMORY_ALLOCATIONS_H

#include "base/error.h"
#include "base/hash_table.h"
#include "memory/recycler.h"

#include <pthread.h>

struct allocations {
  pthread_mutex_t lock;
  struct hash_table buffers; /* of struct buffer, by address */
};

void allocations_init(struct allocations *allocations);

/* Gives the plain buffers that are left to `recycler`. The others end with their slabs. */
void allocations_destroy(struct allocations *allocations, struct recycler *recycler);

pslite_status allocations_add(struct allocations *allocations, const struct buffer *buffer,
                              struct error *error);

/* Moves the record to `*buffer`. Returns false if no buffer starts at `address`. */
bool allocations_remove(struct allocations *allocations, const void *address,
                        struct buffer *buffer);

#endif
