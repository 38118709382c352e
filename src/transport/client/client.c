#include "transport/client/client.h"

#include "transport/client/call.h"
#include "transport/client/link.h"
#include "transport/client/reply.h"
#include "transport/link/frame_reader.h"
#include "transport/link/frame_writer.h"
#include "transport/peer/probe.h"

#include <stdlib.h>

struct client_transport {
  struct transport transport;
  struct route_table table;

  pthread_mutex_t lock; /* guards these two; it is taken after a lane's lock */
  size_t starting_routes;
  struct failure start_failure;
};

static struct client_transport *client_of(struct transport *transport) {
  return CONTAINER_OF(transport, struct client_transport, transport);
}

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
  calls_fail_all(client_route_of(&dialer->route), status, reason);
}

static void on_route_resumed(struct dialer *dialer) {
  calls_send_waiting(client_route_of(&dialer->route));
}

static bool awaits_reply(const struct link *link) {
  return client_link_of(link)->used_slots > 0;
}

static void start_route(struct transport *transport, struct client_route *route, int server,
                        unsigned index, unsigned count) {
  static const struct dialer_ops ops = {on_route_established, on_route_failed, on_route_resumed,
                                        awaits_reply};
  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a transport has at least one lane
  struct lane *lane = transport->lanes[((unsigned)server + index) % transport->lane_count];
  route->dialer =
      (struct dialer){.route = {.lane = lane,
                                .peer = transport_peer(transport, PSLITE_SERVER, server),
                                .index = index},
                      .ops = &ops,
                      .route_count = count};
  list_init(&route->waiting);
  list_init(&route->unlinked);
  loop_lock(&lane->loop);
  dial_start(&route->dialer);
  loop_unlock(&lane->loop);
}

/* There is a route for every lane at both ends, and the same number for each lane of the server. */
static pslite_status start(struct transport *transport, struct error *error) {
  struct route_table table = {.server_count = (uint32_t)transport->expected_peers};
  table.servers = calloc(table.server_count + 1, sizeof *table.servers);
  for (uint32_t rank = 0; table.servers && rank < table.server_count; rank++) {
    unsigned theirs =
        (unsigned)max_size(cluster_lane_count(transport->config.cluster, (int)rank), 1);
    unsigned count = (transport->lane_count + theirs - 1) / theirs * theirs;
    table.servers[rank] = (struct server_routes){table.route_count, count};
    table.route_count += count;
  }
  table.routes = table.servers ? calloc(table.route_count + 1, sizeof *table.routes) : NULL;
  if (!table.routes) {
    free(table.servers);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the routes to the servers");
  }
  client_of(transport)->table = table;
  client_of(transport)->starting_routes = table.route_count;
  for (uint32_t rank = 0; rank < table.server_count; rank++) {
    struct server_routes server = table.servers[rank];
    for (unsigned index = 0; index < server.count; index++)
      start_route(transport, &table.routes[server.first + index], (int)rank, index, server.count);
  }
  return PSLITE_OK;
}

static void refresh(struct lane *lane) {
  const struct route_table *table = &client_of(lane->transport)->table;
  for (uint32_t i = 0; i < table->route_count; i++)
    if (table->routes[i].dialer.route.lane == lane)
      dial_refresh(&table->routes[i].dialer);
}

static void clear(struct transport *transport) {
  struct client_transport *client = client_of(transport);
  for (uint32_t i = 0; i < client->table.route_count; i++)
    dial_clear(&client->table.routes[i].dialer);
  free(client->table.routes);
  free(client->table.servers);
  failure_clear(&client->start_failure);
  pthread_mutex_destroy(&client->lock);
}

/* ---- Links ---- */

static void on_ended(struct link *link) {
  calls_leave_link(link);
  client_link_clear(link);
  dial_ended(link);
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
  pslite_status status = transport_init(&client->transport, config, &client_side, error);
  if (status == PSLITE_OK)
    *created = &client->transport;
  else
    transport_destroy(&client->transport);
  return status;
}

struct route_table client_routes(struct transport *transport) {
  return client_of(transport)->table;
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
