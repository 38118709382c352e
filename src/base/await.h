/* Lets a thread sleep until a condition holds. */
#ifndef PSLITE_BASE_AWAIT_H
#define PSLITE_BASE_AWAIT_H

#include "base/clock.h"
#include "base/thread.h"

/* Blocks until `done` returns true. The thread that makes it true must call wakeup_all afterwards.
 * Returns false if `deadline` comes first. */
static inline bool wakeup_await(struct wakeup *wakeup, bool (*done)(void *context), void *context,
                                int64_t deadline) {
  for (;;) {
    unsigned count = wakeup_count(wakeup);
    if (done(context))
      return true;
    if (deadline != NEVER && clock_now() >= deadline)
      return false;
    wakeup_sleep(wakeup, count, deadline);
  }
}

#endif
