/* Who drives a lane, and when the driver polls or sleeps. */
#include "base/await.h"
#include "transport/lane.h"
#include "transport/peer.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

/* The lane's own thread takes over when no caller has waited for this long. */
#define STANDBY_TIME (500 * MICROSECOND)

/* An idle driver polls for between MIN_SPIN and MAX_SPIN before it sleeps. The latter must outlast
 * a peer's wake-up, or two ends that have both slept once would never stop sleeping. After MIN_SPIN
 * it offers its core to other threads between polls; after LONE_SPIN, if none has taken it lately.
 */
#define MIN_SPIN (3 * MICROSECOND)
#define LONE_SPIN (50 * MICROSECOND)
#define YIELDS_PER_LOOK 16
#define MAX_SPIN MILLISECOND

/* A yield that lasts this long has met a thread that computes. A sleeper would have been woken
 * ahead of that thread, so for a while the driver sleeps instead. */
#define LONG_YIELD (1500 * MICROSECOND)
#define CROWDED_TIME (50 * MILLISECOND)

/* So it does while other threads of the node work on large values. Beside a driver that polls, the
 * kernel sees no idle core, and leaves those threads to share one. */
#define BUSY_NEIGHBOUR_TIME (5 * MILLISECOND)

struct errand {
  bool (*done)(void *context);
  void *context;
  int64_t deadline;
};

static bool prepare_to_sleep(struct lane *lane, const struct errand *errand, struct pollfd *fds) {
  if (lane->ready.first || lane->has_more_to_send || !list_empty(&lane->broken))
    return false;
  for (unsigned i = 0; i < lane->open_port_count; i++) {
    struct port *port = lane->open_ports[i];
    if (!port->ops->arm(port->endpoint))
      return false;
    fds[i] = (struct pollfd){.fd = port->endpoint->fd, .events = POLLIN};
  }
  fds[lane->open_port_count] = (struct pollfd){.fd = lane->bell, .events = POLLIN};
  atomic_store(&lane->asleep, true);
  return !atomic_load(&lane->has_news) && !errand->done(errand->context);
}

static void sleep_until_work(struct lane *lane, const struct errand *errand) {
  struct pollfd fds[MAX_VANS + 1];
  if (prepare_to_sleep(lane, errand, fds)) {
    unsigned count = lane->open_port_count;
    int64_t until =
        clock_earlier(errand->deadline, lane->timers.first ? lane->timers.first->key : NEVER);
    struct timespec timeout = clock_timespec(until > lane->now ? until - lane->now : 0);
    lane->needs_driver = false;
    lane_unlock(lane);
    if (ppoll(fds, count + 1, until == NEVER ? NULL : &timeout, NULL) > 0 && fds[count].revents) {
      eventfd_t rings;
      (void)eventfd_read(lane->bell, &rings);
    }
    atomic_store(&lane->asleep, false);
    lane_lock(lane);
    for (unsigned i = 0; i < count; i++)
      lane->open_ports[i]->woken = fds[i].revents != 0;
  } else {
    atomic_store(&lane->asleep, false);
    lane->next_thorough = 0;
  }
}

static void look_for_company(struct lane *lane) {
  struct rusage usage;
  if (getrusage(RUSAGE_THREAD, &usage) != 0)
    return;
  lane->is_alone = usage.ru_nivcsw == lane->switches;
  lane->switches = usage.ru_nivcsw;
}

static void yield(struct lane *lane) {
  lane->needs_driver = false;
  lane_unlock(lane);
  sched_yield();
  int64_t now = clock_now();
  if (now - lane->now > LONG_YIELD)
    lane->crowded_until = now + CROWDED_TIME;
  if (lane->is_alone || ++lane->yields % YIELDS_PER_LOOK == 0)
    look_for_company(lane);
  lane_lock(lane);
}

/* Polls for longer when a little more would have saved a sleep, and for less when it would not. */
static void learn(struct lane *lane, int64_t idle_time) {
  if (idle_time < MAX_SPIN)
    lane->spin = clock_earlier(2 * idle_time + lane->spin, MAX_SPIN);
  else
    lane->spin /= 2;
}

static int64_t time_to_spin(struct lane *lane) {
  if (lane->has_busy_neighbour && lane->crowded_until < lane->now + BUSY_NEIGHBOUR_TIME)
    lane->crowded_until = lane->now + BUSY_NEIGHBOUR_TIME;
  lane->has_busy_neighbour = false;
  return lane->now < lane->crowded_until ? 0 : lane->spin;
}

static void drive(struct lane *lane, const struct errand *errand) {
  lane_lock(lane);
  int64_t idle_since = 0;
  bool slept = false;
  for (;;) {
    bool worked = lane_pass(lane);
    if (worked && slept)
      learn(lane, lane->flushed_at - idle_since);
    if (errand->done(errand->context) || lane->now >= errand->deadline)
      break;
    if (worked) {
      idle_since = 0;
      slept = false;
      continue;
    }
    if (!idle_since)
      idle_since = lane->now;
    int64_t idle_time = lane->now - idle_since, spin = time_to_spin(lane);
    if (idle_time < MIN_SPIN || (lane->is_alone && idle_time < clock_earlier(LONE_SPIN, spin))) {
      cpu_relax();
    } else if (idle_time < spin) {
      yield(lane);
    } else {
      sleep_until_work(lane, errand);
      slept = true;
    }
  }
  lane->needs_driver = lane->ready.first || !list_empty(&lane->broken);
  atomic_store(&lane->driver, DRIVER_NONE);
  lane_unlock(lane);
  if (atomic_load(&lane->waiters))
    wakeup_all(lane->transport->config.wakeup);
}

