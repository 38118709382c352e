/* An endpoint on several rails: opening it, polling the rails, and giving each link its turn. */
#include "van/rails/rails.h"

#include "base/text.h"
#include "van/addresses.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#define SPARE_UNDECIDED 128 /* connections allowed beyond those that the job may be making */

/* ---- Opening and closing ---- */

static pslite_status open_rail(struct rails_endpoint *endpoint, struct rails_adapter *adapter,
                               struct van_endpoint_config config, struct error *error) {
  struct rails_rail *rail = &endpoint->rails[endpoint->rail_count];
  *rail = (struct rails_rail){.endpoint = endpoint, .adapter = adapter};
  config.sink = &rails_sink;
  config.context = rail;
  config.needs_no_transit = endpoint->rail_count > 0;
  pslite_status status = endpoint->inner->open_endpoint(adapter->van, &config, &rail->inner, error);
  if (status != PSLITE_OK)
    return status;
  bool is_spare =
      adapter->rail->is_advertised &&
      adapter->rail->bits_per_second < endpoint->rails[0].adapter->rail->bits_per_second;
  if (config.listens && !van_address_add_rail(endpoint->base.address, rail->inner->address,
                                              endpoint->van->count, is_spare)) {
    endpoint->inner->close_endpoint(rail->inner);
    return FAIL(error, PSLITE_LIMIT, "its address is too long");
  }
  endpoint->rail_count++;
  return PSLITE_OK;
}

/* Fails only if no rail works, with the message of the last one. */
static pslite_status open_rails(struct rails_endpoint *endpoint,
                                const struct van_endpoint_config *config, struct error *error) {
  struct rails_van *van = endpoint->van;
  struct error cause, skipped = {0};
  pslite_status status = PSLITE_OK;
  for (struct rails_adapter *adapter = van->adapters; adapter < van->adapters + van->count;
       adapter++) {
    status = open_rail(endpoint, adapter, *config, &cause);
    if (status != PSLITE_OK)
      text_append(skipped.text, sizeof skipped.text, "\n  %s: %s", van_rail_name(adapter->rail),
                  cause.text);
  }
  if (endpoint->rail_count == 0)
    return FAIL(error, status, "%s", cause.text);
  if (skipped.text[0])
    log_write(van->log, PSLITE_LOG_WARNING, "the %s van goes on with %u of its %u rails:%s",
              van->ops.name, endpoint->rail_count, van->count, skipped.text);
  endpoint->base.transit = endpoint->rails[0].inner->transit;
  return PSLITE_OK;
}

