#include "transport/loop/loop.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* While callbacks run, flushing is delayed by about this long, to batch frames. */
#define FLUSH_DELAY (30 * MICROSECOND)

/* A small frame is part of a burst if it is sent this soon after the previous one. A burst is
 * flushed when it has reached BURST_SIZE. */
#define BURST_GAP (20 * MICROSECOND)
#define BURST_SIZE (32 * KIB)

/* A burst that a lent thread sends between its turns is flushed after this time, so that the peer
 * can work meanwhile. */
#define LENT_BURST_TIME (15 * MICROSECOND)

/* While its passes and callbacks are short, the driver reads the clock about once in this time,
 * and skips at most MAX_CLOCK_STRIDE readings in a row. */
#define CLOCK_INTERVAL (2 * MICROSECOND)
#define MAX_CLOCK_STRIDE 15

_Thread_local struct loop *loop_driven;

pslite_status loop_init(struct loop *loop, const struct loop_ops *ops, struct error *error) {
  loop->ops = ops;
  list_init(&loop->unflushed);
  loop->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (loop->wakeup_fd < 0)
    return FAIL_ERRNO(error, errno, "cannot make an eventfd for a progress thread");
  return PSLITE_OK;
}

void loop_destroy(struct loop *loop) {
  if (loop->wakeup_fd >= 0)
    close(loop->wakeup_fd);
}

void loop_add_endpoint(struct loop *loop, struct loop_endpoint *endpoint) {
  loop->endpoints[loop->endpoint_count++] = endpoint;
}

/* ---- Tasks and timers ---- */

static void enqueue(struct task_queue *queue, struct task *task) {
  task->next = NULL;
  *(queue->first ? &queue->last->next : &queue->first) = task;
  queue->last = task;
}

static struct task *take_all(struct task_queue *queue) {
  struct task *first = queue->first;
  queue->first = NULL;
  return first;
}

static void run_all(struct task *task) {
  while (task) {
    struct task *next = task->next;
    task->run(task);
    task = next;
  }
}

OUT_OF_LINE static void run_posted_tasks(struct loop *loop) {
  struct task *first = NULL;
  size_t count = 0;
  for (struct task *task = atomic_exchange(&loop->inbox, NULL), *earlier; task; task = earlier) {
    earlier = task->next;
    task->next = first;
    first = task;
    count++;
  }
  run_all(first);
  loop->may_delay_flush = false;
  atomic_fetch_sub(&loop->inbox_size, count);
}

static inline bool run_inbox(struct loop *loop) {
  if (LIKELY(!atomic_load(&loop->inbox)))
    return false;
  run_posted_tasks(loop);
  return true;
}

void loop_queue_callback(struct loop *loop, struct task *task) {
  enqueue(&loop->callbacks, task);
  loop->needs_driver = true;
}

void loop_defer(struct loop *loop, struct task *task) {
  enqueue(&loop->deferred, task);
  loop->needs_driver = true;
}

void loop_run_after_callbacks(struct loop *loop, struct task *task) {
  enqueue(&loop->after_callbacks, task);
}

void loop_set_timer(struct loop *loop, struct timer *timer, int64_t time) {
  loop_clear_timer(loop, timer);
  heap_push(&loop->timers, &timer->entry, time);
  /* A sleeping driver has chosen its timeout already. */
  if (loop->timers.first == &timer->entry && atomic_load(&loop->is_asleep))
    loop->needs_driver = true;
}

/* ---- The lock ---- */

OUT_OF_LINE static void flush(struct loop *loop) {
  loop->lent_burst_at = 0;
  LIST_EACH (entry, &loop->unflushed) {
    loop->ops->flush(entry);
  }
}

void loop_lock(struct loop *loop) {
  lock_take(&loop->lock);
  run_inbox(loop);
}

bool loop_try_lock(struct loop *loop) {
  if (!lock_try(&loop->lock)) {
    if (!loop_is_in_callback(loop))
      return false;
    lock_wait(&loop->lock);
  }
  run_inbox(loop);
  return true;
}

