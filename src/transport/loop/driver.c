#include "transport/loop/driver.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

/* The loop's own thread takes over when no caller has waited for this long. */
#define STANDBY_TIME (500 * MICROSECOND)

/* An idle driver polls for between these two times before it sleeps. The maximum must outlast a
 * peer's wake-up, or two ends that have both slept once would never stop sleeping. */
#define MIN_POLL_TIME (3 * MICROSECOND)
#define MAX_POLL_TIME MILLISECOND

/* After MIN_POLL_TIME the driver offers its core to other threads between polls. If no thread has
 * taken the core lately, it starts to do so only after this time. */
#define UNSHARED_POLL_TIME (50 * MICROSECOND)
#define YIELDS_PER_CHECK 16

/* A yield that lasts LONG_YIELD gave the core to a thread that computes. The kernel would have run
 * a woken sleeper ahead of that thread, so for SHARED_CORE_TIME the driver sleeps instead. */
#define LONG_YIELD (1500 * MICROSECOND)
#define SHARED_CORE_TIME (50 * MILLISECOND)

/* The driver also sleeps instead of polling while other threads process large values. Beside a
 * polling driver the kernel sees no idle core, and leaves those threads to share one. */
#define BUSY_THREAD_TIME (5 * MILLISECOND)

/* The longest sleep of a driver whose loop has an endpoint without a descriptor. */
#define POLL_INTERVAL (200 * MICROSECOND)

static bool is_met(const struct wait_condition *condition) {
  return condition->is_met(condition->context);
}

/* ---- Polling and sleeping ---- */

/* Returns false if there is work already. Otherwise it fills `fds`, and may bring `*until` forward.
 */
static bool prepare_to_sleep(struct loop *loop, const struct wait_condition *condition,
                             struct pollfd *fds, int64_t *until) {
  if (loop->callbacks.first || loop->has_more_work || loop->deferred.first)
    return false;
  for (unsigned i = 0; i < loop->endpoint_count; i++) {
    struct van_endpoint *endpoint = loop->endpoints[i]->van;
    if (endpoint->fd < 0)
      *until = clock_earlier(*until, loop->now + POLL_INTERVAL);
    else if (!endpoint->ops->arm(endpoint))
      return false;
    fds[i] = (struct pollfd){.fd = endpoint->fd, .events = POLLIN};
  }
  fds[loop->endpoint_count] = (struct pollfd){.fd = loop->wakeup_fd, .events = POLLIN};
  atomic_store(&loop->is_asleep, true);
  return !atomic_load(&loop->has_news) && !is_met(condition);
}

static bool try_become_driver(struct loop *loop, enum loop_driver kind) {
  enum loop_driver none = DRIVER_NONE;
  if (!atomic_compare_exchange_strong(&loop->driver, &none, kind))
    return false;
  if (atomic_load(&loop->is_lent) != (kind == DRIVER_LENT_THREAD))
    atomic_store(&loop->is_lent, kind == DRIVER_LENT_THREAD);
  return true;
}

static void wake_own_thread(struct driver *driver) {
  if (atomic_load(&driver->awaits_turn_end))
    wakeup_all(&driver->loop->standby);
}

/* Returns the companion if it has calls in flight and this thread has become its driver. If its own
 * thread drives it, that thread is asked to stand by. */
static struct driver *take_companion(struct driver *driver) {
  struct driver *companion = atomic_load(&driver->companion);
  if (!companion || !atomic_load(driver->companion_calls))
    return NULL;
  if (try_become_driver(companion->loop, DRIVER_LENT_THREAD))
    return companion;
  if (!atomic_exchange(&companion->is_wanted, true))
    loop_wake(companion->loop);
  return NULL;
}

/* The companion's lock is held, and is released. */
static void leave_companion(struct driver *companion) {
  companion->loop->needs_driver = false;
  atomic_store(&companion->loop->driver, DRIVER_NONE);
  loop_unlock(companion->loop);
  atomic_fetch_add(&companion->turns, 1);
  wake_own_thread(companion);
}

