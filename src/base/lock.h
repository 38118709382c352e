/* A lock for short sections. Unlike a pthread mutex its operations are sequentially consistent,
 * which a lane's inbox relies on. Zero is a free one. */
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

/* For sections of a few instructions, where a plain store to release it is worth more than
 * sleeping. Zero is a free one. */
struct spinlock {
  atomic_bool held;
};

static inline void spinlock_take(struct spinlock *lock) {
  /* Pairs with the store in spinlock_give. The holder may be of lower priority, so sleep. */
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
