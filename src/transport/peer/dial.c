#include "transport/peer/dial.h"

#include "base/text.h"
#include "transport/peer/connect.h"
#include "transport/peer/probe.h"

#include <stdlib.h>

#define ATTEMPTS_PER_VAN 3
#define MAX_PAUSE (200 * MILLISECOND)

/* A refused connection is retried for this long, so that the scheduler can report the cause first.
 */
#define REFUSED_RETRY_TIME SECOND

static const struct van_ops *van_of(const struct dialer *dialer) {
  return dialer_endpoint(dialer, dialer->van)->ops;
}

void dial_clear(struct dialer *dialer) {
  free(dialer->skipped_vans);
  dialer->skipped_vans = NULL;
}

/* ---- Giving up ---- */

static void fail_route(struct dialer *dialer, enum route_event event, pslite_status status,
                       const char *reason) {
  route_drop_all_links(&dialer->route, status, reason);
  route_apply(&dialer->route, event);
  dialer->ops->failed(dialer, status, reason);
  probe_restart(dialer);
  dialer->is_starting = false;
}

static void give_up(struct dialer *dialer, const char *reason) {
  if (dialer->is_starting) {
    struct error error;
    error_set(&error, "cannot make a link to %s: %s", dialer_server_name(dialer).text, reason);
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

static void note_reason(struct dialer *dialer, const char *reason, bool must_warn) {
  if (!dialer->skipped_vans)
    dialer->skipped_vans = calloc(1, ERROR_CAPACITY);
  if (dialer->skipped_vans)
    text_append(dialer->skipped_vans, ERROR_CAPACITY, "\n  %s: %s", van_of(dialer)->name, reason);
  dialer->must_warn |= must_warn;
}

static void skip_van(struct dialer *dialer, const char *reason, bool must_warn) {
  note_reason(dialer, reason, must_warn);
  dialer->van++;
  dialer->failures = 0;
}

/* The same for a van that is not worth a probe later. */
static void skip_absent_van(struct dialer *dialer, const char *reason, bool must_warn) {
  dialer->absent_vans |= 1U << dialer->van;
  skip_van(dialer, reason, must_warn);
}

/* A server answers a greeting only between handlers, and a slow handler is no death. So while the
 * scheduler is there to report a death, the wait for an answer is long. */
static int64_t time_to_answer(const struct dialer *dialer) {
  const struct settings *settings = dialer_config(dialer)->settings;
  bool waits_long = route_has_scheduler(&dialer->route) && !dialer->is_starting;
  return waits_long && settings->start_timeout > settings->peer_timeout ? settings->start_timeout
                                                                        : settings->peer_timeout;
}

static void report_doubt(const struct dialer *dialer, const char *reason) {
  const struct route *route = &dialer->route;
  dialer_config(dialer)->report_cut(dialer_config(dialer)->node,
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
  const struct van_ops *van = van_of(dialer);
  int64_t timeout = dialer_config(dialer)->settings->peer_timeout;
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
  const struct van_ops *van = van_of(dialer);
  dialer->failures++;
  if (dialer->good_attempt) {
    if (is_down_too_long(dialer, cause, reason)) {
      struct error error;
      error_set(&error, "its link over %s broke, and cannot be made again: %s", van->name, reason);
      give_up(dialer, error.text);
      return;
    }
  } else if (cause == CAUSE_ABSENT && van->same_host_only) {
    skip_absent_van(dialer, "the server is on another host, or in another network namespace",
                    false);
  } else if (cause == CAUSE_SILENT || dialer->failures == ATTEMPTS_PER_VAN) {
    dialer->has_met_silence |= cause == CAUSE_SILENT;
    skip_van(dialer, reason, true);
  }
  schedule_attempt(dialer);
}

/* ---- Connecting ---- */

static void connect_to(struct dialer *dialer, const struct van_address *address) {
  struct route *route = &dialer->route;
  int64_t time = clock_earlier(CONNECT_TIME, dialer_config(dialer)->settings->peer_timeout);
  struct error error;
  if (connect_begin(dialer, dialer->van, address, time, &route->link, &error) == PSLITE_OK)
    route->attempt++;
  else
    attempt_failed(dialer, CAUSE_FAILED, error.text);
}

/* Returns false if it has skipped the van. */
static bool try_van(struct dialer *dialer) {
  struct van_address address;
  struct error error;
  pslite_status status = connect_prepare(dialer, dialer->van, &address, &error);
  bool is_named = vans_are_named(dialer_config(dialer)->vans) && !van_of(dialer)->same_host_only;
  if (status == PSLITE_OK)
    connect_to(dialer, &address);
  else if (status == PSLITE_UNAVAILABLE)
    skip_absent_van(dialer, error.text, is_named);
  else
    skip_van(dialer, error.text, true);
  return status == PSLITE_OK;
}

static void return_to_first_van(struct dialer *dialer) {
  dialer->van = 0;
  dialer->absent_vans = 0;
  dialer->failures = 0;
  dialer->must_warn = dialer->has_met_silence = false;
  dial_clear(dialer);
  schedule_attempt(dialer);
}

/* In a running job, a server may pause for as long before its first link as after it. */
static bool may_have_paused(const struct dialer *dialer) {
  return dialer->has_met_silence && !dialer->is_starting && !dialer->good_attempt &&
         clock_now() - dialer->began_at < dialer_config(dialer)->settings->peer_timeout;
}

static void attempt(struct timer *timer) {
  struct dialer *dialer = CONTAINER_OF(timer, struct dialer, route.timer);
  while (dialer->van < vans_count(dialer_config(dialer)->vans))
    if (try_van(dialer))
      return;
  if (may_have_paused(dialer)) {
    return_to_first_van(dialer);
    return;
  }
  struct error error;
  error_set(&error,
            "no van in PSLITE_VAN reaches it. Fix one, or add another (tcp needs only the "
            "network):%s",
            dialer->skipped_vans ? dialer->skipped_vans : "");
  give_up(dialer, error.text);
}

/* Starts from the first van again, for a new holder of the server's rank. */
static void start_over(struct dialer *dialer, uint32_t incarnation) {
  dialer->route.incarnation = incarnation;
  dialer->probe.rounds = 0;
  dialer->good_attempt = 0;
  dialer->began_at = clock_now();
  return_to_first_van(dialer);
}

void dial_start(struct dialer *dialer) {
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
    pslite_status status =
        cluster_explain_loss(transport->config.cluster, PSLITE_SERVER, server.rank, &loss);
    fail_route(dialer, ROUTE_PEER_LOST, status, loss.text);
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

void dial_connected(struct link *link, const char *from) {
  (void)from;
  if (link == link->route->link)
    loop_set_timer(link_loop(link), &link->timer, clock_now() + time_to_answer(dialer_of(link)));
  connect_send_hello(link);
}

static void report_chosen_van(struct dialer *dialer) {
  struct log *log = dialer_config(dialer)->log;
  const char *van = van_of(dialer)->name;
  const char *reasons = dialer->skipped_vans ? dialer->skipped_vans : "";
  if (dialer->must_warn)
    log_step(log, PSLITE_STEP_NEXT_VAN,
             "the job continues with the link to %s on %s, which may be slower:%s",
             dialer_server_name(dialer).text, van, reasons);
  else
    log_write(log, dialer->route.index ? PSLITE_LOG_DEBUG : PSLITE_LOG_INFO,
              "the link to %s is on %s%s", dialer_server_name(dialer).text, van, reasons);
}

void dial_greeted(struct link *link, const struct van_frame *frame) {
  struct dialer *dialer = dialer_of(link);
  struct link_terms terms;
  if (!connect_read_welcome(link, frame, &terms))
    return;
  if (link == dialer->route.standby) {
    probe_stand_by(link, terms);
    return;
  }
  route_establish(link->route, link, terms);
  if (!dialer->good_attempt || dialer->van > dialer->good_van)
    report_chosen_van(dialer);
  else if (dialer->van < dialer->good_van)
    probe_report_return(dialer);
  dial_clear(dialer);
  dialer->good_van = dialer->van;
  dialer->good_attempt = link->route->attempt;
  dialer->failures = 0;
  probe_restart(dialer);
  dialer->ops->established(dialer);
  dialer->is_starting = false;
}

/* A server whose link fell silent is alive if it is heard on the standby. The time that it has to
 * answer then counts from when it was last heard there. */
static void replace_link(struct dialer *dialer, const struct link *link) {
  struct route *route = &dialer->route;
  const char *reason = failure_message(&link->failure);
  bool is_silent = link->cause == CAUSE_SILENT;
  if (is_silent && !route_has_live_standby(route)) {
    give_up(dialer, reason);
    return;
  }
  log_write(dialer_config(dialer)->log,
            link->cause == CAUSE_PROTOCOL ? PSLITE_LOG_WARNING : PSLITE_LOG_INFO,
            "making the link to %s again: %s", dialer_server_name(dialer).text, reason);
  route->down_since = clock_now() - (is_silent ? route->standby->keepalive.silence : 0);
  note_reason(dialer, reason, true);
  schedule_attempt(dialer);
  probe_note_link_lost(dialer);
}

void dial_ended(struct link *link) {
  struct dialer *dialer = dialer_of(link);
  if (dialer->route.link != link) {
    probe_note_ended(link);
    return;
  }
  route_apply(&dialer->route, ROUTE_LINK_ENDED);
  if (atomic_load(&link_transport(link)->is_finishing))
    fail_route(dialer, ROUTE_FINISHED, PSLITE_FINISHED, "this node has finished");
  else if (link_was_up(link))
    replace_link(dialer, link);
  else
    attempt_failed(dialer, link->cause, failure_message(&link->failure));
}
