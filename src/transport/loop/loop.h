/* An event loop: a lock, the tasks and timers that run under it, and the van endpoints that it
 * polls. It knows nothing of links or requests.
 *
 * One thread at a time is the loop's driver, which polls the endpoints and runs the application's
 * callbacks; driver.h decides which thread that is. The driver holds the lock, except while it runs
 * a callback or sleeps. Other threads therefore never wait for the lock. They post a task, which
 * runs at once if the lock is free, and otherwise on the thread that holds the lock. */
#ifndef PSLITE_TRANSPORT_LOOP_LOOP_H
#define PSLITE_TRANSPORT_LOOP_LOOP_H

#include "base/heap.h"
#include "base/lock.h"
#include "van/van.h"

/* A timer fires on the driver, under the lock and outside any van's poll. A zeroed one is not set.
 */
struct timer {
  struct heap_entry entry;
  void (*fire)(struct timer *timer);
};

struct task_queue {
  struct task *first, *last;
};

struct loop_endpoint {
  struct van_endpoint *van;
  size_t link_count;
  bool is_woken; /* its descriptor ended the driver's last sleep */
};

struct loop;

/* The loop calls its owner through these, under the lock. */
struct loop_ops {
  /* Sends what is waiting on one entry of `unflushed`, and removes the entry if nothing is left. */
  void (*flush)(struct list *entry);
  /* Runs on the driver after loop_announce_news. */
  void (*read_news)(struct loop *loop);
};

enum loop_driver { DRIVER_NONE, DRIVER_OWN_THREAD, DRIVER_WAITER, DRIVER_LENT_THREAD };

struct loop {
  /* Any thread may use these. */
  struct lock lock;
  _Atomic(struct task *) inbox; /* posted tasks, the latest first */
  atomic_size_t inbox_size;     /* approximate */
  _Atomic(enum loop_driver) driver;
  atomic_bool is_asleep; /* the driver sleeps until `wakeup_fd` is written */
  atomic_bool is_urged;  /* the loop's own thread should become the driver now */
  atomic_bool is_lent;   /* the latest driver is a lent thread, which is expected back soon */
  atomic_bool has_news;
  atomic_uintptr_t callback_thread; /* the driver's thread_id while it runs callbacks, or 0 */
  struct wakeup standby;            /* of the loop's own thread, while it is not the driver */
  int wakeup_fd;
  atomic_uint_fast64_t work_requests, doorbells, completions; /* the sums of the endpoints' */

  /* Only the driver uses these. */
  int64_t now;  /* may lag by microseconds; see update_time */
  int64_t tick; /* the clock_tick at `now` */
  unsigned clock_stride, clock_skips;
  int64_t next_thorough_poll;
  struct task_queue after_callbacks;
  const struct loop *companion; /* that it has driven too (see driver.h), or NULL */

  /* The lock guards the rest. */
  const struct loop_ops *ops;
  struct loop_endpoint *endpoints[MAX_VANS];
  unsigned endpoint_count;
  struct list unflushed;
  struct heap timers;
  struct task_queue callbacks; /* for the driver to run without the lock */
  struct task_queue deferred;  /* for the driver to run with the lock, outside any van's poll */
  bool needs_driver;           /* wake a driver when the lock is released */
  bool has_more_work;          /* the driver must make another pass before it sleeps */
  bool has_busy_thread;        /* another thread of this node has much to do */
  bool is_in_callbacks;
  bool may_delay_flush;    /* this release of the lock leaves the flush to the driver */
  bool has_slow_callbacks; /* so what a callback sends is flushed at once */
  int64_t flushed_at;
  int64_t burst_frame_at; /* when the latest small frame that could join a burst was sent */
  int64_t lent_burst_at;  /* when a lent thread's unflushed burst began, or 0 */
  uint64_t passes;
};

/* A value of this size keeps the thread that processes it busy. */
#define LARGE_WORK (256 * KIB)

/* The loop that this thread is driving, or NULL. */
extern _Thread_local struct loop *loop_driven;

/* `loop` is zeroed. Call loop_destroy after a failure too. */
pslite_status loop_init(struct loop *loop, const struct loop_ops *ops, struct error *error);
void loop_destroy(struct loop *loop);

/* ---- Without the lock ---- */

/* Whether this thread is running one of the loop's callbacks. The load is relaxed, because only
 * this thread can have stored its id. */
static inline bool loop_is_in_callback(struct loop *loop) {
  return atomic_load_explicit(&loop->callback_thread, memory_order_relaxed) == thread_id();
}

void loop_lock(struct loop *loop);

/* Fails if another thread holds the lock. The driver, inside one of this loop's callbacks, waits
 * instead: it must take the lock again anyway. */
bool loop_try_lock(struct loop *loop);

/* Runs `task` under the lock. The tasks that one thread posts run in order. */
void loop_post(struct loop *loop, struct task *task);

/* Makes sure that a driver soon makes a pass. */
void loop_wake(struct loop *loop);

/* Has the driver call `read_news` soon. */
void loop_announce_news(struct loop *loop);

/* ---- Under the lock ---- */

/* Releases the lock. It flushes first, except in a burst (see loop_join_burst) or inside a fast
 * callback, where the driver will soon flush. */
void loop_unlock(struct loop *loop);

void loop_add_endpoint(struct loop *loop, struct loop_endpoint *endpoint);

/* Has the driver run `task` without the lock. This is how the application's code is called. */
void loop_queue_callback(struct loop *loop, struct task *task);

/* Has the driver run `task` under the lock, outside any van's poll. */
void loop_defer(struct loop *loop, struct task *task);

/* Says that a small frame was just sent over `van`, and that more are likely to follow. If such
 * frames come in quick succession, the driver flushes them together, with one system call. */
void loop_join_burst(struct loop *loop, const struct van_ops *van, size_t unflushed_size);

void loop_set_timer(struct loop *loop, struct timer *timer, int64_t time);

static inline bool timer_is_set(const struct timer *timer) {
  return timer->entry.origin != NULL;
}

static inline void loop_clear_timer(struct loop *loop, struct timer *timer) {
  if (timer_is_set(timer))
    heap_remove(&loop->timers, &timer->entry);
}

/* ---- On the driver ---- */

/* Does each kind of work once, under the lock. Returns whether there was any work. */
bool loop_pass(struct loop *loop);

/* The same, directly after a pass that found no work. It may leave `now` as it is. */
bool loop_pass_again(struct loop *loop);

/* The driver calls the application between these two. The first releases the lock and runs the
 * queued callbacks, and the second takes the lock again. */
void loop_begin_callbacks(struct loop *loop);
void loop_end_callbacks(struct loop *loop);

/* From a callback: runs `task` when the driver has the lock again. */
void loop_run_after_callbacks(struct loop *loop, struct task *task);

#endif
