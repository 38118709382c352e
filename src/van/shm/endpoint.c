/* The shm van's table of operations, and the opening, polling and closing of its endpoints. Every
 * poll looks at the rings of the links. Only a thorough poll looks at their sockets, the listener
 * and the timer, which together form the endpoint's epoll set. shm.h lists the van's files. */
#include "van/shm/shm.h"

#include "van/shm/close.h"
#include "van/shm/dial.h"
#include "van/shm/events.h"
#include "van/shm/handshake.h"
#include "van/shm/lending.h"
#include "van/shm/link.h"
#include "van/shm/listener.h"
#include "van/shm/progress.h"
#include "van/shm/receive.h"
#include "van/shm/send.h"
#include "van/shm/views.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define TRANSIT_SIZE (16 * MIB)
#define MIN_TRANSIT_SIZE (8 * KIB)
#define VIEW_BUDGET 8192 /* for a node; a quarter of vm.max_map_count, at 2 mappings each */
#define MIN_VIEWS 4
#define SPARE_UNGREETED 64
#define IDLE_POLLS_TO_QUIET 256
#define QUIET_PER_POLL 8
#define EVENTS_PER_POLL 64

struct shm_van {
  struct van base;
  struct van_config config;
};

/* ---- Opening and closing ---- */

/* If the pool's size is limited, the transit slabs of all endpoints together take half of it. */
static size_t transit_size(const struct van_config *config) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  size_t size = TRANSIT_SIZE;
  if (config->settings->pool_size)
    size = min_size(size, config->settings->pool_size / 2 / max_size(config->endpoint_count, 1));
  return max_size(round_down(size, page), round_up(MIN_TRANSIT_SIZE, page));
}

static pslite_status open_descriptors(struct shm_endpoint *endpoint, struct error *error) {
  endpoint->base.fd = epoll_create1(EPOLL_CLOEXEC);
  if (endpoint->base.fd >= 0)
    endpoint->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
  int number = endpoint->timer < 0 ? errno
                                   : shm_events_watch(endpoint, EPOLL_CTL_ADD, endpoint->timer,
                                                      EPOLLIN, &endpoint->timer);
  return number ? FAIL_ERRNO(error, number, "cannot open a shm endpoint") : PSLITE_OK;
}

static void close_endpoint(struct van_endpoint *base) {
  struct shm_endpoint *endpoint = shm_endpoint_of(base);
  LIST_EACH (entry, &endpoint->links) {
    shm_close_now(CONTAINER_OF(entry, struct shm_link, entry));
  }
  if (endpoint->listener >= 0)
    shm_listener_close(endpoint);
  if (base->transit)
    region_drop(base->transit);
  if (endpoint->timer >= 0)
    close(endpoint->timer);
  if (base->fd >= 0)
    close(base->fd);
  free(endpoint);
}

static pslite_status open_endpoint(struct van *van, const struct van_endpoint_config *config,
                                   struct van_endpoint **opened, struct error *error) {
  const struct van_config *van_config = &CONTAINER_OF(van, struct shm_van, base)->config;
  struct shm_endpoint *endpoint = malloc(sizeof *endpoint);
  if (!endpoint)
    return FAIL_ERRNO(error, ENOMEM, "cannot open a shm endpoint");
  size_t views = VIEW_BUDGET / max_size(van_config->link_count, 1);
  *endpoint = (struct shm_endpoint){
      .base = {.ops = van->ops, .fd = -1},
      .sink = config->sink,
      .context = config->context,
      .memory = van_config->memory,
      .log = van_config->log,
      .view_count = (unsigned)min_size(max_size(views, MIN_VIEWS), SHM_MAX_SLOTS),
      /* A peer may dial once for each of its threads. */
      .ungreeted_limit = config->link_count * MAX_THREADS + SPARE_UNGREETED,
      .listener = -1,
      .timer = -1,
      .next_tick = NEVER};
  list_init(&endpoint->busy);
  list_init(&endpoint->quiet);
  list_init(&endpoint->links);
  pslite_status status = open_descriptors(endpoint, error);
  if (status == PSLITE_OK)
    status = memory_make_slab(endpoint->memory, transit_size(van_config), REGION_SHARED,
                              &endpoint->base.transit, error);
  if (status == PSLITE_OK && config->listens)
    status = shm_listener_open(endpoint, error);
  if (status != PSLITE_OK) {
    close_endpoint(&endpoint->base);
    return status;
  }
  *opened = &endpoint->base;
  return PSLITE_OK;
}

/* ---- The timer ---- */

/* The timer is cleared first. Each link that needs another tick schedules it again. */
static void tick(struct shm_endpoint *endpoint, int64_t now) {
  shm_events_set_timer(endpoint, NEVER);
  LIST_EACH (entry, &endpoint->links) {
    shm_progress_tick(CONTAINER_OF(entry, struct shm_link, entry), now);
  }
  if (endpoint->listener_paused)
    shm_listener_accept(endpoint);
}

/* ---- Polling ---- */

static inline bool link_has_work(struct shm_link *link) {
  return shm_receive_has_frame(link) ||
         (UNLIKELY(link->out.blocked) && shm_send_has_new_room(link));
}