static bool watch(struct rails_endpoint *endpoint, int fd) {
  struct epoll_event event = {.events = EPOLLIN};
  return fd >= 0 && epoll_ctl(endpoint->base.fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

/* If one rail can only be polled, so can the endpoint. */
static pslite_status open_descriptors(struct rails_endpoint *endpoint, struct error *error) {
  for (unsigned i = 0; i < endpoint->rail_count; i++)
    if (endpoint->rails[i].inner->fd < 0)
      return PSLITE_OK;
  endpoint->base.fd = epoll_create1(EPOLL_CLOEXEC);
  if (endpoint->base.fd >= 0)
    endpoint->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
  bool is_watched = watch(endpoint, endpoint->timer);
  for (unsigned i = 0; is_watched && i < endpoint->rail_count; i++)
    is_watched = watch(endpoint, endpoint->rails[i].inner->fd);
  return is_watched ? PSLITE_OK : FAIL_ERRNO(error, errno, "cannot watch an endpoint's rails");
}

pslite_status rails_open_endpoint(struct van *base, const struct van_endpoint_config *config,
                                  struct van_endpoint **opened, struct error *error) {
  struct rails_van *van = CONTAINER_OF(base, struct rails_van, base);
  struct rails_endpoint *endpoint = malloc(sizeof *endpoint);
  if (!endpoint)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an endpoint with several rails");
  *endpoint = (struct rails_endpoint){.base = {.ops = &van->ops, .fd = -1},
                                      .van = van,
                                      .inner = van->inner,
                                      .sink = config->sink,
                                      .context = config->context,
                                      .timer = -1,
                                      .next_tick = NEVER,
                                      .max_undecided =
                                          VAN_MAX_RAILS * config->link_count + SPARE_UNDECIDED};
  struct list *lists[] = {&endpoint->paths,  &endpoint->undecided, &endpoint->ended,
                          &endpoint->links,  &endpoint->ready,     &endpoint->blocked,
                          &endpoint->waiting};
  for (size_t i = 0; i < COUNT_OF(lists); i++)
    list_init(lists[i]);
  pslite_status status = open_rails(endpoint, config, error);
  if (status == PSLITE_OK)
    status = open_descriptors(endpoint, error);
  if (status == PSLITE_OK)
    *opened = &endpoint->base;
  else
    rails_close_endpoint(&endpoint->base);
  return status;
}

/* The paths that never belonged to a link of the transport's are still to be stopped. */
void rails_close_endpoint(struct van_endpoint *base) {
  struct rails_endpoint *endpoint = rails_endpoint_of(base);
  endpoint->sink = NULL;
  LIST_EACH (entry, &endpoint->undecided)
    rails_path_end(CONTAINER_OF(entry, struct rails_path, entry), "");
  rails_clear_ended(endpoint);
  while (endpoint->stopping_count)
    (void)rails_poll(base, true);
  for (unsigned i = endpoint->rail_count; i-- > 0;)
    endpoint->inner->close_endpoint(endpoint->rails[i].inner);
  LIST_EACH (entry, &endpoint->paths)
    rails_path_free(CONTAINER_OF(entry, struct rails_path, entry));
  if (endpoint->timer >= 0)
    close(endpoint->timer);
  if (base->fd >= 0)
    close(base->fd);
  free(endpoint);
}

/* ---- A link's turn ---- */

static void fail_without_paths(struct rails_link *link) {
  struct error reasons = {0};
  for (const struct rails_slot *slot = link->slots; slot < link->slots + VAN_MAX_RAILS; slot++)
    if (slot->rail && !slot->path)
      text_append(reasons.text, sizeof reasons.text, "\n  %s: %s",
                  van_rail_name(slot->rail->adapter->rail), failure_message(&slot->failure));
  rails_link_fail(link, "none of its rails works:%s", reasons.text);
}

/* Joins the paths that have been waiting, and fails a link that has none to carry its heads. */
static void review_paths(struct rails_link *link) {
  bool can_go_on = false;
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++) {
    struct rails_path *path = link->slots[i].path;
    if (!path)
      continue;
    if (UNLIKELY(path->state == PATH_WAITING) && link->is_confirmed)
      rails_path_join(path, OWES_JOIN);
    can_go_on |= link->state == JOINED_CONNECTING || rails_takes_heads(rails_joined_path(link, i));
  }
  if (UNLIKELY(!can_go_on))
    fail_without_paths(link);
}

/* Pulls go out before the deliveries too, so that the rails stay busy during a handler. */
static void take_turn(struct rails_link *link) {
  const struct van_sink *sink = link->endpoint->sink;
  if (link->state < JOINED_FAILING)
    review_paths(link);
  if (link->state == JOINED_STOPPING && !link->unfenced) {
    rails_link_advance(link, JOINED_STOPPED);
    sink->stopped(link->handle.owner);
  }
  if (link->state > JOINED_FAILING)
    return;
  rails_fetch(link);
  if (rails_deliver(link)) {
    rails_link_make_ready(link);
  } else if (UNLIKELY(link->state == JOINED_FAILING)) {
    rails_link_advance(link, JOINED_FAILED);
    sink->failed(link->handle.owner, failure_message(&link->failure),
                 link->is_absent && !link->handle.base.max_head);
  }
  if (!list_empty(&link->in.unplaced))
    rails_fetch(link);
}

/* ---- Polling ---- */

/* A thorough poll makes a van ask again for the landings that it was refused. */
static bool poll_rails(struct rails_endpoint *endpoint, bool thorough) {
  unsigned asking = 0;
  if (endpoint->has_released) {
    asking = endpoint->waiting_rails;
    endpoint->waiting_rails = 0;
    endpoint->has_released = false;
    for (struct list *entry; (entry = list_pop(&endpoint->waiting));)
      rails_link_make_ready(CONTAINER_OF(entry, struct rails_link, in_waiting));
  }
  if (asking)
    endpoint->first_rail = (endpoint->first_rail + 1) % endpoint->rail_count;
  bool worked = false;
  for (unsigned left = endpoint->rail_count, i = endpoint->first_rail; left > 0; left--) {
    struct rails_rail *rail = &endpoint->rails[i];
    if (rail->path_count || thorough)
      worked |= endpoint->inner->poll(rail->inner, thorough || (asking & 1U << i));
    i = i + 1 < endpoint->rail_count ? i + 1 : 0;
  }
  return worked;
}

static void sum_counters(struct rails_endpoint *endpoint) {
  struct van_endpoint *sum = &endpoint->base;
  sum->work_requests = sum->doorbells = sum->completions = 0;
  for (unsigned i = 0; i < endpoint->rail_count; i++) {
    const struct van_endpoint *part = endpoint->rails[i].inner;
    sum->work_requests += part->work_requests;
    sum->doorbells += part->doorbells;
    sum->completions += part->completions;
  }
}

bool rails_poll(struct van_endpoint *base, bool thorough) {
  struct rails_endpoint *endpoint = rails_endpoint_of(base);
  bool worked = poll_rails(endpoint, thorough);
  if (worked) {
    sum_counters(endpoint);
    for (struct list *entry; (entry = list_pop(&endpoint->blocked));)
      rails_link_make_ready(CONTAINER_OF(entry, struct rails_link, in_blocked));
  }
  if (thorough && clock_now() >= endpoint->next_tick)
    rails_tick(endpoint);
  if (UNLIKELY(!list_empty(&endpoint->ended)))
    rails_clear_ended(endpoint);

  struct list turns;
  list_init(&turns);
  list_move_all(&turns, &endpoint->ready);
  for (struct list *entry; (entry = list_pop(&turns)); worked = true)
    take_turn(CONTAINER_OF(entry, struct rails_link, in_ready));
  return worked;
}

bool rails_arm(struct van_endpoint *base) {
  struct rails_endpoint *endpoint = rails_endpoint_of(base);
  bool may_sleep =
      list_empty(&endpoint->ready) &&
      !(endpoint->has_released && (endpoint->waiting_rails || !list_empty(&endpoint->waiting)));
  for (unsigned i = 0; may_sleep && i < endpoint->rail_count; i++)
    may_sleep = endpoint->inner->arm(endpoint->rails[i].inner);
  return may_sleep;
}
