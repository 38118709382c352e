/* Plain buffers in size classes, kept for reuse, the most recently used first. Any thread may
 * call. */
#ifndef PSLITE_MEMORY_RECYCLER_H
#define PSLITE_MEMORY_RECYCLER_H

#include "base/error.h"
#include "memory/memory.h"

#include <pthread.h>

#define RECYCLER_CLASSES 256

struct recycler {
  pthread_mutex_t lock; /* guards all but `limit` */
  size_t limit;
  size_t held;   /* in the library's use */
  size_t spare;  /* in `classes` */
  unsigned tick; /* counts the trims */
  struct spare_buffer *classes[RECYCLER_CLASSES];
};

/* A `limit` of 0 is none. */
void recycler_init(struct recycler *recycler, size_t limit);
void recycler_destroy(struct recycler *recycler);

/* See memory_get_buffer. */
pslite_status recycler_get(struct recycler *recycler, size_t size, struct buffer *buffer,
                           struct error *error);

/* The buffer is the application's from now on, and no longer counts as held. */
void recycler_disown(struct recycler *recycler, const struct buffer *buffer);

/* `held` is false for a buffer that was disowned. */
void recycler_put(struct recycler *recycler, const struct buffer *buffer, bool held);

/* Frees the buffers that have lain unused for IDLE_TRIMS calls. */
void recycler_trim(struct recycler *recycler);

size_t recycler_held(struct recycler *recycler);

#endif
