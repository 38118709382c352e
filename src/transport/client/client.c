#include "transport/client/client.h"

#include "transport/client/call.h"
#include "transport/client/link.h"
#include "transport/client/loss.h"
#include "transport/client/reply.h"
#include "transport/client/reroute.h"
#include "transport/client/state.h"
#include "transport/link/frame_reader.h"
#include "transport/link/frame_writer.h"
#include "transport/peer/probe.h"

#include <stdlib.h>

/* ---- Routes ---- */

static void end_start(struct dialer *dialer, pslite_status status, const char *reason) {
  if (!dialer->is_starting)
    return;
  struct client_transport *client = client_of(dialer->route.lane->transport);
  pthread_mutex_lock(&client->lock);
  failure_record(&client->start_failure, status, reason);
  bool is_decided = --client->starting_routes == 0 || status != PSLITE_OK;
  pthread_mutex_unlock(&client->lock);
  if (is_decided)
    wakeup_all(client->transport.config.wakeup);
}

static void on_route_established(struct dialer *dialer) {
  end_start(dialer, PSLITE_OK, "");
  calls_end_unlinked(client_route_of(&dialer->route));
}

/* A lost server does not fail the node's start, since it may be replaced. */
static void on_route_failed(struct dialer *dialer, pslite_status status, const char *reason) {
  end_start(dialer, status == PSLITE_PEER_LOST ? PSLITE_OK : status, reason);
  client_route_of(&dialer->route)->lost_at = clock_now();
  calls_lose_route(client_route_of(&dialer->route), status, reason);
}

static void on_route_resumed(struct dialer *dialer) {
  calls_send_waiting(client_route_of(&dialer->route));
}

static bool awaits_reply(const struct link *link) {
  return client_link_of(link)->used_slots > 0;
}

const struct route_table *client_update_routes(struct transport *transport) {
  static const struct dialer_ops ops = {on_route_established, on_route_failed, on_route_resumed,
                                        awaits_reply};
  struct client_transport *client = client_of(transport);
  uint32_t count = (uint32_t)cluster_count(transport->config.cluster, PSLITE_SERVER);
  struct route_table *table = client->view.table;
  if (LIKELY(table && table->server_count >= count))
    return table;
  pthread_mutex_lock(&client->lock);
  table = client->view.table;
  if ((!table || table->server_count < count) &&
      (table = route_table_extend(transport, table, count, &ops)))
    client->view.table = table;
  pthread_mutex_unlock(&client->lock);
  return client->view.table;
}

struct client_route *client_find_route(struct transport *transport, int server, unsigned lane) {
  const struct route_table *table = client_update_routes(transport);
  if ((uint32_t)server >= table->server_count)
    return NULL;
  struct server_routes routes = table->servers[server];
  size_t lanes = lane ? max_size(cluster_lane_count(transport->config.cluster, server), 1) : 1;
  return table->routes[routes.first + lane * max_size(routes.count / lanes, 1) % routes.count];
}

static bool dials_ahead(const struct transport *transport) {
  return transport->config.role != PSLITE_SERVER && !atomic_load(&transport->is_finishing);
}

/* The node's start waits for the servers that own shards. */
static pslite_status start(struct transport *transport, struct error *error) {
  struct client_transport *client = client_of(transport);
  const struct shard_map *map = cluster_shard_map(transport->config.cluster);
  const struct route_table *table = client_update_routes(transport);
  if (!table)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the routes to the servers");
  client->has_replicas = cluster_replicas(transport->config.cluster) > 1;
  reroute_start(client, map);
  for (uint32_t i = 0; dials_ahead(transport) && i < table->route_count; i++) {
    struct dialer *dialer = &table->routes[i]->dialer;
    uint32_t rank = (uint32_t)dialer->route.peer->rank;
    dialer->is_starting = rank < map->server_count && map->ranks[rank].shard_count;
    client->starting_routes += dialer->is_starting;
  }
  return PSLITE_OK;
}

