#include "transport/peer/route.h"

#include "transport/link/frame_writer.h"
#include "transport/link/keepalive.h"
#include "transport/link/window.h"

void route_apply(struct route *route, enum route_event event) {
  switch (event) {
  case ROUTE_LINK_ENDED:
    route->link = NULL;
    if (route->state == ROUTE_UP)
      route->state = ROUTE_DOWN;
    return; /* a server's timer for a doubt goes on */
  case ROUTE_LINK_ESTABLISHED:
    route->state = ROUTE_UP;
    break;
  case ROUTE_PEER_LOST:
    route->state = ROUTE_LOST;
    break;
  case ROUTE_PEER_REPLACED:
    route->state = ROUTE_DOWN;
    break;
  case ROUTE_FINISHED:
    route->state = ROUTE_DONE;
    break;
  }
  loop_clear_timer(&route->lane->loop, &route->timer);
}

static void bring_up(struct route *route, struct link *link, struct link_terms terms) {
  link->route = route;
  link_establish(link, route->peer, terms);
  window_open(link);
}

static void use_link(struct route *route, struct link *link) {
  struct peer *peer = route->peer;
  route->link = link;
  atomic_fetch_or(&link_transport(link)->reach, link->ops->reach);
  spinlock_take(&peer->lock);
  if (route->incarnation >= peer->latest.incarnation)
    peer->latest = (struct peer_link){link->ops, route->incarnation, link->terms.is_in_process};
  spinlock_give(&peer->lock);
  atomic_store(&peer->ipc_fails, false);
  frames_schedule_notices(link);
}

void route_establish(struct route *route, struct link *link, struct link_terms terms) {
  bring_up(route, link, terms);
  use_link(route, link);
  route_apply(route, ROUTE_LINK_ESTABLISHED);
}

static void break_with(struct link *link, pslite_status status, const char *reason) {
  link_break(link, CAUSE_OURS, status, "%s", reason);
  failure_clear(&link->failure);
  failure_record(&link->failure, status, reason);
}

void route_drop_link(struct route *route, pslite_status status, const char *reason) {
  if (!route->link)
    return;
  break_with(route->link, status, reason);
  route_apply(route, ROUTE_LINK_ENDED);
}

void route_establish_standby(struct route *route, struct link *link, struct link_terms terms) {
  bring_up(route, link, terms);
  route->standby = link;
}

bool route_has_live_standby(const struct route *route) {
  const struct link *link = route->standby;
  return link && link->state == LINK_UP && !keepalive_is_overdue(link);
}

void route_drop_standby(struct route *route) {
  if (route->standby)
    break_with(route->standby, PSLITE_LINK_BROKEN, "its route has no use for it");
  route->standby = NULL;
}

void route_move(struct route *route, bool to_standby) {
  list_append(&route->retired, &route->link->retired_entry);
  if (to_standby) {
    use_link(route, route->standby);
    route->standby = NULL;
  } else {
    route_apply(route, ROUTE_LINK_ENDED);
  }
}

void route_drop_all_links(struct route *route, pslite_status status, const char *reason) {
  route_drop_link(route, status, reason);
  route_drop_standby(route);
  LIST_EACH (entry, &route->retired) {
    list_remove(entry);
    break_with(CONTAINER_OF(entry, struct link, retired_entry), status, reason);
  }
}

/* Once the scheduler has departed, the job is ending. A server's end is then no failure, since
 * nothing tells one that has finished from one that has died. A worker says on its links that it
 * has finished. */
bool peer_lose(const struct transport *transport, const struct peer *peer, uint32_t incarnation,
               const char *reason) {
  struct cluster *cluster = transport->config.cluster;
  bool is_guest = peer->role == PSLITE_GUEST;
  bool has_departed =
      !is_guest && cluster_member(cluster, PSLITE_SCHEDULER, 0).state == MEMBER_DEPARTED &&
      (peer->role == PSLITE_SERVER || cluster_has_finished(cluster, peer->rank, incarnation));
  struct error loss;
  error_set(&loss, "%s was lost: %s", peer_name(transport, peer).text, reason);
  bool is_news = cluster_set_gone(cluster, peer->role, peer->rank, incarnation,
                                  has_departed ? MEMBER_DEPARTED : MEMBER_LOST, loss.text);
  if (is_news)
    log_write(transport->config.log,
              has_departed || is_guest ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING, "%s", loss.text);
  return is_news;
}

void route_lose_peer(struct route *route, const char *reason) {
  const struct transport *transport = route->lane->transport;
  struct cut cut = {.role = route->peer->role,
                    .rank = route->peer->rank,
                    .incarnation = route->incarnation,
                    .reason = reason};
  if (peer_lose(transport, route->peer, route->incarnation, reason))
    transport->config.report_cut(transport->config.node, &cut);
}