static inline void release_once(struct loop *loop, bool flushes) {
  if (flushes)
    flush(loop);
  bool needs_driver = loop->needs_driver;
  loop->needs_driver = false;
  loop->may_delay_flush = false;
  lock_give(&loop->lock);
  if (needs_driver)
    loop_wake(loop);
}

OUT_OF_LINE static void run_late_tasks(struct loop *loop) {
  while (atomic_load(&loop->inbox) && lock_try(&loop->lock)) {
    run_inbox(loop);
    release_once(loop, true);
  }
}

/* A thread that found the lock held has left its task in the inbox, so the inbox is checked again
 * after the lock is released. */
static inline void release(struct loop *loop, bool flushes) {
  release_once(loop, flushes);
  if (UNLIKELY(atomic_load(&loop->inbox)))
    run_late_tasks(loop);
}

void loop_unlock(struct loop *loop) {
  release(loop, loop_is_in_callback(loop) ? loop->has_slow_callbacks : !loop->may_delay_flush);
}

void loop_post(struct loop *loop, struct task *task) {
  if (loop_try_lock(loop)) {
    task->run(task);
    loop_unlock(loop);
    return;
  }
  atomic_fetch_add(&loop->inbox_size, 1);
  task->next = atomic_load(&loop->inbox);
  while (!atomic_compare_exchange_weak(&loop->inbox, &task->next, task)) {
  }
  if (loop_try_lock(loop))
    loop_unlock(loop);
}

void loop_wake(struct loop *loop) {
  if (atomic_load(&loop->is_asleep) && atomic_exchange(&loop->is_asleep, false))
    (void)eventfd_write(loop->wakeup_fd, 1);
  else if (atomic_load(&loop->driver) == DRIVER_NONE && !atomic_load(&loop->is_lent) &&
           !atomic_exchange(&loop->is_urged, true))
    wakeup_all(&loop->standby);
}

void loop_announce_news(struct loop *loop) {
  atomic_store(&loop->has_news, true);
  loop_wake(loop);
}

void loop_join_burst(struct loop *loop, const struct van_ops *van, size_t unflushed_size) {
  bool has_driver = atomic_load(&loop->driver) != DRIVER_NONE;
  bool is_lent = atomic_load(&loop->is_lent);
  /* A handler of the loop whose companion this is has sent the frame, and a pass will follow. */
  if (is_lent && !has_driver && loop_driven && loop_driven->companion == loop) {
    loop->may_delay_flush = !loop_driven->has_slow_callbacks && unflushed_size < BURST_SIZE;
    return;
  }
  /* A driver that is in a callback may block there. And on a van with a reach, a flush costs less
   * than waking the driver, or than making the peer wait for a lent thread. */
  if (loop->is_in_callbacks || ((has_driver || is_lent) && van->reach))
    return;
  int64_t now = clock_now();
  if (is_lent && !has_driver) {
    if (!loop->lent_burst_at)
      loop->lent_burst_at = now;
    loop->may_delay_flush =
        now - loop->lent_burst_at < LENT_BURST_TIME && unflushed_size < BURST_SIZE;
    return;
  }
  loop->may_delay_flush = now - loop->burst_frame_at < BURST_GAP && unflushed_size < BURST_SIZE;
  loop->burst_frame_at = now;
  if (loop->may_delay_flush && has_driver) {
    loop->needs_driver = true;
    loop->has_busy_thread |= van->has_threads;
  }
}

/* ---- The driver's pass ---- */

OUT_OF_LINE static void read_clock(struct loop *loop) {
  int64_t before = loop->now;
  loop->now = clock_now();
  bool is_early = loop->now - before < CLOCK_INTERVAL;
  loop->clock_stride = is_early ? (2 * loop->clock_stride + 1) & MAX_CLOCK_STRIDE : 0;
  loop->clock_skips = loop->clock_stride;
  if (is_early)
    loop->tick = clock_tick();
}

/* Reading the clock costs a fifth as much as a small request, so most readings are skipped. After
 * the application's code, the cheaper clock_tick shows whether that code took milliseconds. */
