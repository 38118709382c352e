#include "transport/client/route.h"

#include <stdlib.h>
#include <string.h>

/* There is a route for every lane at both ends, and the same number for each lane of the server. A
 * rank whose holder is not known yet will have as many lanes as the other servers. */
static uint32_t count_routes(const struct transport *transport, uint32_t rank) {
  struct cluster *cluster = transport->config.cluster;
  unsigned theirs = cluster_lane_count(cluster, (int)rank);
  for (int other = 0; !theirs && other < cluster_count(cluster, PSLITE_SERVER); other++)
    theirs = cluster_lane_count(cluster, other);
  theirs += !theirs;
  return (transport->lane_count + theirs - 1) / theirs * theirs;
}

static struct client_route *create_route(struct transport *transport, uint32_t rank, unsigned index,
                                         unsigned count, const struct dialer_ops *ops) {
  struct peer *peer = transport_peer(transport, PSLITE_SERVER, (int)rank);
  struct client_route *route = peer ? calloc(1, sizeof *route) : NULL;
  if (!route)
    return NULL;
  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a transport has at least one lane
  struct lane *lane = transport->lanes[index % transport->lane_count];
  route->dialer = (struct dialer){
      .route = {.lane = lane, .peer = peer, .index = index}, .ops = ops, .route_count = count};
  list_init(&route->dialer.route.retired);
  list_init(&route->waiting);
  list_init(&route->unlinked);
  return route;
}

/* Frees one table, and its routes from `first` on. */
static void free_table(struct route_table *table, uint32_t first) {
  for (uint32_t i = first; i < table->route_count && table->routes[i]; i++) {
    dial_clear(&table->routes[i]->dialer);
    free(table->routes[i]);
  }
  free(table->servers);
  free(table);
}

static struct route_table *allocate_table(const struct transport *transport,
                                          struct route_table *earlier, uint32_t server_count) {
  struct server_routes *servers = calloc(server_count + 1, sizeof *servers);
  if (!servers)
    return NULL;
  uint32_t route_count = 0;
  for (uint32_t rank = 0; rank < server_count; rank++) {
    bool is_known = earlier && rank < earlier->server_count;
    servers[rank] = is_known ? earlier->servers[rank]
                             : (struct server_routes){route_count, count_routes(transport, rank)};
    route_count += servers[rank].count;
  }
  struct route_table *table =
      calloc(1, sizeof *table + route_count * sizeof(struct client_route *));
  if (table)
    *table = (struct route_table){server_count, route_count, servers, earlier};
  else
    free(servers);
  return table;
}

struct route_table *route_table_extend(struct transport *transport, struct route_table *earlier,
                                       uint32_t server_count, const struct dialer_ops *ops) {
  struct route_table *table = allocate_table(transport, earlier, server_count);
  if (!table)
    return NULL;
  uint32_t kept = earlier ? earlier->route_count : 0;
  if (earlier)
    memcpy(table->routes, earlier->routes, kept * sizeof(struct client_route *));
  for (uint32_t rank = earlier ? earlier->server_count : 0; rank < server_count; rank++) {
    struct server_routes server = table->servers[rank];
    for (unsigned index = 0; index < server.count; index++) {
      table->routes[server.first + index] = create_route(transport, rank, index, server.count, ops);
      if (!table->routes[server.first + index]) {
        free_table(table, kept);
        return NULL;
      }
    }
  }
  return table;
}

struct client_route *route_table_next(const struct route_table *table, const struct lane *lane,
                                      uint32_t *position) {
  while (*position < table->route_count) {
    struct client_route *route = table->routes[(*position)++];
    if (route->dialer.route.lane == lane)
      return route;
  }
  return NULL;
}

void route_table_free(struct route_table *table) {
  for (struct route_table *earlier; table; table = earlier) {
    earlier = table->earlier;
    free_table(table, earlier ? earlier->route_count : 0);
  }
}

void route_dial(struct client_route *route) {
  struct dialer *dialer = &route->dialer;
  const struct transport *transport = dialer->route.lane->transport;
  if (!route->is_dialled) {
    struct member server = peer_member(transport, dialer->route.peer);
    if (server.state == MEMBER_ALIVE && !server.host[0] && !dialer->is_starting &&
        !atomic_load(&transport->is_closing))
      return;
    route->is_dialled = true;
    dial_start(dialer);
  }
  dial_refresh(dialer);
}
