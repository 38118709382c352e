#include "transport/server/server.h"

#include "transport/link/frame_reader.h"
#include "transport/link/frame_writer.h"
#include "transport/peer/listen.h"
#include "transport/server/answer.h"
#include "transport/server/arrival.h"
#include "transport/server/gate.h"
#include "transport/server/guests.h"

#include <stdlib.h>

/* A client sends no request before its OPEN. LAST must follow every OPEN, so `is_finishing` is read
 * before the count of services. */
static bool send_notices(struct link *link) {
  if (!accept_may_serve(link))
    return true;
  if (!accept_send_notice(link))
    return false;
  struct server_link *own = server_link_of(link);
  struct server_transport *server = server_of(link_transport(link));
  bool is_finishing = atomic_load(&server->transport.is_finishing);
  if (server->guard && link->peer->role == PSLITE_SERVER && !own->has_announced_guard) {
    struct wire_open open = server->guard->service.open;
    if (!frame_send_control(link, &open.head, sizeof open))
      return false;
    own->has_announced_guard = true;
  }
  for (; own->announced_services < atomic_load(&server->service_count); own->announced_services++) {
    const struct service *service = server->services[own->announced_services];
    struct wire_open open = service->open;
    if (service->client_role == services_role_of(link->peer) &&
        !frame_send_control(link, &open.head, sizeof open))
      return false;
  }
  if (is_finishing && !own->has_sent_last) {
    if (!frame_send_notice(link, WIRE_LAST, 0))
      return false;
    own->has_sent_last = true;
  }
  return true;
}

static void on_notice(struct link *link, const struct frame *frame) {
  if (frame->head.type == WIRE_LAST)
    accept_finished(link);
  else if (frame->head.type == WIRE_MOVE)
    accept_move(link, frame->head.id);
  else
    link_reject(link, "a frame of unknown type");
}

static void init_lane(struct lane *lane) {
  accept_init_lane(lane);
  served_init_lane(lane);
}

static void refresh(struct lane *lane) {
  accept_refresh(lane);
  arrival_review_parked(lane);
}

static void on_greeted(struct link *link, const struct van_frame *frame) {
  accept_greeted(link, frame);
  if (!link->route)
    return;
  server_link_of(link)->client_incarnation = link->route->incarnation;
  /* The first copy to a server without shards may be parked until the workers have their links. */
  struct transport *transport = link_transport(link);
  if (!shard_map_owned(cluster_shard_map(transport->config.cluster), transport->rank))
    lanes_announce_news(transport);
}

static void on_ended(struct link *link) {
  accept_ended(link);
  arrival_review_parked(link->lane);
}

static void clear_lane(struct lane *lane) {
  served_clear_lane(lane);
  accept_clear_lane(lane);
}

static void clear(struct transport *transport) {
  struct server_transport *server = server_of(transport);
  for (unsigned i = 0; i < atomic_load(&server->service_count); i++)
    free(server->services[i]);
  free(server->addresses);
  guests_clear(transport);
}

static const struct side server_side = {.incoming_type = WIRE_REQUEST,
                                        .thread_name = "pslite-server",
                                        .lane_size = sizeof(struct server_lane),
                                        .link_size = sizeof(struct server_link),
                                        .init_lane = init_lane,
                                        .clear_lane = clear_lane,
                                        .clear = clear,
                                        .refresh = refresh,
                                        .connected = accept_connected,
                                        .greeted = on_greeted,
                                        .ended = on_ended,
                                        .send_notices = send_notices,
                                        .notice = on_notice,
                                        .begin = arrival_begin,
                                        .may_choose_early = arrival_may_choose_early,
                                        .choose = arrival_choose,
                                        .chunk = arrival_chunk,
                                        .arrived = arrival_complete,
                                        .abandoned = arrival_abandon,
                                        .sent = answer_sent,
                                        .stream_failed = answer_stream_failed};

pslite_status server_create(const struct transport_config *config, struct transport **created,
                            struct error *error) {
  struct server_transport *server = calloc(1, sizeof *server);
  if (!server)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the transport");
  struct transport *transport = &server->transport;
  guests_init(transport);
  pslite_status status = transport_init(transport, config, &server_side, error);
  if (status == PSLITE_OK && transport->expected_peers)
    status = listen_on_all_vans(transport, &server->addresses, error);
  if (status == PSLITE_OK)
    *created = transport;
  else
    transport_destroy(transport);
  return status;
}

const char *server_addresses(struct transport *transport) {
  const char *addresses = server_of(transport)->addresses;
  return addresses ? addresses : "";
}

void server_reset_links(struct transport *transport, int worker, const char *reason) {
  const struct peer *peer = transport_peer(transport, PSLITE_WORKER, worker);
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane *lane = transport->lanes[i];
    loop_lock(&lane->loop);
    LIST_EACH (entry, &lane->links) {
      struct link *link = CONTAINER_OF(entry, struct link, entry);
      if (link->peer == peer)
        link_break(link, CAUSE_OURS, PSLITE_LINK_BROKEN, "%s", reason);
    }
    loop_unlock(&lane->loop);
  }
}

bool server_has_no_workers(struct transport *transport) {
  struct cluster *cluster = transport->config.cluster;
  for (int rank = 0; rank < cluster_count(cluster, PSLITE_WORKER); rank++) {
    struct peer *peer = transport_peer(transport, PSLITE_WORKER, rank);
    if (peer_van(transport, peer) &&
        !cluster_has_finished(cluster, rank, peer_latest_link(peer).incarnation))
      return false;
  }
  return true;
}