static bool take_wheel(struct lane *lane, enum driver driver) {
  enum driver none = DRIVER_NONE;
  return atomic_compare_exchange_strong(&lane->driver, &none, driver);
}

/* ---- The lane's own thread ---- */

static bool should_hand_over(void *context) {
  struct lane *lane = context;
  return atomic_load(&lane->waiters) || atomic_load(&lane->stopping);
}

/* Returns when no waiter seems to be about to drive. */
static void stand_by(struct lane *lane) {
  for (;;) {
    unsigned turns = atomic_load(&lane->turns);
    unsigned count = wakeup_count(&lane->standby);
    if (atomic_exchange(&lane->urged, false) || atomic_load(&lane->stopping))
      return;
    wakeup_sleep(&lane->standby, count, clock_now() + STANDBY_TIME);
    if (atomic_load(&lane->turns) != turns)
      continue;
    count = wakeup_count(&lane->standby);
    atomic_store(&lane->parked, true);
    bool vacant = atomic_load(&lane->driver) == DRIVER_NONE;
    if (!vacant && !atomic_load(&lane->stopping))
      wakeup_sleep(&lane->standby, count, NEVER);
    atomic_store(&lane->parked, false);
    if (vacant)
      return;
  }
}

static void pin_thread(struct lane *lane) {
  const struct transport_config *config = &lane->transport->config;
  const struct cpu_list *cpus = &config->settings->cpus;
  if (!cpus->count)
    return;
  /* A joint node's worker lanes take the cores after its server's. */
  bool second = config->role == PSLITE_WORKER && (config->settings->roles & PSLITE_SERVER);
  unsigned position = lane->index + (second ? lane->transport->lane_count : 0);
  int cpu = cpus->numbers[position % cpus->count];
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0)
    log_write(
        config->log, PSLITE_LOG_WARNING,
        "PSLITE_CPUS names CPU %d, which this process may not use; that thread is not pinned. "
        "See taskset -p for the CPUs that it may",
        cpu);
}

static void *run_thread(void *context) {
  struct lane *lane = context;
  pin_thread(lane);
  while (!atomic_load(&lane->stopping)) {
    if (!atomic_load(&lane->waiters) && take_wheel(lane, DRIVER_OWN_THREAD)) {
      drive(lane, &(struct errand){should_hand_over, lane, NEVER});
      atomic_store(&lane->urged, false);
    }
    stand_by(lane);
  }
  return NULL;
}

pslite_status lane_start_thread(struct lane *lane, struct error *error) {
  bool serves = lane->transport->config.role == PSLITE_SERVER;
  pslite_status status = thread_start(&lane->thread, serves ? "pslite-server" : "pslite-worker",
                                      run_thread, lane, error);
  lane->has_thread = status == PSLITE_OK;
  return status;
}

void lane_stop_thread(struct lane *lane) {
  if (lane->has_thread) {
    atomic_store(&lane->stopping, true);
    lane_rouse(lane);
    wakeup_all(&lane->standby);
    pthread_join(lane->thread, NULL);
    lane->has_thread = false;
  }
  while (atomic_load(&lane->answerers))
    nanosleep(&(struct timespec){.tv_nsec = 100 * MICROSECOND}, NULL);
  lane_lock(lane);
  while (lane->ready.first) {
    lane_leave(lane);
    lane_return(lane);
  }
  lane_unlock(lane);
}

/* ---- Callers ---- */

static void end_turn(struct lane *lane) {
  atomic_fetch_add(&lane->turns, 1);
  if (atomic_load(&lane->parked))
    wakeup_all(&lane->standby);
}

/* Returns true when the caller has become the driver, and false when it need not any more. */
static bool await_turn(struct lane *lane, const struct errand *errand) {
  if (take_wheel(lane, DRIVER_WAITER))
    return true;
  struct wakeup *wakeup = lane->transport->config.wakeup;
  atomic_fetch_add(&lane->waiters, 1);
  bool driving = false;
  for (;;) {
    unsigned count = wakeup_count(wakeup);
    if (errand->done(errand->context) || clock_now() >= errand->deadline)
      break;
    driving = take_wheel(lane, DRIVER_WAITER);
    if (driving)
      break;
    if (atomic_load(&lane->driver) == DRIVER_OWN_THREAD)
      lane_rouse(lane);
    wakeup_sleep(wakeup, count, errand->deadline);
  }
  atomic_fetch_sub(&lane->waiters, 1);
  return driving;
}

bool transport_wait(struct transport *transport, bool (*done)(void *context), void *context,
                    int64_t deadline) {
  if (transport->lane_count > 1)
    return wakeup_await(transport->config.wakeup, done, context, deadline);
  struct lane *lane = transport->lanes;
  struct errand errand = {done, context, deadline};
  if (await_turn(lane, &errand)) {
    drive(lane, &errand);
    end_turn(lane);
  }
  return done(context);
}

static bool at_once(void *context) {
  (void)context;
  return true;
}

void transport_poll(struct transport *transport) {
  struct lane *lane = transport->lanes;
  if (transport->lane_count > 1 || lane_calling || !take_wheel(lane, DRIVER_WAITER))
    return;
  drive(lane, &(struct errand){at_once, NULL, NEVER});
  /* Not counted as a turn: a caller who only tests now and then needs the lane's own thread. */
  if (atomic_load(&lane->parked))
    wakeup_all(&lane->standby);
}

void transport_urge(struct transport *transport) {
  if (atomic_load(&transport->lanes->driver) == DRIVER_NONE)
    lane_rouse(transport->lanes);
}

bool transport_in_callback(void) {
  return lane_calling != NULL;
}
