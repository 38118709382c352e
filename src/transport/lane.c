#include "transport/lane.h"

#include "transport/device_link.h"
#include "transport/link.h"
#include "transport/peer.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* Frames wait for company for about this long while callbacks run. */
#define FLUSH_DELAY (30 * MICROSECOND)

/* A small frame that is sent this soon after the previous one is part of a burst. */
#define BURST_GAP (20 * MICROSECOND)
#define BURST_SIZE (32 * KIB)

/* What an unanswered request is taken to cost its server, and how many any hold limit allows. */
#define OPEN_REQUEST_SIZE KIB
#define LEAST_OPEN_REQUESTS 4096

_Thread_local struct lane *lane_calling;

static void tick(struct task *task) {
  struct lane *lane = CONTAINER_OF(task, struct lane, tick);
  atomic_store(&lane->ticking, false);
  links_keep_alive(lane);
  landing_trim(lane, 2);
}

pslite_status lane_init(struct lane *lane, struct transport *transport, unsigned index,
                        struct error *error) {
  lane->transport = transport;
  lane->index = index;
  lane->trace = transport->config.trace;
  lane->tick.run = tick;
  const struct settings *settings = transport->config.settings;
  size_t link_count = max_size((size_t)settings->worker_count, 1) * (size_t)settings->threads;
  lane->max_unanswered =
      max_size(settings->hold_limit / OPEN_REQUEST_SIZE / link_count, LEAST_OPEN_REQUESTS);
  struct list *lists[] = {&lane->routes, &lane->links,     &lane->lingering, &lane->dirty,
                          &lane->broken, &lane->strangers, &lane->spares,    &lane->made};
  for (size_t i = 0; i < COUNT_OF(lists); i++)
    list_init(lists[i]);
  for (unsigned i = 0; i < vans_count(transport->config.vans); i++)
    lane->ports[i] = (struct port){.lane = lane, .ops = vans_ops(transport->config.vans, i)};
  lane->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (lane->bell < 0)
    return FAIL_ERRNO(error, errno, "cannot make an eventfd for a progress thread");
  lane->drain = malloc(LANE_DRAIN_SIZE);
  return lane->drain ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "no memory for a progress thread");
}

void lane_destroy(struct lane *lane) {
  LIST_EACH (entry, &lane->lingering) {
    link_closed(CONTAINER_OF(entry, struct link, entry));
  }
  LIST_EACH (entry, &lane->made) {
    lane->transport->side->free_spare(lane, entry);
  }
  for (unsigned i = 0; i < MAX_VANS; i++) {
    struct port *port = &lane->ports[i];
    arena_destroy(&port->out);
    arena_destroy(&port->in);
    if (port->endpoint)
      port->ops->close_endpoint(port->endpoint);
    failure_clear(&port->failure);
  }
  if (lane->device)
    device_lane_destroy(lane);
  landing_trim(lane, 0);
  free(lane->drain);
  if (lane->bell >= 0)
    close(lane->bell);
}

/* A van that lends its bodies needs no room for them to land in. */
static pslite_status divide_transit(struct port *port, size_t link_count, struct error *error) {
  struct region *transit = port->endpoint->transit;
  size_t in = port->ops->lends ? 0 : round_down(transit->size / 2, CHUNK_SIZE);
  size_t out = round_down(transit->size - in, CHUNK_SIZE);
  port->share = port_share(out, link_count);
  pslite_status status = arena_init(&port->out, transit, 0, out, error);
  return status == PSLITE_OK && in ? arena_init(&port->in, transit, out, in, error) : status;
}

pslite_status lane_open_port(struct lane *lane, unsigned van, const struct van_address *first_peer,
                             int listening_port, struct error *error) {
  struct port *port = &lane->ports[van];
  if (port->endpoint || port->failure.status != PSLITE_OK)
    return failure_report(&port->failure, error);
  struct transport *transport = lane->transport;
  struct van_endpoint_config config = {.sink = &link_sink,
                                       .context = port,
                                       .listens = !first_peer,
                                       .port = listening_port,
                                       .link_count = (size_t)transport->peer_count};
  struct van_endpoint *endpoint = NULL;
  pslite_status status =
      vans_open_endpoint(transport->config.vans, van, first_peer, &config, &endpoint, error);
  if (status == PSLITE_OK) {
    port->endpoint = endpoint;
    if (port->ops->reach)
      status = divide_transit(port, config.link_count, error);
  }
  if (status == PSLITE_OK)
    lane->open_ports[lane->open_port_count++] = port;
  else
    failure_record(&port->failure, status, error->text);
  return status;
}

