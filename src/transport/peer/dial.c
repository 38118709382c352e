#include "transport/peer/dial.h"

#include "base/text.h"
#include "transport/message/lifecycle.h"
#include "transport/peer/greeting.h"

#include <stdlib.h>
#include <string.h>

#define ATTEMPTS_PER_VAN 3
#define CONNECT_TIME (10 * SECOND)
#define MAX_PAUSE (200 * MILLISECOND)

/* A refused connection is retried for this long, so that the scheduler can report the cause first.
 */
#define REFUSED_RETRY_TIME SECOND

static const struct transport_config *config_of(const struct dialer *dialer) {
  return &dialer->route.lane->transport->config;
}

static struct lane_endpoint *endpoint_of(const struct dialer *dialer) {
  return &dialer->route.lane->endpoints[dialer->van];
}

static struct member_name server_name(const struct dialer *dialer) {
  return peer_name(dialer->route.lane->transport, dialer->route.peer);
}

static struct dialer *dialer_of(const struct link *link) {
  return CONTAINER_OF(link->route, struct dialer, route);
}

void dial_clear(struct dialer *dialer) {
  free(dialer->skipped_vans);
  dialer->skipped_vans = NULL;
}

/* ---- Giving up ---- */

static void fail_route(struct dialer *dialer, enum route_event event, pslite_status status,
                       const char *reason) {
  route_drop_link(&dialer->route, status, reason);
  route_apply(&dialer->route, event);
  dialer->ops->failed(dialer, status, reason);
  dialer->is_starting = false;
}

static void give_up(struct dialer *dialer, const char *reason) {
  if (dialer->is_starting) {
    struct error error;
    error_set(&error, "cannot make a link to %s: %s", server_name(dialer).text, reason);
    fail_route(dialer, ROUTE_FINISHED, PSLITE_UNAVAILABLE, error.text);
  } else {
    route_lose_peer(&dialer->route, reason);
    dial_refresh(dialer);
  }
}

/* ---- Retrying ---- */

static void schedule_attempt(struct dialer *dialer) {
  int64_t pause = dialer->failures ? (5 * MILLISECOND) << min_size(dialer->failures, 8) : 0;
  loop_set_timer(&dialer->route.lane->loop, &dialer->route.timer,
                 clock_now() + clock_earlier(pause, MAX_PAUSE));
}

static void skip_van(struct dialer *dialer, const char *reason, bool must_warn) {
  if (!dialer->skipped_vans)
    dialer->skipped_vans = calloc(1, ERROR_CAPACITY);
  if (dialer->skipped_vans)
    text_append(dialer->skipped_vans, ERROR_CAPACITY, "\n  %s: %s", endpoint_of(dialer)->ops->name,
                reason);
  dialer->must_warn |= must_warn;
  dialer->van++;
  dialer->failures = 0;
}

/* A server answers a greeting only between handlers, and a slow handler is no death. So while the
 * scheduler is there to report a death, the wait for an answer is long. */
static int64_t time_to_answer(const struct dialer *dialer) {
  const struct settings *settings = config_of(dialer)->settings;
  bool waits_long = route_has_scheduler(&dialer->route) && !dialer->is_starting;
  return waits_long && settings->start_timeout > settings->peer_timeout ? settings->start_timeout
                                                                        : settings->peer_timeout;
}

static void report_doubt(const struct dialer *dialer, const char *reason) {
  const struct route *route = &dialer->route;
  config_of(dialer)->report_cut(config_of(dialer)->node,
                                &(struct cut){.role = PSLITE_SERVER,
                                              .rank = route->peer->rank,
                                              .incarnation = route->incarnation,
                                              .reason = reason,
                                              .is_doubt = true,
                                              .link_index = route->index,
                                              .attempt = dialer->good_attempt});
}

/* After a failed attempt on a route that has been up: whether it has been down for too long. */
static bool is_down_too_long(struct dialer *dialer, enum link_cause cause, const char *reason) {
  const struct van_ops *van = endpoint_of(dialer)->ops;
  int64_t timeout = config_of(dialer)->settings->peer_timeout;
  int64_t down_time = clock_now() - dialer->route.down_since;
  if (cause == CAUSE_ABSENT)
    report_doubt(dialer, reason);
  if (cause == CAUSE_ABSENT || cause == CAUSE_REFUSED)
    return down_time >= REFUSED_RETRY_TIME;
  /* No network can be cut within a host, so the server has merely not answered yet. */
  if (cause == CAUSE_SILENT && van->same_host_only)
    return down_time >= time_to_answer(dialer);
  if (!van->accepts_in_poll)
    return down_time >= timeout;
  /* On this van a server that is in a handler cannot accept, which looks like a cut in the network.
   * Only the server can tell the two apart. */
  if (down_time >= timeout)
    report_doubt(dialer, reason);
  return down_time >= time_to_answer(dialer);
}

