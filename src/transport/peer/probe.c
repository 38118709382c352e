#include "transport/peer/probe.h"

#include "transport/link/frame_writer.h"
#include "transport/link/keepalive.h"
#include "transport/message/held.h"
#include "transport/message/send.h"
#include "transport/peer/connect.h"

/* The pause before a probe for a preferred van doubles with each round, and a move does not shorten
 * it again. So a van that keeps failing is seldom taken. */
#define FIRST_PAUSE (2 * SECOND)
#define MAX_DOUBLINGS 5

/* A route in trouble gives its own van this long before it probes another, and as long again before
 * it takes that one. Both must fit into the second for which a refused link is retried. */
#define TROUBLE_PAUSE (250 * MILLISECOND)
#define TROUBLE_CONNECT_TIME (3 * SECOND)

/* A move waits this long for a moment when the old link has nothing left to send. After that, new
 * requests are kept back to make such a moment. */
#define GAP_WAIT SECOND
#define GAP_CHECK_INTERVAL MILLISECOND

#define RETIRED_CHECK_INTERVAL (100 * MILLISECOND)

static void on_timer(struct timer *timer);

static void set_timer(struct dialer *dialer, int64_t delay) {
  dialer->probe.timer.fire = on_timer;
  loop_set_timer(&dialer->route.lane->loop, &dialer->probe.timer, clock_now() + delay);
}

/* The only function that changes a probe's state. */
static void set_state(struct dialer *dialer, enum probe_state state) {
  bool resumes = dialer->probe.state == PROBE_DRAINING && state < PROBE_DRAINING;
  dialer->probe.state = state;
  if (resumes)
    dialer->ops->resumed(dialer);
}

/* ---- Choosing a van ---- */

static bool is_in_trouble(const struct route *route) {
  return route->state != ROUTE_UP || keepalive_is_overdue(route->link);
}

/* Returns a bit for each van that is worth a probe now. No network can fail within a host. */
static unsigned find_candidates(const struct dialer *dialer) {
  const struct route *route = &dialer->route;
  if (!dialer->good_attempt || route->state == ROUTE_LOST || route->state == ROUTE_DONE ||
      atomic_load(&route->lane->transport->is_finishing))
    return 0;
  unsigned present = ((1U << vans_count(dialer_config(dialer)->vans)) - 1) & ~dialer->absent_vans;
  unsigned own = 1U << dialer->van;
  if (!is_in_trouble(route))
    return present & (own - 1);
  return dialer_endpoint(dialer, dialer->van)->ops->same_host_only ? 0 : present & ~own;
}

static void plan_round(struct dialer *dialer) {
  struct probe *probe = &dialer->probe;
  if (probe->state != PROBE_NONE || !find_candidates(dialer))
    return;
  int64_t pause = is_in_trouble(&dialer->route)
                      ? TROUBLE_PAUSE
                      : FIRST_PAUSE << min_size(probe->rounds, MAX_DOUBLINGS);
  if (!timer_is_set(&probe->timer) || probe->timer.entry.key > clock_now() + pause)
    set_timer(dialer, pause);
}

void probe_restart(struct dialer *dialer) {
  route_drop_standby(&dialer->route);
  loop_clear_timer(&dialer->route.lane->loop, &dialer->probe.timer);
  dialer->probe.van = 0;
  set_state(dialer, PROBE_NONE);
  plan_round(dialer);
}

static bool old_link_is_live(const struct route *route) {
  if (list_empty(&route->retired))
    return false;
  const struct link *left = CONTAINER_OF(route->retired.previous, struct link, retired_entry);
  return left->state == LINK_UP && !keepalive_is_overdue(left);
}

/* No probe can begin during a move. If only the new link is silent, it is ended here, since its
 * timeout would give a living server up. It has carried no request yet. */
void probe_note_overdue(struct link *link) {
  struct dialer *dialer = dialer_of(link);
  if (dialer->probe.state == PROBE_MOVED && link == dialer->route.link &&
      old_link_is_live(&dialer->route))
    link_break(link, CAUSE_OURS, PSLITE_LINK_BROKEN,
               "it fell silent while the route was moving to it");
  else
    plan_round(dialer);
}

void probe_note_link_lost(struct dialer *dialer) {
  if (route_has_live_standby(&dialer->route)) {
    set_state(dialer, PROBE_STANDING_BY);
    set_timer(dialer, TROUBLE_PAUSE);
  } else {
    probe_restart(dialer);
  }
}

/* ---- Dialling ---- */

/* Returns false if no link has begun. */
static bool dial_probe(struct dialer *dialer) {
  struct route *route = &dialer->route;
  unsigned van = dialer->probe.van;
  int64_t timeout = dialer_config(dialer)->settings->peer_timeout;
  int64_t time = is_in_trouble(route) ? clock_earlier(TROUBLE_CONNECT_TIME, timeout / 8)
                                      : clock_earlier(CONNECT_TIME, timeout / 4);
  struct van_address address;
  struct error error;
  lane_allow_reopening(dialer_endpoint(dialer, van));
  pslite_status status = connect_prepare(dialer, van, &address, &error);
  if (status == PSLITE_UNAVAILABLE)
    dialer->absent_vans |= 1U << van;
  if (status != PSLITE_OK ||
      connect_begin(dialer, van, &address, time, &route->standby, &error) != PSLITE_OK)
    return false;
  route->probe++;
  set_state(dialer, PROBE_DIALLING);
  return true;
}