static inline void update_time(struct loop *loop, bool may_have_blocked) {
  if (loop->clock_skips && (!may_have_blocked || loop->tick == clock_tick()))
    loop->clock_skips--;
  else
    read_clock(loop);
}

/* Relaxed, because the load in loop_is_in_callback matches only on the thread that has stored. */
static void set_callback_thread(struct loop *loop, uintptr_t thread) {
  atomic_store_explicit(&loop->callback_thread, thread, memory_order_relaxed);
}

void loop_begin_callbacks(struct loop *loop) {
  struct task *callbacks = take_all(&loop->callbacks);
  loop->needs_driver = false;
  loop->is_in_callbacks = true;
  release(loop, loop->has_slow_callbacks);
  set_callback_thread(loop, thread_id());
  run_all(callbacks);
}

void loop_end_callbacks(struct loop *loop) {
  set_callback_thread(loop, 0);
  int64_t before = loop->now;
  update_time(loop, true);
  loop_lock(loop);
  loop->is_in_callbacks = false;
  if (UNLIKELY(loop->after_callbacks.first))
    run_all(take_all(&loop->after_callbacks));
  loop->has_slow_callbacks = loop->now - before > 10 * FLUSH_DELAY;
  if (UNLIKELY(loop->now - loop->flushed_at > FLUSH_DELAY)) {
    loop->flushed_at = loop->now;
    flush(loop);
  }
}

static void publish_counters(struct loop *loop) {
  uint64_t work_requests = 0, doorbells = 0, completions = 0;
  for (unsigned i = 0; i < loop->endpoint_count; i++) {
    const struct van_endpoint *endpoint = loop->endpoints[i]->van;
    work_requests += endpoint->work_requests;
    doorbells += endpoint->doorbells;
    completions += endpoint->completions;
  }
  if (completions == atomic_load(&loop->completions))
    return;
  atomic_store(&loop->work_requests, work_requests);
  atomic_store(&loop->doorbells, doorbells);
  atomic_store(&loop->completions, completions);
}

/* Does the work that is not allowed inside a van's poll: news, timers and deferred tasks. */
static bool run_due_work(struct loop *loop) {
  bool worked = false;
  if (UNLIKELY(atomic_load(&loop->has_news))) {
    atomic_store(&loop->has_news, false);
    loop->ops->read_news(loop);
    worked = true;
  }
  while (UNLIKELY(loop->timers.first && loop->timers.first->key <= loop->now)) {
    struct timer *timer = CONTAINER_OF(loop->timers.first, struct timer, entry);
    loop_clear_timer(loop, timer);
    timer->fire(timer);
    worked = true;
  }
  while (UNLIKELY(loop->deferred.first)) {
    run_all(take_all(&loop->deferred));
    worked = true;
  }
  return worked;
}

/* An endpoint without links can only get a new connection, which may wait for a thorough poll. */
static bool poll_endpoints(struct loop *loop) {
  bool is_due = loop->now >= loop->next_thorough_poll;
  if (is_due)
    loop->next_thorough_poll = loop->now + MILLISECOND;
  bool worked = false;
  for (unsigned i = 0; i < loop->endpoint_count; i++) {
    struct loop_endpoint *endpoint = loop->endpoints[i];
    bool thorough = is_due || endpoint->is_woken;
    endpoint->is_woken = false;
    if (endpoint->link_count || thorough)
      worked |= endpoint->van->ops->poll(endpoint->van, thorough);
  }
  return worked;
}

bool loop_pass_again(struct loop *loop) {
  update_time(loop, false);
  loop->flushed_at = loop->now;
  loop->passes++;
  bool worked = run_inbox(loop) || loop->has_more_work;
  loop->has_more_work = false;
  flush(loop);
  worked |= poll_endpoints(loop);
  worked |= run_due_work(loop);
  if (loop->callbacks.first) {
    loop_begin_callbacks(loop);
    loop_end_callbacks(loop);
    worked = true;
  }
  if (worked) {
    flush(loop);
    publish_counters(loop);
  }
  return worked;
}

bool loop_pass(struct loop *loop) {
  loop->clock_skips = 0;
  return loop_pass_again(loop);
}
