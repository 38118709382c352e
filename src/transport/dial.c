/* A worker's routes: choosing a van for each, making its link, and making it again. */
#include "base/text.h"
#include "transport/call.h"
#include "transport/link.h"
#include "van/addresses.h"

#include <stdlib.h>
#include <string.h>

#define ATTEMPTS_PER_VAN 3
#define CONNECT_TIME (10 * SECOND)
#define MAX_PAUSE (200 * MILLISECOND)

/* A server that no longer listens is dead, but the scheduler knows better why: wait for its word.
 */
#define OBITUARY_TIME SECOND

static const struct settings *settings_of(const struct route *route) {
  return route->lane->transport->config.settings;
}

static void stop_awaiting(struct route *route, pslite_status status) {
  struct transport *transport = route->lane->transport;
  if (!route->is_awaited)
    return;
  route->is_awaited = false;
  pthread_mutex_lock(&transport->peers_lock);
  if (status != PSLITE_OK)
    failure_record(&transport->start_failure, status, pslite_last_error());
  bool decided = --transport->awaited_routes == 0 || status != PSLITE_OK;
  pthread_mutex_unlock(&transport->peers_lock);
  if (decided)
    wakeup_all(transport->config.wakeup);
}

/* Fails everything on the route with this thread's message. Its link ends on its own time. */
static void shut(struct route *route, enum route_state state, pslite_status status) {
  route->state = state;
  lane_clear_timer(route->lane, &route->timer);
  if (route->link) {
    link_break(route->link, CAUSE_OURS, status);
    failure_clear(&route->link->failure);
    failure_record(&route->link->failure, status, pslite_last_error());
    route->link = NULL;
  }
  calls_fail(&route->doomed, status);
  calls_fail(&route->parked, status);
}

static void give_up(struct route *route, const char *reason) {
  struct transport *transport = route->lane->transport;
  if (route->is_awaited) {
    error_set(&thread_error, "cannot make a link to %s: %s", peer_name(transport, route->peer).text,
              reason);
    stop_awaiting(route, PSLITE_UNAVAILABLE);
    shut(route, ROUTE_DONE, PSLITE_UNAVAILABLE);
  } else {
    route_lose_peer(route, reason);
    dial_refresh(route);
  }
}

static void pass_over(struct route *route, const char *reason, bool must_warn) {
  if (!route->passed_over)
    route->passed_over = calloc(1, ERROR_CAPACITY);
  if (route->passed_over)
    text_append(route->passed_over, ERROR_CAPACITY, "\n  %s: %s",
                route->lane->ports[route->van].ops->name, reason);
  route->must_warn |= must_warn;
  route->van++;
  route->failures = 0;
}

static void retry(struct route *route) {
  int64_t pause = route->failures ? (5 * MILLISECOND) << min_size(route->failures, 8) : 0;
  lane_set_timer(route->lane, &route->timer, clock_now() + clock_earlier(pause, MAX_PAUSE));
}

/* A server answers only between handlers, and a slow handler is no death: while the scheduler
 * vouches for the server, the wait is long. */
static int64_t time_to_answer(const struct route *route) {
  const struct settings *settings = settings_of(route);
  bool vouched = !atomic_load(&route->lane->transport->scheduler_lost);
  return vouched && !route->is_awaited && settings->start_timeout > settings->peer_timeout
             ? settings->start_timeout
             : settings->peer_timeout;
}

static void report_doubt(struct route *route, const char *reason) {
  const struct transport_config *config = &route->lane->transport->config;
  config->doubted(config->node, route->peer->rank, route->incarnation,
                  &(struct doubt){route->index, route->good_attempt, reason});
}

/* How long a link that was up may stay down. */
static int64_t patience_with(struct route *route, enum link_cause cause, const char *reason) {
  const struct van_ops *ops = route->lane->ports[route->van].ops;
  int64_t timeout = settings_of(route)->peer_timeout;
  if (cause == CAUSE_ABSENT)
    report_doubt(route, reason);
  if (cause == CAUSE_ABSENT || cause == CAUSE_REFUSED)
    return OBITUARY_TIME;
  /* Within a host no network can be cut, so the server has only yet to answer. */
  if (cause == CAUSE_SILENT && ops->same_host_only)
    return time_to_answer(route);
  if (!ops->accepts_in_poll)
    return timeout;
  /* A server in a handler can't accept, which looks like a cut in the network. It alone can tell.
   */
  if (clock_now() - route->down_since >= timeout)
    report_doubt(route, reason);
  return time_to_answer(route);
}