static void attempt_failed(struct dialer *dialer, enum link_cause cause, const char *reason) {
  const struct van_ops *van = endpoint_of(dialer)->ops;
  dialer->failures++;
  if (dialer->good_attempt) {
    if (is_down_too_long(dialer, cause, reason)) {
      struct error error;
      error_set(&error, "its link over %s broke, and cannot be made again: %s", van->name, reason);
      give_up(dialer, error.text);
      return;
    }
  } else if (cause == CAUSE_ABSENT && van->same_host_only) {
    skip_van(dialer, "the server is on another host, or in another network namespace", false);
  } else if (cause == CAUSE_SILENT || dialer->failures == ATTEMPTS_PER_VAN) {
    skip_van(dialer, reason, true);
  }
  schedule_attempt(dialer);
}

/* ---- Connecting ---- */

static pslite_status refuse_missing_van(const struct dialer *dialer, struct error *error) {
  char offered[MAX_VANS * VAN_NAME_CAPACITY] = "";
  struct van_address address;
  for (const struct van_ops *const *van = van_table; *van; van++)
    if (cluster_find_address(config_of(dialer)->cluster, dialer->route.peer->rank, *van, 0,
                             &address))
      text_append(offered, sizeof offered, "%s%s", offered[0] ? ", " : "", (*van)->name);
  return FAIL(error, PSLITE_UNAVAILABLE,
              "the server offers only %s: see its log, and its PSLITE_VAN", offered);
}

static pslite_status find_address(const struct dialer *dialer, struct van_address *address,
                                  struct error *error) {
  const struct route *route = &dialer->route;
  const struct van_ops *van = endpoint_of(dialer)->ops;
  struct cluster *cluster = config_of(dialer)->cluster;
  unsigned lanes = cluster_lane_count(cluster, route->peer->rank);
  if (!lanes || dialer->route_count % lanes)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "the server's PSLITE_THREADS differs from its predecessor's");
  if (van->same_host_only && !peer_member(route->lane->transport, route->peer).is_on_this_machine)
    return FAIL(error, PSLITE_UNAVAILABLE, "the server is on another host");
  unsigned lane = route->index / (dialer->route_count / lanes);
  return cluster_find_address(cluster, route->peer->rank, van, lane, address)
             ? PSLITE_OK
             : refuse_missing_van(dialer, error);
}

static void time_out(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct link, timer);
  link_break(link, CAUSE_SILENT, PSLITE_LINK_BROKEN, "the %s was not answered in time",
             link->state == LINK_CONNECTING ? "connection" : "greeting");
}

static void connect_to(struct dialer *dialer, const struct van_address *address) {
  struct route *route = &dialer->route;
  struct link *link = NULL;
  struct error error;
  if (lifecycle_connect(endpoint_of(dialer), address, &link, &error) != PSLITE_OK) {
    attempt_failed(dialer, CAUSE_FAILED, error.text);
    return;
  }
  link->route = route;
  route->link = link;
  route->attempt++;
  link->timer.fire = time_out;
  loop_set_timer(link_loop(link), &link->timer,
                 clock_now() +
                     clock_earlier(CONNECT_TIME, config_of(dialer)->settings->peer_timeout));
}

/* Returns false if it has skipped the van. */
static bool try_van(struct dialer *dialer) {
  struct lane_endpoint *endpoint = endpoint_of(dialer);
  struct van_address address;
  struct error error;
  pslite_status status = find_address(dialer, &address, &error);
  if (status == PSLITE_OK)
    status = lane_open_endpoint(endpoint, &lifecycle_sink, &address, 0, &error);
  bool is_named = vans_are_named(config_of(dialer)->vans) && !endpoint->ops->same_host_only;
  if (status == PSLITE_OK)
    connect_to(dialer, &address);
  else
    skip_van(dialer, error.text, is_named || status != PSLITE_UNAVAILABLE);
  return status == PSLITE_OK;
}

static void attempt(struct timer *timer) {
  struct dialer *dialer = CONTAINER_OF(timer, struct dialer, route.timer);
  while (dialer->van < vans_count(config_of(dialer)->vans))
    if (try_van(dialer))
      return;
  struct error error;
  error_set(&error,
            "no van in PSLITE_VAN reaches it. Mend one, or add another (tcp needs only the "
            "network):%s",
            dialer->skipped_vans ? dialer->skipped_vans : "");
  give_up(dialer, error.text);
}

/* Starts from the first van again, for a new holder of the server's rank. */
static void start_over(struct dialer *dialer, uint32_t incarnation) {
  dialer->route.incarnation = incarnation;
  dialer->van = 0;
  dialer->good_attempt = 0;
  dialer->failures = 0;
  dialer->must_warn = false;
  dial_clear(dialer);
  schedule_attempt(dialer);
}