static void continue_round(struct dialer *dialer) {
  struct probe *probe = &dialer->probe;
  for (unsigned candidates = find_candidates(dialer); candidates >> probe->van; probe->van++)
    if ((candidates >> probe->van & 1) && dial_probe(dialer))
      return;
  probe->rounds += !is_in_trouble(&dialer->route);
  probe_restart(dialer);
}

void probe_stand_by(struct link *link, struct link_terms terms) {
  struct dialer *dialer = dialer_of(link);
  route_establish_standby(&dialer->route, link, terms);
  set_state(dialer, PROBE_STANDING_BY);
  dialer->probe.standing_since = clock_now();
  set_timer(dialer, is_in_trouble(&dialer->route) ? TROUBLE_PAUSE : 0);
}

/* ---- Changing the van ---- */

/* The standby stays until the attempt has succeeded, so the server knows that this node lives. */
static void attempt_on_probed_van(struct dialer *dialer) {
  struct route *route = &dialer->route;
  if (dialer->van == dialer->probe.van)
    return;
  route_drop_link(route, PSLITE_LINK_BROKEN, "another van has answered first");
  dialer->van = dialer->probe.van;
  dialer->failures = 0;
  loop_set_timer(&route->lane->loop, &route->timer, clock_now());
}

/* Closing a link may lose its last frames, so a retired link stays until its MOVE has arrived. */
static void close_if_unused(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct link, timer);
  struct dialer *dialer = dialer_of(link);
  if (dialer->probe.state == PROBE_MOVED || dialer->ops->awaits_reply(link))
    loop_set_timer(link_loop(link), timer, clock_now() + RETIRED_CHECK_INTERVAL);
  else
    link_break(link, CAUSE_OURS, PSLITE_LINK_BROKEN, "its route has moved to another van");
}

/* A request that waits for a GPU stream may depend on a later request, so none is kept back then.
 */
static void try_to_move(struct dialer *dialer) {
  struct route *route = &dialer->route;
  struct link *old = route->link;
  if (old->state != LINK_UP || route->standby->state != LINK_UP || !send_is_idle(old) ||
      !frame_send_notice(old, WIRE_MOVE, route->probe)) {
    if (!held_has_any(old) && clock_now() - dialer->probe.standing_since >= GAP_WAIT)
      set_state(dialer, PROBE_DRAINING);
    set_timer(dialer, GAP_CHECK_INTERVAL);
    return;
  }
  frames_schedule_flush(old);
  route_move(route, true);
  dialer->van = dialer->probe.van;
  set_state(dialer, PROBE_MOVED);
  old->timer.fire = close_if_unused;
  close_if_unused(&old->timer);
}

static void on_timer(struct timer *timer) {
  struct dialer *dialer = CONTAINER_OF(timer, struct dialer, probe.timer);
  if (dialer->probe.state == PROBE_NONE)
    continue_round(dialer);
  else if (dialer->route.state != ROUTE_UP)
    attempt_on_probed_van(dialer);
  else if (is_in_trouble(&dialer->route)) /* its link may yet recover */
    set_timer(dialer, TROUBLE_PAUSE);
  else if (find_candidates(dialer) >> dialer->probe.van & 1)
    try_to_move(dialer);
  else
    probe_restart(dialer);
}

void probe_report_return(struct dialer *dialer) {
  struct transport *transport = dialer->route.lane->transport;
  bool is_first = !atomic_exchange(&transport->reported_return, true);
  log_write(transport->config.log, is_first ? PSLITE_LOG_WARNING : PSLITE_LOG_INFO,
            "the link to %s has returned from %s to %s", dialer_server_name(dialer).text,
            dialer_endpoint(dialer, dialer->good_van)->ops->name,
            dialer_endpoint(dialer, dialer->van)->ops->name);
}

void probe_confirm_move(struct link *link) {
  struct dialer *dialer = dialer_of(link);
  if (link != dialer->route.link || dialer->probe.state != PROBE_MOVED) {
    link_reject(link, "a move that was not due");
    return;
  }
  probe_report_return(dialer);
  dialer->good_van = dialer->van;
  dialer->probe.rounds++;
  probe_restart(dialer);
  frames_schedule_notices(link);
}

void probe_note_ended(struct link *link) {
  struct dialer *dialer = dialer_of(link);
  struct route *route = &dialer->route;
  if (link == route->standby) {
    log_write(dialer_config(dialer)->log, PSLITE_LOG_DEBUG, "%s does not reach %s: %s",
              link->ops->name, dialer_server_name(dialer).text, failure_message(&link->failure));
    route->standby = NULL;
    dialer->probe.van++;
    set_state(dialer, PROBE_NONE);
    set_timer(dialer, link_was_up(link) ? TROUBLE_PAUSE : 0);
  } else if (link_is_retired(link) && dialer->probe.state == PROBE_MOVED) {
    /* The server may never see the MOVE. The new link has carried no request yet. */
    link_break(route->link, CAUSE_OURS, PSLITE_LINK_BROKEN,
               "the link over %s broke while the route was moving from it", link->ops->name);
  }
  list_remove(&link->retired_entry);
}