static void attempt_failed(struct route *route, enum link_cause cause, const char *why) {
  char reason[ERROR_CAPACITY] = "";
  text_append(reason, sizeof reason, "%s", why);
  route->failures++;
  const struct van_ops *ops = route->lane->ports[route->van].ops;
  if (route->van_is_chosen) {
    if (clock_now() - route->down_since >= patience_with(route, cause, reason)) {
      error_set(&thread_error, "its link over %s broke, and cannot be made again: %s", ops->name,
                reason);
      give_up(route, pslite_last_error());
      return;
    }
  } else if (cause == CAUSE_ABSENT && ops->same_host_only) {
    pass_over(route, "the server is on another host, or in another network namespace", false);
  } else if (cause == CAUSE_SILENT || route->failures == ATTEMPTS_PER_VAN) {
    pass_over(route, reason, true);
  }
  retry(route);
}

/* Returns why the route's van can't lead to its server, or NULL. */
static const char *find_address(struct route *route, char address[VAN_ADDRESS_CAPACITY]) {
  struct transport *transport = route->lane->transport;
  const struct van_ops *ops = route->lane->ports[route->van].ops;
  struct peer *peer = route->peer;
  const char *obstacle = NULL;
  pthread_mutex_lock(&transport->peers_lock);
  unsigned lanes = old_lane_count(peer->addresses);
  if (!lanes || peer->route_count % lanes)
    obstacle = "the server's PSLITE_THREADS differs from its predecessor's";
  else if (ops->same_host_only && !peer->same_machine)
    obstacle = "the server is on another host";
  else if (!old_find(peer->addresses, ops->name, route->index / (peer->route_count / lanes),
                     address)) {
    char offered[MAX_VANS * VAN_NAME_CAPACITY];
    addresses_list_vans(peer->addresses, offered, sizeof offered);
    error_set(&thread_error, "the server offers only %s: see its log, and its PSLITE_VAN", offered);
    obstacle = pslite_last_error();
  } else if (!ops->reach) {
    addresses_relocate(address, peer->host);
  }
  pthread_mutex_unlock(&transport->peers_lock);
  return obstacle;
}

static void connect_to(struct route *route, struct port *port, const struct van_address *address) {
  struct link *link = link_create(port);
  if (!link) {
    attempt_failed(route, CAUSE_OURS, "out of memory");
    return;
  }
  if (port->ops->connect(port->endpoint, address, link, &link->van, &thread_error) != PSLITE_OK) {
    link_closed(link);
    attempt_failed(route, CAUSE_FAILED, pslite_last_error());
    return;
  }
  link->route = route;
  route->link = link;
  route->attempt++;
  lane_set_timer(route->lane, &link->timer,
                 clock_now() + clock_earlier(CONNECT_TIME, settings_of(route)->peer_timeout));
}

static bool try_van(struct route *route) {
  struct vans *vans = route->lane->transport->config.vans;
  struct port *port = &route->lane->ports[route->van];
  char address[VAN_ADDRESS_CAPACITY];
  const char *obstacle = find_address(route, address);
  bool must_warn = vans_are_named(vans) && !port->ops->same_host_only;
  if (obstacle) {
    pass_over(route, obstacle, must_warn);
    return false;
  }
  struct van_address parsed;
  if (!van_address_parse(port->ops, address, NULL, &parsed)) {
    pass_over(route, "the server's address is malformed", true);
    return false;
  }
  pslite_status status = lane_open_port(route->lane, route->van, &parsed, 0, &thread_error);
  if (status != PSLITE_OK) {
    pass_over(route, pslite_last_error(), must_warn || status != PSLITE_UNAVAILABLE);
    return false;
  }
  connect_to(route, port, &parsed);
  return true;
}

