/* Two locks for short critical sections. Unlike those of a pthread mutex, the operations of `struct
 * lock` are sequentially consistent, so its users can combine it with atomic flags of their own. A
 * zeroed lock is free. */
#ifndef PSLITE_BASE_LOCK_H
#define PSLITE_BASE_LOCK_H

#include "base/clock.h"
#include "base/thread.h"

struct lock {
  atomic_bool held;
  atomic_uint waiters;
  struct wakeup wakeup;
};

static inline bool lock_try(struct lock *lock) {
  return !atomic_exchange(&lock->held, true);
}

static inline void lock_wait(struct lock *lock) {
  for (int spin = 0; spin < 64; spin++) {
    cpu_relax();
    if (!atomic_load(&lock->held) && lock_try(lock))
      return;
  }
  atomic_fetch_add(&lock->waiters, 1);
  for (;;) {
    unsigned count = wakeup_count(&lock->wakeup);
    if (lock_try(lock))
      break;
    wakeup_sleep(&lock->wakeup, count, NEVER);
  }
  atomic_fetch_sub(&lock->waiters, 1);
}

static inline void lock_take(struct lock *lock) {
  if (UNLIKELY(!lock_try(lock)))
    lock_wait(lock);
}

static inline void lock_give(struct lock *lock) {
  atomic_store(&lock->held, false);
  if (UNLIKELY(atomic_load(&lock->waiters)))
    wakeup_all(&lock->wakeup);
}

/* A lock for sections of a few instructions. Releasing it is a plain store, which is cheaper than
 * releasing `struct lock`, but waiters are not woken. A zeroed lock is free. */
struct spinlock {
  atomic_bool held;
};

static inline void spinlock_take(struct spinlock *lock) {
  /* The acquire pairs with the store in spinlock_give. The loop sleeps now and then, so that a
   * holder of lower priority can run. */
  for (unsigned tries = 1; atomic_exchange_explicit(&lock->held, true, memory_order_acquire);
       tries++) {
    if (tries % 64)
      cpu_relax();
    else
      nanosleep(&(struct timespec){.tv_nsec = MICROSECOND}, NULL);
  }
}

static inline void spinlock_give(struct spinlock *lock) {
  atomic_store_explicit(&lock->held, false, memory_order_release);
}

#endif
