/* Starts the library's threads, and lets them sleep and wake each other. */
#ifndef PSLITE_BASE_THREAD_H
#define PSLITE_BASE_THREAD_H

#include "base/error.h"
#include "base/util.h"
#include "pslite/status.h"

#include <pthread.h>
#include <stdatomic.h>

/* Starts a named thread. The thread blocks every asynchronous signal, so that the application's own
 * threads receive them. */
pslite_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *context,
                           struct error *error);

/* A number, not 0, that no other running thread has. It is cheaper than a thread-local variable. */
static inline uintptr_t thread_id(void) {
#if defined(__x86_64__)
  uintptr_t id;
  __asm__("mov %%fs:0, %0" : "=r"(id));
  return id;
#else
  return (uintptr_t)pthread_self();
#endif
}

/* Wakes threads that wait for a condition that is stored elsewhere. A waiter reads the count,
 * checks its condition, and then calls wakeup_sleep with that count. A zeroed struct is ready for
 * use. */
struct wakeup {
  atomic_uint count;
  atomic_uint sleepers;
};

static inline unsigned wakeup_count(struct wakeup *wakeup) {
  return atomic_load(&wakeup->count);
}

/* Sleeps until wakeup_all or `deadline`, unless the count has changed already. May return early. */
void wakeup_sleep(struct wakeup *wakeup, unsigned count, int64_t deadline);

/* Changes the count and wakes all sleepers. Makes no system call if no thread is asleep. */
void wakeup_all(struct wakeup *wakeup);

/* A piece of work, embedded in the struct that it works on. */
struct task {
  struct task *next;
  void (*run)(struct task *task);
};

#endif