/* The companion's callbacks may post to this loop, so its lock is released meanwhile. */
OUT_OF_LINE static bool pass_companion(struct driver *driver) {
  struct driver *companion = take_companion(driver);
  if (!companion)
    return false;
  struct loop *loop = loop_driven = companion->loop;
  driver->loop->companion = loop;
  driver->loop->needs_driver = false;
  loop_unlock(driver->loop);
  loop_lock(loop);
  bool worked = loop_pass(loop);
  while (loop->callbacks.first || loop->deferred.first)
    (void)loop_pass(loop);
  leave_companion(companion);
  loop_driven = driver->loop;
  loop_lock(driver->loop);
  return worked;
}

/* These three frame a sleep of one loop. The first returns false if there is work already, and the
 * second releases the lock. */
static bool begin_sleep(struct loop *loop, const struct wait_condition *condition,
                        struct pollfd *fds, int64_t *until) {
  *until = clock_earlier(*until, loop->timers.first ? loop->timers.first->key : NEVER);
  if (prepare_to_sleep(loop, condition, fds, until))
    return true;
  atomic_store(&loop->is_asleep, false);
  loop->next_thorough_poll = 0;
  return false;
}

static nfds_t release_for_sleep(struct loop *loop) {
  nfds_t count = loop->endpoint_count + 1;
  loop->needs_driver = false;
  loop_unlock(loop);
  return count;
}

static void end_sleep(struct loop *loop, const struct pollfd *fds, nfds_t count) {
  eventfd_t wakeups;
  if (fds[count - 1].revents)
    (void)eventfd_read(loop->wakeup_fd, &wakeups);
  atomic_store(&loop->is_asleep, false);
  loop_lock(loop);
  for (nfds_t i = 0; i + 1 < count; i++)
    loop->endpoints[i]->is_woken = fds[i].revents || fds[i].fd < 0;
}

/* A companion that has calls in flight sleeps in the same call. */
static void sleep_until_work(struct driver *driver, const struct wait_condition *condition) {
  struct loop *loop = driver->loop;
  struct pollfd fds[2 * (MAX_VANS + 1)];
  int64_t until = condition->deadline, now = loop->now;
  if (!begin_sleep(loop, condition, fds, &until))
    return;
  nfds_t count = release_for_sleep(loop), companion_count = 0;
  struct driver *companion = take_companion(driver);
  if (companion) {
    loop_lock(companion->loop);
    if (begin_sleep(companion->loop, condition, fds + count, &until))
      companion_count = release_for_sleep(companion->loop);
  }
  struct timespec timeout = clock_timespec(until > now ? until - now : 0);
  if (!companion || companion_count)
    (void)ppoll(fds, count + companion_count, until == NEVER ? NULL : &timeout, NULL);
  if (companion_count)
    end_sleep(companion->loop, fds + count, companion_count);
  if (companion)
    leave_companion(companion);
  end_sleep(loop, fds, count);
}

static void check_for_preemption(struct driver *driver) {
  struct rusage usage;
  if (getrusage(RUSAGE_THREAD, &usage) != 0)
    return;
  driver->has_core_to_itself = usage.ru_nivcsw == driver->preemptions;
  driver->preemptions = usage.ru_nivcsw;
}

static void yield(struct driver *driver) {
  struct loop *loop = driver->loop;
  loop->needs_driver = false;
  loop_unlock(loop);
  sched_yield();
  int64_t now = clock_now();
  if (now - loop->now > LONG_YIELD)
    driver->no_polling_until = now + SHARED_CORE_TIME;
  if (driver->has_core_to_itself || ++driver->yields % YIELDS_PER_CHECK == 0)
    check_for_preemption(driver);
  loop_lock(loop);
}

/* After a sleep: the driver will poll for longer if that would have saved the sleep, and otherwise
 * for a shorter time. */
