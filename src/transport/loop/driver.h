/* Decides which thread drives a loop, and when that thread polls and when it sleeps.
 *
 * In a transport with one lane, a caller who waits for a request drives the loop itself, so a round
 * trip wakes no thread. The loop's own thread takes over when no caller has waited for a while.
 * A thread that the application lends drives in place of the own thread, and gives way to a waiter.
 * With several lanes, their own threads do all the driving.
 *
 * A driver may have a companion, which is the loop by which its handlers' changes go to other
 * servers. While that has calls in flight, the same thread drives both, as if it had been lent. */
#ifndef PSLITE_TRANSPORT_LOOP_DRIVER_H
#define PSLITE_TRANSPORT_LOOP_DRIVER_H

#include "transport/loop/loop.h"

/* The owner zeroes it, and fills in the first four fields. */
struct driver {
  struct loop *loop;
  struct wakeup *wakeup; /* of the callers who wait while another thread drives */
  struct log *log;
  int cpu; /* to which the loop's own thread is pinned, or -1 */

  pthread_t thread;
  bool has_thread;
  atomic_bool is_stopping;
  atomic_bool awaits_turn_end; /* the own thread sleeps until a waiter stops driving */
  atomic_uint waiters;         /* callers who would like to drive */
  atomic_uint turns;           /* how many times a waiter has stopped driving */

  atomic_bool is_wanted; /* the own thread should stand by once, for the sake of a companion */
  struct driver *_Atomic companion;
  const atomic_uint_fast64_t *companion_calls; /* is set before `companion` */

  /* The thread that is driving uses these, to decide how long to poll. */
  int64_t poll_time;
  int64_t no_polling_until; /* another thread needs the core until then */
  bool has_core_to_itself;  /* it was not preempted between the last two checks */
  unsigned yields;
  long preemptions;
};

struct wait_condition {
  bool (*is_met)(void *context);
  void *context;
  int64_t deadline;
};

pslite_status driver_start_thread(struct driver *driver, const char *name, struct error *error);

/* Ends the loop's own thread, if it was started. */
void driver_stop_thread(struct driver *driver);

/* Blocks until the condition is met or its deadline has passed, and drives the loop meanwhile when
 * it can. Whoever meets the condition outside this loop's callbacks must then raise `wakeup` and
 * call loop_wake. */
void driver_wait(struct driver *driver, const struct wait_condition *condition);

/* Makes one pass of the loop, unless another thread is driving it. */
void driver_poll(struct driver *driver);

/* Drives the loop in place of its own thread, until the condition is met, a waiter wants to drive
 * or the own thread is stopped. Returns at once if another caller drives, or the own thread is
 * pinned. Whoever meets the condition on another thread must then call driver_recall. */
void driver_lend(struct driver *driver, const struct wait_condition *condition);

/* Has a lent thread check its condition. If the loop has no driver, its own thread takes over. */
void driver_recall(struct driver *driver);

#endif