static struct shm_link *polled_link(struct list *entry) {
  return CONTAINER_OF(entry, struct shm_link, poll_entry);
}

static void move_link(struct shm_link *link, struct list *to) {
  list_remove(&link->poll_entry);
  list_append(to, &link->poll_entry);
  link->idle_polls = 0;
}

/* Checks the next `count` quiet links, and moves those that have work to the busy list. */
static bool activate_links(struct shm_endpoint *endpoint, size_t count) {
  struct list *quiet = &endpoint->quiet;
  struct list *entry = quiet->next;
  bool found = false;
  for (; count && entry != quiet; count--) {
    struct shm_link *link = polled_link(entry);
    entry = entry->next;
    if (link_has_work(link)) {
      move_link(link, &endpoint->busy);
      found = true;
    }
  }
  if (entry != quiet) { /* the next call starts here */
    list_remove(quiet);
    list_append(entry, quiet);
  }
  return found;
}

static bool poll_rings(struct shm_endpoint *endpoint, bool thorough) {
  activate_links(endpoint, thorough ? SIZE_MAX : QUIET_PER_POLL);
  bool worked = false;
  LIST_EACH (entry, &endpoint->busy) {
    struct shm_link *link = polled_link(entry);
    if (link_has_work(link)) {
      link->idle_polls = 0;
      shm_receive_turn(link);
      if (UNLIKELY(link->state == SHM_BROKEN)) /* or its bad frame would count as work forever */
        shm_progress_tick(link, clock_now());
      worked = true;
    } else if (++link->idle_polls == IDLE_POLLS_TO_QUIET) {
      move_link(link, &endpoint->quiet);
    }
  }
  return worked;
}

static bool poll_descriptors(struct shm_endpoint *endpoint) {
  struct epoll_event events[EVENTS_PER_POLL];
  int count = epoll_wait(endpoint->base.fd, events, EVENTS_PER_POLL, 0);
  bool has_connections = false;
  for (int i = 0; i < count; i++) {
    void *source = events[i].data.ptr;
    if (source == &endpoint->listener)
      has_connections = true;
    else if (source != &endpoint->timer)
      shm_progress_read_socket(source);
  }
  /* Accepting and the tick come last, because both may free a link that `events` names. */
  if (has_connections)
    shm_listener_accept(endpoint);
  int64_t now = clock_now();
  bool due = now >= endpoint->next_tick;
  if (due)
    tick(endpoint, now);
  return count > 0 || due;
}

static void set_asleep(struct shm_endpoint *endpoint, bool asleep) {
  endpoint->armed = asleep;
  struct list *lists[] = {&endpoint->busy, &endpoint->quiet};
  for (size_t i = 0; i < COUNT_OF(lists); i++) {
    LIST_EACH (entry, lists[i]) {
      atomic_uint *flag = &polled_link(entry)->ours->asleep;
      if (asleep)
        atomic_store(flag, 1);
      else /* This pairs with nothing. A peer that sees it late sends a needless doorbell. */
        atomic_store_explicit(flag, 0, memory_order_relaxed);
    }
  }
}

static bool poll_endpoint(struct van_endpoint *base, bool thorough) {
  struct shm_endpoint *endpoint = shm_endpoint_of(base);
  if (UNLIKELY(endpoint->armed))
    set_asleep(endpoint, false);
  bool worked = poll_rings(endpoint, thorough);
  if (UNLIKELY(thorough))
    worked |= poll_descriptors(endpoint);
  return worked;
}

static bool arm_endpoint(struct van_endpoint *base) {
  struct shm_endpoint *endpoint = shm_endpoint_of(base);
  set_asleep(endpoint, true);
  LIST_EACH (entry, &endpoint->busy) {
    if (link_has_work(polled_link(entry)))
      return false;
  }
  return !activate_links(endpoint, SIZE_MAX);
}

/* ---- The van ---- */

static pslite_status open_van(const struct van_config *config, struct van **opened,
                              struct error *error) {
  struct shm_van *van = malloc(sizeof *van);
  if (!van)
    return FAIL_ERRNO(error, ENOMEM, "cannot open the shm van");
  *van = (struct shm_van){.base.ops = &shm_van, .config = *config};
  van->config.first_peer = NULL;
  *opened = &van->base;
  return PSLITE_OK;
}

static void close_van(struct van *van) {
  free(CONTAINER_OF(van, struct shm_van, base));
}

const struct van_ops shm_van = {
    .name = "shm",
    .reach = REGION_SHARED,
    .same_host_only = true,
    .accepts_in_poll = true,
    .lends_bodies = true,
    .descriptors = 2, /* the socket, and a memfd for as long as it takes to pass or map it */
    .parse_address = shm_parse_address,
    .open = open_van,
    .open_endpoint = open_endpoint,
    .close_endpoint = close_endpoint,
    .close_van = close_van,
    .connect = shm_dial_start,
    .reserve = shm_send_reserve,
    .send = shm_send_frame,
    .flush = shm_send_flush,
    .can_send_from = shm_lending_offer,
    .intact = shm_link_intact,
    .peer_is_reading = shm_link_peer_is_reading,
    .pin_body = shm_views_pin,
    .poll = poll_endpoint,
    .arm = arm_endpoint,
    .stop = shm_link_stop,
    .close = shm_close_link,
};