void dial_start(struct dialer *dialer) {
  dialer->is_starting = true;
  dialer->route.timer.fire = attempt;
  start_over(dialer, peer_member(dialer->route.lane->transport, dialer->route.peer).incarnation);
}

void dial_refresh(struct dialer *dialer) {
  struct route *route = &dialer->route;
  struct transport *transport = route->lane->transport;
  if (route->state == ROUTE_DONE)
    return;
  if (atomic_load(&transport->is_closing)) {
    fail_route(dialer, ROUTE_FINISHED, PSLITE_FINISHED, "this node left the job");
    return;
  }
  struct member server = peer_member(transport, route->peer);
  bool is_replaced = server.incarnation != route->incarnation;
  if ((is_replaced || server.state != MEMBER_ALIVE) && route->state != ROUTE_LOST) {
    struct error loss;
    cluster_explain_loss(transport->config.cluster, PSLITE_SERVER, server.rank, &loss);
    fail_route(dialer, ROUTE_PEER_LOST, PSLITE_PEER_LOST, loss.text);
  }
  if (is_replaced && server.state == MEMBER_ALIVE) {
    route_apply(route, ROUTE_PEER_REPLACED);
    start_over(dialer, server.incarnation);
  }
  /* The loss of the scheduler shortens the wait for a greeting's answer. */
  struct link *link = route->link;
  if (link && link->state == LINK_GREETING)
    loop_set_timer(link_loop(link), &link->timer,
                   clock_earlier(link->timer.entry.key, clock_now() + time_to_answer(dialer)));
}

/* ---- Greeting ---- */

static struct wire_link_name name_of(const struct route *route) {
  const struct transport *transport = route->lane->transport;
  return (struct wire_link_name){.client_role = transport->config.role,
                                 .client_rank = (uint32_t)transport->rank,
                                 .client_incarnation = transport->incarnation,
                                 .server_rank = (uint32_t)route->peer->rank,
                                 .server_incarnation = route->incarnation,
                                 .link_index = route->index,
                                 .attempt = route->attempt};
}

void dial_connected(struct link *link, const char *from) {
  (void)from;
  loop_set_timer(link_loop(link), &link->timer, clock_now() + time_to_answer(dialer_of(link)));
  struct wire_link_name name = name_of(link->route);
  greeting_send(link, WIRE_HELLO, &name, window_choose(link), window_offer_bound(link));
}

static void report_chosen_van(struct dialer *dialer) {
  struct log *log = config_of(dialer)->log;
  const char *van = endpoint_of(dialer)->ops->name;
  const char *reasons = dialer->skipped_vans ? dialer->skipped_vans : "";
  if (dialer->must_warn)
    log_step(log, PSLITE_STEP_NEXT_VAN,
             "the job continues with the link to %s on %s, which may be slower:%s",
             server_name(dialer).text, van, reasons);
  else
    log_write(log, dialer->route.index ? PSLITE_LOG_DEBUG : PSLITE_LOG_INFO,
              "the link to %s is on %s%s", server_name(dialer).text, van, reasons);
  dial_clear(dialer);
}

void dial_greeted(struct link *link, const struct van_frame *frame) {
  if (greeting_take_refusal(link, frame))
    return;
  struct dialer *dialer = dialer_of(link);
  struct wire_link_name answered, asked = name_of(link->route);
  struct link_terms terms;
  const char *fault = greeting_read(link, frame, WIRE_WELCOME, &answered, &terms);
  if (!fault && memcmp(&answered, &asked, sizeof asked) != 0)
    fault = "it answered another link's greeting";
  if (fault) {
    link_break(link, CAUSE_REFUSED, PSLITE_LINK_BROKEN, "%s", fault);
    return;
  }
  route_establish(link->route, link, terms);
  if (!dialer->good_attempt)
    report_chosen_van(dialer);
  dialer->good_attempt = link->route->attempt;
  dialer->failures = 0;
  dialer->ops->established(dialer);
  dialer->is_starting = false;
}

void dial_ended(struct link *link) {
  struct dialer *dialer = dialer_of(link);
  if (dialer->route.link != link)
    return;
  route_apply(&dialer->route, ROUTE_LINK_ENDED);
  const char *reason = failure_message(&link->failure);
  if (atomic_load(&link_transport(link)->is_finishing)) {
    fail_route(dialer, ROUTE_FINISHED, PSLITE_FINISHED, "this node has finished");
  } else if (!link_was_up(link)) {
    attempt_failed(dialer, link->cause, reason);
  } else if (link->cause == CAUSE_SILENT) {
    give_up(dialer, reason);
  } else {
    log_write(config_of(dialer)->log,
              link->cause == CAUSE_PROTOCOL ? PSLITE_LOG_WARNING : PSLITE_LOG_INFO,
              "making the link to %s again: %s", server_name(dialer).text, reason);
    dialer->route.down_since = clock_now();
    schedule_attempt(dialer);
  }
}