/* ---- Tasks and the lock ---- */

static void enqueue(struct task_queue *queue, struct task *task) {
  task->next = NULL;
  *(queue->first ? &queue->last->next : &queue->first) = task;
  queue->last = task;
}

static void run_all(struct task *task) {
  while (task) {
    struct task *next = task->next;
    task->run(task);
    task = next;
  }
}

static bool empty_inbox(struct lane *lane) {
  if (LIKELY(!atomic_load(&lane->inbox)))
    return false;
  struct task *first = NULL;
  size_t count = 0;
  for (struct task *task = atomic_exchange(&lane->inbox, NULL), *earlier; task; task = earlier) {
    earlier = task->next;
    task->next = first;
    first = task;
    count++;
  }
  run_all(first);
  lane->may_delay = false;
  atomic_fetch_sub(&lane->inbox_size, count);
  return true;
}

void lane_lock(struct lane *lane) {
  lock_take(&lane->lock);
  empty_inbox(lane);
}

bool lane_try_lock(struct lane *lane) {
  if (!lock_try(&lane->lock)) {
    if (lane_calling != lane)
      return false;
    lock_wait(&lane->lock);
  }
  empty_inbox(lane);
  return true;
}

/* A poster that found the lock held has left its task in the inbox, so look once more. */
static void release(struct lane *lane, bool flush) {
  for (;;) {
    if (flush)
      lane_flush(lane);
    bool rouse = lane->needs_driver;
    lane->needs_driver = false;
    lane->may_delay = false;
    lock_give(&lane->lock);
    if (rouse)
      lane_rouse(lane);
    if (LIKELY(!atomic_load(&lane->inbox)) || !lock_try(&lane->lock))
      return;
    empty_inbox(lane);
    flush = true;
  }
}

void lane_unlock(struct lane *lane) {
  release(lane, lane_calling == lane ? lane->slow_callbacks : !lane->may_delay);
}

void lane_post(struct lane *lane, struct task *task) {
  if (lane_try_lock(lane)) {
    task->run(task);
    lane_unlock(lane);
    return;
  }
  atomic_fetch_add(&lane->inbox_size, 1);
  task->next = atomic_load(&lane->inbox);
  while (!atomic_compare_exchange_weak(&lane->inbox, &task->next, task)) {
  }
  if (lane_try_lock(lane))
    lane_unlock(lane);
}

void lane_rouse(struct lane *lane) {
  if (atomic_load(&lane->asleep) && atomic_exchange(&lane->asleep, false)) {
    (void)eventfd_write(lane->bell, 1);
  } else if (atomic_load(&lane->driver) == DRIVER_NONE && !atomic_exchange(&lane->urged, true)) {
    wakeup_all(&lane->standby);
  }
}

void lane_join_burst(struct lane *lane, const struct link *link) {
  const struct van_ops *ops = link->port->ops;
  bool has_driver = atomic_load(&lane->driver) != DRIVER_NONE;
  /* A callback may block. A van with a reach flushes for less than it costs to wake a driver. */
  if (lane->is_calling || (has_driver && ops->reach))
    return;
  int64_t now = clock_now();
  lane->may_delay = now - lane->issued_at < BURST_GAP && link->unflushed < BURST_SIZE;
  lane->issued_at = now;
  if (lane->may_delay && has_driver) {
    lane->needs_driver = true;
    lane->has_busy_neighbour |= ops->has_threads;
  }
}

void lane_make_ready(struct lane *lane, struct task *task) {
  enqueue(&lane->ready, task);
  lane->needs_driver = true;
}

