#include "transport/client/reroute.h"

#include "transport/client/call.h"
#include "transport/client/link.h"
#include "transport/client/loss.h"
#include "transport/client/progress.h"
#include "transport/message/send.h"

static void report_epoch(const struct client_transport *client, uint64_t epoch) {
  const struct transport_config *config = &client->transport.config;
  if (epoch && config->report_epoch && config->role != PSLITE_SERVER)
    config->report_epoch(config->node, epoch);
}

void reroute_start(struct client_transport *client, const struct shard_map *map) {
  client->view.map = map;
  for (unsigned i = 0; i < client->transport.lane_count; i++)
    client_lane_of(client->transport.lanes[i])->map = map;
  report_epoch(client, map->epoch);
}

/* Returns the lane's next route from `*position` on, or NULL. */
static struct client_route *next_route(const struct client_lane *lane, uint32_t *position) {
  return route_table_next(client_of(lane->lane.transport)->view.table, &lane->lane, position);
}

/* ---- Holding ---- */

/* A call by shard may wait at its server for other workers' calls, which may be held in turn. So it
 * is awaited only if its shard has moved, when the server must refuse it. A server that has no
 * shard left answers every call to an owner, and may leave once the client has taken the map. */
static bool must_be_awaited(const struct call *call, const struct shard_map *map) {
  uint32_t rank = (uint32_t)call_route(call)->peer->rank;
  if (call->routing->kind == ROUTING_TO_OWNER)
    return rank < map->server_count && !map->ranks[rank].shard_count;
  if (call->routing->kind != ROUTING_BY_SHARD)
    return call->routing->kind == ROUTING_BY_KEY;
  for (size_t i = 0; i < call->request.wire.key_count; i++)
    if (routing_find_server(call->routing, map, call->request.keys[i]) != rank)
      return true;
  return false;
}

static void recall(struct link *link, struct call *call, const struct shard_map *map) {
  enum outgoing_state state = call->request.state;
  if (link->state == LINK_UP && call->stop_status == PSLITE_OK &&
      (state == OUTGOING_HELD || state == OUTGOING_QUEUED)) {
    send_withdraw(link, &call->request);
    client_link_remove_call(link, call->request.wire.head.id);
    call_take_back(call);
  } else if (!call->is_awaited && must_be_awaited(call, map)) {
    call->is_awaited = true;
    client_lane_of(link->lane)->awaited_calls++;
  }
}

static void hold_routes(struct client_lane *lane, const struct shard_map *map) {
  uint32_t position = 0;
  for (struct client_route *route; (route = next_route(lane, &position));)
    route->is_held |= route_gave_shards(route, map, lane->map->epoch);
  LIST_EACH (entry, &lane->lane.links) {
    struct link *link = CONTAINER_OF(entry, struct link, entry);
    const struct client_link *own = client_link_of(link);
    for (uint32_t id = 0; client_route_of(link->route)->is_held && id < own->slot_count; id++)
      if (own->slots[id].call && own->slots[id].call->routing)
        recall(link, own->slots[id].call, map);
  }
}

/* ---- Taking a new map ---- */

static void dispatch_waiting(struct client_route *route) {
  struct list calls;
  list_init(&calls);
  calls_sort_waiting(route);
  list_move_all(&calls, &route->waiting);
  while (!list_empty(&calls)) {
    struct call *call = CONTAINER_OF(calls.next, struct call, entry);
    call_move(call, CALL_POSTED);
    call_dispatch(call);
  }
}

/* Sets the lane's map. The view gets the oldest map of any lane. */
static void set_map(struct client_lane *lane, const struct shard_map *map) {
  struct client_transport *client = client_of(lane->lane.transport);
  pthread_mutex_lock(&client->lock);
  lane->map = map;
  for (unsigned i = 0; i < client->transport.lane_count; i++) {
    const struct shard_map *other = client_lane_of(client->transport.lanes[i])->map;
    if (other->epoch < map->epoch)
      map = other;
  }
  bool is_news = client->view.map != map;
  client->view.map = map;
  pthread_mutex_unlock(&client->lock);
  if (is_news) {
    report_epoch(client, map->epoch);
    lanes_announce_news(&client->transport);
  }
}

/* A call that is issued by the new view meanwhile needs the lane's lock, and so comes after these.
 */
static void take_map(struct client_lane *lane, const struct shard_map *map) {
  set_map(lane, map);
  uint32_t position = 0;
  for (struct client_route *route; (route = next_route(lane, &position));)
    route->is_held = false;
  position = 0;
  for (struct client_route *route; (route = next_route(lane, &position));)
    dispatch_waiting(route);
}

/* ---- Waiting in vain ---- */

static void fail_without_map(struct call *call) {
  struct error loss, reason;
  (void)cluster_explain_loss(call_lane(call)->transport->config.cluster, PSLITE_SCHEDULER, 0,
                             &loss);
  error_set(&reason,
            "it has given shards to another server, and only the scheduler could say to which: %s",
            loss.text);
  call_end_with(call, PSLITE_PEER_LOST, reason.text);
}

/* No later map than `map` will come. */
static void give_up_waiting(struct client_lane *lane, const struct shard_map *map) {
  LIST_EACH (entry, &lane->moved) {
    if (call_epoch(CONTAINER_OF(entry, struct call, entry)) >= map->epoch)
      fail_without_map(CONTAINER_OF(entry, struct call, entry));
  }
  uint32_t position = 0;
  for (struct client_route *route; lane->map == map && (route = next_route(lane, &position));) {
    LIST_EACH (entry, &route->waiting) {
      if (route->is_held && CONTAINER_OF(entry, struct call, entry)->routing)
        fail_without_map(CONTAINER_OF(entry, struct call, entry));
    }
    route->is_held = false;
  }
}

static void review_lost_routes(struct client_lane *lane) {
  uint32_t position = 0;
  for (struct client_route *route; (route = next_route(lane, &position));) {
    if (route->dialer.route.state != ROUTE_LOST ||
        (list_empty(&route->waiting) && list_empty(&route->unlinked)))
      continue;
    struct error loss;
    pslite_status status = cluster_explain_loss(lane->lane.transport->config.cluster, PSLITE_SERVER,
                                                route->dialer.route.peer->rank, &loss);
    calls_lose_route(route, status, loss.text);
  }
}

void reroute_refresh(struct client_lane *lane) {
  struct transport *transport = lane->lane.transport;
  struct cluster *cluster = transport->config.cluster;
  bool is_last_map = cluster_member(cluster, PSLITE_SCHEDULER, 0).state != MEMBER_ALIVE;
  const struct shard_map *map = cluster_shard_map(cluster);
  hold_routes(lane, map);
  review_lost_routes(lane);
  if (client_of(transport)->view.table->server_count < map->server_count)
    client_lane_check_later(lane); /* there was no memory for the routes */
  else if (map != lane->map && !lane->awaited_calls)
    take_map(lane, map);
  LIST_EACH (entry, &lane->moved) {
    call_end_as_moved(CONTAINER_OF(entry, struct call, entry));
  }
  if (is_last_map)
    give_up_waiting(lane, map);
}