static void attempt(struct timer *timer) {
  struct route *route = CONTAINER_OF(timer, struct route, timer);
  while (route->van < vans_count(route->lane->transport->config.vans))
    if (try_van(route))
      return;
  error_set(&thread_error,
            "no van in PSLITE_VAN reaches it. Mend one, or add another (tcp needs only the "
            "network):%s",
            route->passed_over ? route->passed_over : "");
  give_up(route, pslite_last_error());
}

static void begin_with(struct route *route, uint32_t incarnation) {
  route->state = ROUTE_DOWN;
  route->incarnation = incarnation;
  route->van = 0;
  route->van_is_chosen = false;
  route->failures = 0;
  route->must_warn = false;
  free(route->passed_over);
  route->passed_over = NULL;
  retry(route);
}

void dial_refresh(struct route *route) {
  struct transport *transport = route->lane->transport;
  if (route->state == ROUTE_DONE)
    return;
  if (atomic_load(&transport->closing)) {
    error_set(&thread_error, "this node left the job");
    shut(route, ROUTE_DONE, PSLITE_FINISHED);
    return;
  }
  pthread_mutex_lock(&transport->peers_lock);
  bool lost = route->peer->lost;
  uint32_t incarnation = route->peer->incarnation;
  pthread_mutex_unlock(&transport->peers_lock);
  if ((lost || incarnation != route->incarnation) && route->state != ROUTE_LOST) {
    peer_explain_loss(transport, route->peer);
    shut(route, ROUTE_LOST, PSLITE_PEER_LOST);
    stop_awaiting(route, PSLITE_OK);
  }
  if (!lost && incarnation != route->incarnation)
    begin_with(route, incarnation);
  /* The scheduler may have stopped vouching for a server that has yet to answer. */
  struct link *link = route->link;
  if (link && link->state == LINK_GREETING)
    lane_set_timer(route->lane, &link->timer,
                   clock_earlier(link->timer.entry.key, clock_now() + time_to_answer(route)));
}

static struct wire_greeting hello_of(const struct route *route) {
  const struct transport *transport = route->lane->transport;
  return (struct wire_greeting){.window = link_choose_window(route->link),
                                .worker_rank = (uint32_t)transport->rank,
                                .worker_incarnation = transport->incarnation,
                                .server_rank = (uint32_t)route->peer->rank,
                                .server_incarnation = route->incarnation,
                                .link_index = route->index,
                                .attempt = route->attempt};
}

void dial_connected(struct link *link) {
  struct route *route = link->route;
  lane_set_timer(link->lane, &link->timer, clock_now() + time_to_answer(route));
  struct wire_greeting hello = hello_of(route);
  greeting_send(link, WIRE_HELLO, &hello);
}

static void report_choice(struct route *route) {
  struct transport *transport = route->lane->transport;
  const char *van = route->lane->ports[route->van].ops->name;
  const char *reasons = route->passed_over ? route->passed_over : "";
  struct peer_name name = peer_name(transport, route->peer);
  if (route->must_warn)
    log_step(transport->config.log, PSLITE_STEP_NEXT_VAN,
             "the job continues with the link to %s on %s, which may be slower:%s", name.text, van,
             reasons);
  else
    log_write(transport->config.log, route->index ? PSLITE_LOG_DEBUG : PSLITE_LOG_INFO,
              "the link to %s is on %s%s", name.text, van, reasons);
  free(route->passed_over);
  route->passed_over = NULL;
}

static void take_refusal(struct link *link, const struct van_frame *frame) {
  char text[VAN_MIN_HEAD] = "", reason[4 * VAN_MIN_HEAD];
  size_t start = sizeof(struct wire_head);
  memcpy(text, (const char *)frame->head + start, min_size(frame->head_size, sizeof text) - start);
  text_escape(reason, sizeof reason, text, strlen(text));
  error_set(&thread_error, "it refused the link: %s", reason);
  link_break(link, CAUSE_REFUSED, PSLITE_LINK_BROKEN);
}