static void refresh(struct lane *lane) {
  if (!client_of(lane->transport)->view.table)
    return;
  const struct route_table *table = client_update_routes(lane->transport);
  uint32_t position = 0;
  for (struct client_route *route; (route = route_table_next(table, lane, &position));)
    if (route->is_dialled || route->dialer.is_starting || !list_empty(&route->waiting) ||
        dials_ahead(lane->transport))
      route_dial(route);
  reroute_refresh(client_lane_of(lane));
}

static void announce_news(struct timer *timer) {
  loop_announce_news(&CONTAINER_OF(timer, struct client_lane, check)->lane.loop);
}

static void init_lane(struct lane *lane) {
  list_init(&client_lane_of(lane)->moved);
  client_lane_of(lane)->check.fire = announce_news;
}

static void clear(struct transport *transport) {
  struct client_transport *client = client_of(transport);
  route_table_free(client->view.table);
  failure_clear(&client->start_failure);
  pthread_mutex_destroy(&client->lock);
}

/* ---- Links ---- */

static void on_ended(struct link *link) {
  calls_leave_link(link);
  client_link_clear(link);
  dial_ended(link);
  calls_send_waiting(client_route_of(link->route)); /* the route may have another link */
}

static bool send_notices(struct link *link) {
  struct client_link *own = client_link_of(link);
  if (!own->has_sent_last && atomic_load(&link_transport(link)->is_finishing) &&
      probe_keeps_order(link)) {
    if (!frame_send_notice(link, WIRE_LAST, 0))
      return false;
    own->has_sent_last = true;
  }
  return true;
}

static void on_notice(struct link *link, const struct frame *frame) {
  if (LIKELY(frame->head.type == WIRE_DONE)) {
    reply_done(link, frame->head.id);
    return;
  }
  if (frame->head.type == WIRE_OPEN)
    client_link_add_app(link, &frame->open);
  else if (frame->head.type == WIRE_LAST)
    client_link_of(link)->has_all_apps = true;
  else if (frame->head.type == WIRE_MOVE)
    probe_confirm_move(link);
  else
    link_reject(link, "a frame of unknown type");
  calls_send_waiting(client_route_of(link->route));
}

static const struct side client_side = {.incoming_type = WIRE_REPLY,
                                        .thread_name = "pslite-worker",
                                        .lane_size = sizeof(struct client_lane),
                                        .link_size = sizeof(struct client_link),
                                        .init_lane = init_lane,
                                        .start = start,
                                        .clear_lane = reply_clear_lane,
                                        .clear = clear,
                                        .refresh = refresh,
                                        .connected = dial_connected,
                                        .greeted = dial_greeted,
                                        .overdue = probe_note_overdue,
                                        .ended = on_ended,
                                        .send_notices = send_notices,
                                        .notice = on_notice,
                                        .begin = reply_begin,
                                        .choose = reply_choose,
                                        .arrived = reply_arrived,
                                        .abandoned = reply_recycle,
                                        .stream_failed = call_stream_failed};

/* ---- The transport ---- */

pslite_status client_create(const struct transport_config *config, struct transport **created,
                            struct error *error) {
  struct client_transport *client = calloc(1, sizeof *client);
  if (!client)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the transport");
  pthread_mutex_init(&client->lock, NULL);
  list_init(&client->open_sequences);
  pslite_status status = transport_init(&client->transport, config, &client_side, error);
  if (status == PSLITE_OK)
    *created = &client->transport;
  else
    transport_destroy(&client->transport);
  return status;
}

const struct client_view *client_view(struct transport *transport) {
  return &client_of(transport)->view;
}

pslite_status client_check_links(struct transport *transport, struct error *error) {
  struct client_transport *client = client_of(transport);
  pthread_mutex_lock(&client->lock);
  pslite_status status = failure_report(&client->start_failure, error);
  if (status == PSLITE_OK && client->starting_routes)
    status = PSLITE_PENDING;
  pthread_mutex_unlock(&client->lock);
  return status;
}

/* Calls also pile up in a loop's inbox, while the holder of its lock is kept from the processor. */
uint64_t client_unsent_calls(struct transport *transport) {
  uint64_t count = 0;
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane *lane = transport->lanes[i];
    count += atomic_load(&lane->loop.inbox_size) + atomic_load(&lane->counters.unsent);
  }
  return count;
}
