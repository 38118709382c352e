/* Sleeping until a condition holds. */
#ifndef PSLITE_BASE_AWAIT_H
#define PSLITE_BASE_AWAIT_H

#include "base/clock.h"
#include "base/thread.h"

/* Whoever makes `done` true raises `wakeup` afterwards. False if `deadline` comes first. */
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