void dial_greet(struct link *link, const struct van_frame *frame) {
  struct route *route = link->route;
  struct wire_greeting welcome;
  const char *fault = greeting_read(link, frame, WIRE_WELCOME, &welcome);
  if (welcome.head.type == WIRE_REFUSAL && frame->head_size >= sizeof welcome.head) {
    take_refusal(link, frame);
    return;
  }
  struct wire_greeting hello = hello_of(route);
  size_t names = offsetof(struct wire_greeting, worker_rank);
  if (!fault &&
      (welcome.window > hello.window || memcmp((char *)&welcome + names, (char *)&hello + names,
                                               offsetof(struct wire_greeting, proof) - names) != 0))
    fault = "it answered another link's greeting";
  if (fault) {
    error_set(&thread_error, "%s", fault);
    link_break(link, CAUSE_REFUSED, PSLITE_LINK_BROKEN);
    return;
  }
  link_rise(link, welcome.window);
  if (!route->van_is_chosen)
    report_choice(route);
  route->van_is_chosen = true;
  route->good_attempt = route->attempt;
  route->failures = 0;
  stop_awaiting(route, PSLITE_OK);
  calls_fail(&route->doomed, PSLITE_OK);
}

void dial_ended(struct link *link) {
  struct route *route = link->route;
  struct transport *transport = link->lane->transport;
  if (route->link != link)
    return;
  route->link = NULL;
  route->state = ROUTE_DOWN;
  const char *reason = link->failure.message ? link->failure.message : "out of memory";
  if (atomic_load(&transport->finishing)) {
    error_set(&thread_error, "this node has finished");
    shut(route, ROUTE_DONE, PSLITE_FINISHED);
  } else if (!link->was_up) {
    attempt_failed(route, link->cause, reason);
  } else if (link->cause == CAUSE_SILENT) {
    give_up(route, reason);
  } else {
    log_write(transport->config.log,
              link->cause == CAUSE_PROTOCOL ? PSLITE_LOG_WARNING : PSLITE_LOG_INFO,
              "making the link to %s again: %s", peer_name(transport, route->peer).text, reason);
    route->down_since = clock_now();
    retry(route);
  }
}

/* Enough links for every lane at both ends, and the same number for each lane of the server. */
static pslite_status make_routes(struct transport *transport, struct peer *peer,
                                 struct error *error) {
  unsigned theirs = (unsigned)max_size(old_lane_count(peer->addresses), 1);
  unsigned count = (transport->lane_count + theirs - 1) / theirs * theirs;
  for (unsigned index = count; index-- > 0; peer->route_count++) {
    struct route *route = calloc(1, sizeof *route);
    if (!route)
      return FAIL(error, PSLITE_NO_MEMORY, "no memory for the routes to the servers");
    route->lane = &transport->lanes[((unsigned)peer->rank + index) % transport->lane_count];
    route->peer = peer;
    route->index = index;
    route->next = peer->routes;
    route->timer.fire = attempt;
    route->is_awaited = true;
    route->incarnation = peer->incarnation;
    list_init(&route->parked);
    list_init(&route->doomed);
    peer->routes = route;
    transport->awaited_routes++;
  }
  return PSLITE_OK;
}

pslite_status dial_start(struct transport *transport, struct error *error) {
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&transport->peers_lock);
  for (int rank = 0; rank < transport->peer_count && status == PSLITE_OK; rank++)
    status = make_routes(transport, &transport->peers[rank], error);
  pthread_mutex_unlock(&transport->peers_lock);
  for (int rank = 0; rank < transport->peer_count; rank++) {
    for (struct route *route = transport->peers[rank].routes; route; route = route->next) {
      lane_lock(route->lane);
      list_append(&route->lane->routes, &route->entry);
      retry(route);
      lane_unlock(route->lane);
    }
  }
  return status;
}

unsigned transport_route_count(const struct transport *transport, int server) {
  return transport->peers[server].route_count;
}

void transport_list_routes(const struct transport *transport, int server, struct route **routes) {
  for (struct route *route = transport->peers[server].routes; route; route = route->next)
    routes[route->index] = route;
}

unsigned transport_reach(struct transport *transport) {
  return atomic_load(&transport->reach);
}
