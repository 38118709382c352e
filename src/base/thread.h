/* The library's threads, and the ways in which they wait. */
#ifndef PSLITE_BASE_THREAD_H
#define PSLITE_BASE_THREAD_H

#include "base/error.h"
#include "base/util.h"
#include "pslite/status.h"

#include <pthread.h>
#include <stdatomic.h>

/* Starts a named thread with every asynchronous signal blocked, so that the application's own
 * threads get them. */
pslite_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context,
                           struct error *error);

/* Wakes threads that wait for a condition kept elsewhere. A waiter reads the count, checks its
 * condition, and then sleeps unless the count has moved. Zero is a fresh one. */
struct wakeup {
  atomic_uint count;
  atomic_uint sleepers;
};

static inline unsigned wakeup_count(struct wakeup *wakeup) {
  return atomic_load(&wakeup->count);
}

/* May return early. */
void wakeup_sleep(struct wakeup *wakeup, unsigned count, int64_t deadline);

/* Makes no system call if nobody sleeps. */
void wakeup_all(struct wakeup *wakeup);

/* A piece of work, embedded in the struct that it works on. */
struct task {
  struct task *next;
  void (*run)(struct task *task);
};

#endif