void lane_run_afterwards(struct lane *lane, struct task *task) {
  enqueue(&lane->afterwards, task);
}

void lane_set_timer(struct lane *lane, struct timer *timer, int64_t time) {
  lane_clear_timer(lane, timer);
  heap_push(&lane->timers, &timer->entry, time);
  /* A sleeping driver has chosen its timeout already. */
  if (lane->timers.first == &timer->entry && atomic_load(&lane->asleep))
    lane->needs_driver = true;
}

/* ---- The driver's round ---- */

void lane_flush(struct lane *lane) {
  LIST_EACH (entry, &lane->dirty) {
    send_flush(CONTAINER_OF(entry, struct link, dirty));
  }
}

void lane_leave(struct lane *lane) {
  struct task *ready = lane->ready.first;
  lane->ready.first = NULL;
  lane->needs_driver = false;
  lane->is_calling = true;
  release(lane, lane->slow_callbacks);
  lane_calling = lane;
  run_all(ready);
}

void lane_return(struct lane *lane) {
  lane_calling = NULL;
  int64_t before = lane->now;
  lane->now = clock_now();
  lane_lock(lane);
  lane->is_calling = false;
  struct task *afterwards = lane->afterwards.first;
  lane->afterwards.first = NULL;
  run_all(afterwards);
  lane->slow_callbacks = lane->now - before > 10 * FLUSH_DELAY;
  if (lane->now - lane->flushed_at > FLUSH_DELAY) {
    lane->flushed_at = lane->now;
    lane_flush(lane);
  }
}

static void publish_counters(struct lane *lane) {
  uint64_t work_requests = 0, doorbells = 0, completions = 0;
  for (unsigned i = 0; i < lane->open_port_count; i++) {
    const struct van_endpoint *endpoint = lane->open_ports[i]->endpoint;
    work_requests += endpoint->work_requests;
    doorbells += endpoint->doorbells;
    completions += endpoint->completions;
  }
  if (completions == atomic_load(&lane->counters.completions))
    return;
  atomic_store(&lane->counters.work_requests, work_requests);
  atomic_store(&lane->counters.doorbells, doorbells);
  atomic_store(&lane->counters.completions, completions);
}

/* What may not be done inside a van's poll. */
static bool keep_house(struct lane *lane) {
  bool worked = false;
  if (UNLIKELY(atomic_load(&lane->has_news))) {
    atomic_store(&lane->has_news, false);
    routes_read_news(lane);
    worked = true;
  }
  while (UNLIKELY(lane->timers.first && lane->timers.first->key <= lane->now)) {
    struct timer *timer = CONTAINER_OF(lane->timers.first, struct timer, entry);
    lane_clear_timer(lane, timer);
    timer->fire(timer);
    worked = true;
  }
  while (UNLIKELY(!list_empty(&lane->broken))) {
    link_end(CONTAINER_OF(list_pop(&lane->broken), struct link, broken));
    worked = true;
  }
  return worked;
}

/* A port without links can only get a connection, which may wait for a thorough poll. */
static bool poll_ports(struct lane *lane) {
  bool thorough = lane->now >= lane->next_thorough;
  if (thorough)
    lane->next_thorough = lane->now + MILLISECOND;
  bool worked = false;
  for (unsigned i = 0; i < lane->open_port_count; i++) {
    struct port *port = lane->open_ports[i];
    bool fully = thorough || port->woken;
    port->woken = false;
    if (port->link_count || fully)
      worked |= port->ops->poll(port->endpoint, fully);
  }
  return worked;
}

bool lane_pass(struct lane *lane) {
  lane->now = clock_now();
  lane->flushed_at = lane->now;
  lane->passes++;
  bool worked = empty_inbox(lane) || lane->has_more_to_send;
  lane->has_more_to_send = false;
  lane_flush(lane);
  worked |= poll_ports(lane);
  worked |= keep_house(lane);
  if (lane->ready.first) {
    lane_leave(lane);
    lane_return(lane);
    worked = true;
  }
  if (worked) {
    lane_flush(lane);
    publish_counters(lane);
  }
  return worked;
}
