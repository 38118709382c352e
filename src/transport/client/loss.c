#include "transport/client/loss.h"

#include "transport/client/link.h"
#include "transport/client/progress.h"
#include "transport/client/state.h"
#include "transport/message/body.h"

/* The calls of a broken link wait this long for a report that the server has died. */
#define LOSS_REPORT_WAIT (1500 * MILLISECOND)

/* A call that has been on this many broken links may be what breaks them. */
#define MAX_LOST_LINKS 16

static bool has_replicas(const struct call *call) {
  return client_of(call_lane(call)->transport)->has_replicas;
}

static bool can_be_sent_again(const struct call *call) {
  return call_follows_map(call) && (call->fate == PSLITE_FATE_NOT_HANDLED ||
                                    (call->routing->kind == ROUTING_BY_KEY && has_replicas(call)));
}

/* ---- Losing the server ---- */

/* Whether only links have found the server lost, so that the scheduler may yet promote its
 * replicas. A server that the scheduler still hears gets no verdict, so the wait has a limit. */
static bool awaits_verdict(struct client_route *route) {
  struct transport *transport = route->dialer.route.lane->transport;
  struct cluster *cluster = transport->config.cluster;
  struct member server = peer_member(transport, route->dialer.route.peer);
  if (!client_of(transport)->has_replicas || server.state == MEMBER_ALIVE ||
      server.reported_state != MEMBER_ALIVE ||
      cluster_member(cluster, PSLITE_SCHEDULER, 0).state != MEMBER_ALIVE)
    return false;
  if (!cluster_has_scheduler(cluster))
    route->lost_at = clock_now();
  return clock_now() - route->lost_at < 2 * transport->config.settings->peer_timeout;
}

/* The cluster has the new map no later than the verdict, so the map must be read second. */
static bool outlasts_server(struct call *call) {
  struct client_lane *lane = client_lane_of(call_lane(call));
  bool goes_to_owner = call_is_routed(call, ROUTING_TO_OWNER);
  if (!goes_to_owner && !can_be_sent_again(call))
    return false;
  bool is_undecided = awaits_verdict(call->taken_route);
  bool has_moved =
      route_gave_shards(call->taken_route, cluster_shard_map(lane->lane.transport->config.cluster),
                        goes_to_owner ? call_epoch(call) : lane->map->epoch);
  if (!has_moved && !is_undecided)
    return false;
  if (!has_moved)
    client_lane_check_later(lane);
  if (goes_to_owner && has_moved) {
    call_end_as_moved(call);
  } else if (goes_to_owner && call->fate != PSLITE_FATE_NOT_HANDLED) {
    call_reset_timer(call);
    if (call->state != CALL_UNLINKED)
      call_move(call, CALL_UNLINKED);
  } else if (call->state != CALL_WAITING) {
    call_take_back(call);
  }
  return true;
}

void call_lose_route(struct call *call, pslite_status status, const char *reason) {
  if (status != PSLITE_PEER_LOST || !outlasts_server(call))
    call_end_with(call, status, reason);
}

void calls_lose_route(struct client_route *route, pslite_status status, const char *reason) {
  struct list *lists[] = {&route->unlinked, &route->waiting};
  for (size_t i = 0; i < COUNT_OF(lists); i++)
    LIST_EACH (entry, lists[i]) {
      call_lose_route(CONTAINER_OF(entry, struct call, entry), status, reason);
    }
}

/* ---- Losing the link ---- */

/* The route may now lead to a new holder of the rank, whose predecessor's shards have moved. */
void calls_end_unlinked(struct client_route *route) {
  LIST_EACH (entry, &route->unlinked) {
    struct call *call = CONTAINER_OF(entry, struct call, entry);
    if (!has_replicas(call) || !call_is_routed(call, ROUTING_TO_OWNER) || !outlasts_server(call))
      call_end(call);
  }
}

/* If the link broke by itself, the server may have died. That would be the more useful failure. */
static void lose_link(struct link *link, struct call *call) {
  const char *reason = failure_message(&link->failure);
  call_note_fate(call);
  if (call->request.lent_region)
    bodies_detach_lent(link, &call->request);
  if (call->stop_status != PSLITE_OK) {
    call_end_as_stopped(call);
    return;
  }
  failure_clear(&call->failure);
  /* The route decides whether a silent link means a lost server. */
  pslite_status status = link->cause == CAUSE_SILENT ? PSLITE_LINK_BROKEN : link->failure.status;
  call_fail(call, status, "its link over %s broke: %s", link->ops->name, reason);
  if (link->route->link != link && !link_is_retired(link)) { /* the whole route has failed */
    call_lose_route(call, link->failure.status, reason);
  } else if (status == PSLITE_LINK_BROKEN && has_replicas(call) && can_be_sent_again(call) &&
             ++call->lost_links < MAX_LOST_LINKS) {
    call_take_back(call);
  } else if (link->cause == CAUSE_OURS || link->cause == CAUSE_PROTOCOL) {
    call_end(call);
  } else if (has_replicas(call) && call_is_routed(call, ROUTING_TO_OWNER) &&
             !link_is_retired(link)) {
    call_move(call, CALL_UNLINKED); /* until the route is up again, or has failed */
  } else {
    call_move(call, CALL_UNLINKED);
    loop_set_timer(link_loop(link), &call->timer,
                   clock_earlier(call->deadline, clock_now() + LOSS_REPORT_WAIT));
  }
}

void calls_leave_link(struct link *link) {
  struct client_link *own = client_link_of(link);
  for (uint32_t id = 0; id < own->slot_count; id++)
    if (own->slots[id].call)
      lose_link(link, own->slots[id].call);
}
