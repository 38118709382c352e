#include "transport/peer/route.h"

#include "transport/link/frame_writer.h"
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

void route_establish(struct route *route, struct link *link, struct link_terms terms) {
  route->link = link;
  link->route = route;
  link_establish(link, route->peer, route->incarnation, terms);
  window_open(link);
  frames_schedule_notices(link);
  route_apply(route, ROUTE_LINK_ESTABLISHED);
}

void route_drop_link(struct route *route, pslite_status status, const char *reason) {
  if (!route->link)
    return;
  link_break(route->link, CAUSE_OURS, status, "%s", reason);
  failure_clear(&route->link->failure);
  failure_record(&route->link->failure, status, reason);
  route_apply(route, ROUTE_LINK_ENDED);
}

/* Once the scheduler has departed, the job is ending. A server's end is then no failure, since
 * nothing tells one that has finished from one that has died. A worker says on its links that it
 * has finished. */
bool peer_lose(const struct transport *transport, const struct peer *peer, uint32_t incarnation,
               const char *reason) {
  struct cluster *cluster = transport->config.cluster;
  bool has_departed =
      cluster_member(cluster, PSLITE_SCHEDULER, 0).state == MEMBER_DEPARTED &&
      (peer->role == PSLITE_SERVER || cluster_has_finished(cluster, peer->rank, incarnation));
  struct error loss;
  error_set(&loss, "%s was lost: %s", peer_name(transport, peer).text, reason);
  bool is_news = cluster_set_gone(cluster, peer->role, peer->rank, incarnation,
                                  has_departed ? MEMBER_DEPARTED : MEMBER_LOST, loss.text);
  if (is_news)
    log_write(transport->config.log, has_departed ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING, "%s",
              loss.text);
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
