/* Copies memory that a device will read. It uses several threads, because one core reaches only a
 * small part of the memory's bandwidth. The threads start when they are first needed, and sleep
 * while no copies come. */
#ifndef PSLITE_BASE_COPY_THREADS_H
#define PSLITE_BASE_COPY_THREADS_H

#include "base/lock.h"

#define MAX_COPY_THREADS 7

/* Works like memcpy on the caller's thread, but writes past the caches where it can. */
void copy_uncached(char *to, const char *from, size_t size);

/* A zeroed one is ready for use. */
struct copy_threads {
  struct lock lock; /* is held during a copy, and guards the fields that are not atomic */
  bool has_started;
  unsigned count;
  pthread_t threads[MAX_COPY_THREADS];
  /* The current copy, which is cut into slices. A thread that has claimed a slice may read these.
   */
  char *to;
  const char *from;
  size_t size, slice_size;
  atomic_uint unclaimed, unfinished;
  atomic_bool is_stopping;
  struct wakeup wakeup;
};

/* Starts up to `count` threads. Without this call, the first copy starts as many as suit the cores
 * that its caller may use, which may be none. */
void copy_threads_start(struct copy_threads *threads, unsigned count);

/* Works like memcpy. Any thread may call. If the threads are in use, the caller copies alone. */
void copy_threads_copy(struct copy_threads *threads, void *to, const void *from, size_t size);

void copy_threads_stop(struct copy_threads *threads);

#endif