static void adapt_poll_time(struct driver *driver, int64_t idle_time) {
  if (idle_time < MAX_POLL_TIME)
    driver->poll_time = clock_earlier(2 * idle_time + driver->poll_time, MAX_POLL_TIME);
  else
    driver->poll_time /= 2;
}

static int64_t time_to_poll(struct driver *driver) {
  struct loop *loop = driver->loop;
  if (loop->has_busy_thread && driver->no_polling_until < loop->now + BUSY_THREAD_TIME)
    driver->no_polling_until = loop->now + BUSY_THREAD_TIME;
  loop->has_busy_thread = false;
  return loop->now < driver->no_polling_until ? 0 : driver->poll_time;
}

/* Runs after try_become_driver has succeeded, and gives that role up at its end. */
static void drive(struct driver *driver, const struct wait_condition *condition) {
  struct loop *loop = driver->loop;
  loop_driven = loop;
  loop_lock(loop);
  int64_t idle_since = 0;
  bool has_slept = false, is_spinning = false;
  for (;;) {
    bool worked = is_spinning ? loop_pass_again(loop) : loop_pass(loop);
    is_spinning = false;
    if (UNLIKELY(atomic_load(&driver->companion)))
      worked |= pass_companion(driver);
    if (worked && has_slept)
      adapt_poll_time(driver, loop->flushed_at - idle_since);
    if (is_met(condition) || loop->now >= condition->deadline)
      break;
    if (worked) {
      idle_since = 0;
      has_slept = false;
      continue;
    }
    if (!idle_since)
      idle_since = loop->now;
    int64_t idle_time = loop->now - idle_since, poll_time = time_to_poll(driver);
    if (idle_time < MIN_POLL_TIME ||
        (driver->has_core_to_itself && idle_time < clock_earlier(UNSHARED_POLL_TIME, poll_time))) {
      cpu_relax();
      is_spinning = true;
    } else if (idle_time < poll_time) {
      yield(driver);
    } else {
      sleep_until_work(driver, condition);
      has_slept = true;
    }
  }
  loop->needs_driver = loop->callbacks.first || loop->deferred.first;
  atomic_store(&loop->driver, DRIVER_NONE);
  loop_unlock(loop);
  loop_driven = NULL;
  if (atomic_load(&driver->waiters))
    wakeup_all(driver->wakeup);
}

/* ---- The loop's own thread ---- */

static bool should_hand_over(void *context) {
  struct driver *driver = context;
  return atomic_load(&driver->waiters) || atomic_load(&driver->is_stopping) ||
         atomic_load(&driver->is_wanted);
}

/* Returns when no caller seems to be about to drive. */
static void stand_by(struct driver *driver) {
  struct loop *loop = driver->loop;
  for (;;) {
    unsigned turns = atomic_load(&driver->turns);
    unsigned count = wakeup_count(&loop->standby);
    if (atomic_exchange(&loop->is_urged, false) || atomic_load(&driver->is_stopping))
      return;
    wakeup_sleep(&loop->standby, count, clock_now() + STANDBY_TIME);
    if (atomic_load(&driver->turns) != turns)
      continue;
    count = wakeup_count(&loop->standby);
    atomic_store(&driver->awaits_turn_end, true);
    bool has_driver = atomic_load(&loop->driver) != DRIVER_NONE;
    if (has_driver && !atomic_load(&driver->is_stopping))
      wakeup_sleep(&loop->standby, count, NEVER);
    atomic_store(&driver->awaits_turn_end, false);
    if (!has_driver)
      return;
  }
}

static void pin_thread(const struct driver *driver) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(driver->cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0)
    log_write(
        driver->log, PSLITE_LOG_WARNING,
        "PSLITE_CPUS names CPU %d, which this process may not use; that thread is not pinned. "
        "See taskset -p for the CPUs that it may",
        driver->cpu);
}

