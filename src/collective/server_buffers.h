/* A pool of buffers in which pieces are summed, and from which the sums go to every worker without
 * a copy. The buffer that was released last is taken next, while it is still in the cache. Any
 * thread may call. */
#ifndef PSLITE_COLLECTIVE_SERVER_BUFFERS_H
#define PSLITE_COLLECTIVE_SERVER_BUFFERS_H

#include "base/free_list.h"
#include "collective/collective.h"

#include <pthread.h>
#include <stdatomic.h>

struct sum_buffer {
  char *bytes;
  struct sum_buffer_pool *pool;
  unsigned size_shift; /* the buffer has 1 << size_shift bytes */
  atomic_uint references;
  struct free_entry free_entry;
};

struct sum_buffer_pool {
  pslite_node *node;
  pthread_mutex_t lock;              /* guards the rest */
  struct free_list free_buffers[32]; /* indexed by size_shift */
  size_t free_size;
};

void sum_buffer_pool_init(struct sum_buffer_pool *pool, pslite_node *node);
void sum_buffer_pool_destroy(struct sum_buffer_pool *pool);

/* Returns a buffer with one reference. If there is no memory, it sets `error` and returns NULL. */
struct sum_buffer *sum_buffer_take(struct sum_buffer_pool *pool, size_t size, struct error *error);

/* Drops one reference to `context`, which is a `struct sum_buffer` or NULL. */
void sum_buffer_release(void *context);

#endif
