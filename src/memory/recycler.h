/* Keeps plain buffers for reuse, in size classes. The buffer that came back last is reused first,
 * because it is most likely to be in the cache. Any thread may call. */
#ifndef PSLITE_MEMORY_RECYCLER_H
#define PSLITE_MEMORY_RECYCLER_H

#include "base/error.h"
#include "base/free_list.h"
#include "memory/memory.h"

#include <pthread.h>

#define RECYCLER_CLASSES 256

struct recycler {
  pthread_mutex_t lock; /* guards all but `limit` */
  size_t limit;
  size_t held;   /* the bytes that the library is using */
  size_t spare;  /* the bytes in `classes` */
  unsigned tick; /* counts the trims */
  struct free_list classes[RECYCLER_CLASSES];
};

/* `limit` bounds the bytes that are held. 0 means no limit. */
void recycler_init(struct recycler *recycler, size_t limit);
void recycler_destroy(struct recycler *recycler);

/* See memory_get_buffer. */
pslite_status recycler_get(struct recycler *recycler, size_t size, struct buffer *buffer,
                           struct error *error);

/* Stops counting a buffer as held, because the application owns it from now on. */
void recycler_disown(struct recycler *recycler, const struct buffer *buffer);

/* Takes a buffer back. `held` is false for a buffer that was disowned. */
void recycler_put(struct recycler *recycler, const struct buffer *buffer, bool held);

/* Frees the buffers that were not used during the last IDLE_TRIMS calls. */
void recycler_trim(struct recycler *recycler);

size_t recycler_held(struct recycler *recycler);

#endif