static void *run_thread(void *context) {
  struct driver *driver = context;
  if (driver->cpu >= 0)
    pin_thread(driver);
  while (!atomic_load(&driver->is_stopping)) {
    if (!atomic_load(&driver->waiters) && try_become_driver(driver->loop, DRIVER_OWN_THREAD)) {
      drive(driver, &(struct wait_condition){should_hand_over, driver, NEVER});
      atomic_store(&driver->is_wanted, false);
      atomic_store(&driver->loop->is_urged, false);
    }
    stand_by(driver);
  }
  return NULL;
}

pslite_status driver_start_thread(struct driver *driver, const char *name, struct error *error) {
  pslite_status status = thread_start(&driver->thread, name, run_thread, driver, error);
  driver->has_thread = status == PSLITE_OK;
  return status;
}

void driver_stop_thread(struct driver *driver) {
  if (!driver->has_thread)
    return;
  atomic_store(&driver->is_stopping, true);
  loop_wake(driver->loop);
  wakeup_all(&driver->loop->standby);
  pthread_join(driver->thread, NULL);
  driver->has_thread = false;
}

/* ---- Callers who wait ---- */

/* Returns true when the caller has become the driver, and false when it no longer needs to. */
static bool await_turn(struct driver *driver, enum loop_driver kind,
                       const struct wait_condition *condition) {
  struct loop *loop = driver->loop;
  if (try_become_driver(loop, kind))
    return true;
  atomic_fetch_add(&driver->waiters, 1);
  bool is_driver = false;
  for (;;) {
    unsigned count = wakeup_count(driver->wakeup);
    if (is_met(condition) || clock_now() >= condition->deadline)
      break;
    is_driver = try_become_driver(loop, kind);
    if (is_driver)
      break;
    enum loop_driver current = atomic_load(&loop->driver);
    if (current == DRIVER_OWN_THREAD || current == DRIVER_LENT_THREAD)
      loop_wake(loop);
    wakeup_sleep(driver->wakeup, count, condition->deadline);
  }
  atomic_fetch_sub(&driver->waiters, 1);
  return is_driver;
}

void driver_wait(struct driver *driver, const struct wait_condition *condition) {
  if (!await_turn(driver, DRIVER_WAITER, condition))
    return;
  drive(driver, condition);
  atomic_fetch_add(&driver->turns, 1);
  wake_own_thread(driver);
}

static bool always(void *context) {
  (void)context;
  return true;
}

/* A poll does not count as a turn: a caller who polls now and then still needs the own thread. */
void driver_poll(struct driver *driver) {
  if (loop_driven || !try_become_driver(driver->loop, DRIVER_WAITER))
    return;
  drive(driver, &(struct wait_condition){always, NULL, NEVER});
  wake_own_thread(driver);
}

/* ---- Lent threads ---- */

struct loan {
  struct driver *driver;
  const struct wait_condition *condition;
};

/* A lent thread takes the loop only from the loop's own thread. */
static bool should_forgo_turn(void *context) {
  const struct loan *loan = context;
  enum loop_driver current = atomic_load(&loan->driver->loop->driver);
  return current == DRIVER_WAITER || current == DRIVER_LENT_THREAD ||
         atomic_load(&loan->driver->is_stopping) || is_met(loan->condition);
}

static bool should_end_turn(void *context) {
  const struct loan *loan = context;
  return is_met(loan->condition) || should_hand_over(loan->driver);
}

void driver_lend(struct driver *driver, const struct wait_condition *condition) {
  struct loan loan = {driver, condition};
  if (driver->cpu >= 0 || should_forgo_turn(&loan) ||
      !await_turn(driver, DRIVER_LENT_THREAD,
                  &(struct wait_condition){should_forgo_turn, &loan, NEVER}))
    return;
  drive(driver, &(struct wait_condition){should_end_turn, &loan, NEVER});
  atomic_fetch_add(&driver->turns, 1);
  wake_own_thread(driver);
}

void driver_recall(struct driver *driver) {
  atomic_store(&driver->loop->is_lent, false);
  wakeup_all(driver->wakeup);
  loop_wake(driver->loop);
}
