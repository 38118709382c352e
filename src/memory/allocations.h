/* The buffers that the application owns, by address. Any thread may call. */
#ifndef PSLITE_MEMORY_ALLOCATIONS_H
#define PSLITE_MEMORY_ALLOCATIONS_H

#include "base/error.h"
#include "memory/memory.h"

#include <pthread.h>

struct allocations {
  pthread_mutex_t lock;
  struct buffer *slots; /* open addressing, so that a steady state allocates nothing */
  size_t capacity;      /* 0 or a power of two */
  size_t count;
};

void allocations_init(struct allocations *allocations);

/* Passes each buffer that is left to `release`. */
void allocations_destroy(struct allocations *allocations,
                         void (*release)(void *context, const struct buffer *buffer),
                         void *context);

pslite_status allocations_add(struct allocations *allocations, const struct buffer *buffer,
                              struct error *error);

/* False if no buffer starts at `address`. */
bool allocations_remove(struct allocations *allocations, const void *address,
                        struct buffer *buffer);

#endif
