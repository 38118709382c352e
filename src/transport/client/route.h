/* A client's routes, and the table that lists them. The table grows with the job's servers. */
#ifndef PSLITE_TRANSPORT_CLIENT_ROUTE_H
#define PSLITE_TRANSPORT_CLIENT_ROUTE_H

#include "transport/peer/dial.h"

/* A route, with the calls on it that have no link. Its lane's lock guards it. */
struct client_route {
  struct dialer dialer;
  bool is_dialled;      /* dial_start has been called */
  bool is_held;         /* calls that have a routing wait for the lane's next map */
  bool is_unsorted;     /* `waiting` may not be in the order of the calls' stamps */
  int64_t lost_at;      /* when the route last failed */
  struct list waiting;  /* calls in the state CALL_WAITING; progress.c owns both lists */
  struct list unlinked; /* calls in the state CALL_UNLINKED */
};

/* The routes to one server are `count` consecutive ones from `first`. */
struct server_routes {
  uint32_t first, count;
};

/* A table never changes, and a longer one replaces it. Tables and routes last as long as their
 * transport. Routes with the same index are on the same lane, so a key keeps its lane when its
 * shard moves. */
struct route_table {
  uint32_t server_count, route_count;
  struct server_routes *servers;
  struct route_table *earlier;
  struct client_route *routes[];
};

static inline struct client_route *client_route_of(struct route *route) {
  return CONTAINER_OF(route, struct client_route, dialer.route);
}

/* Whether by `map` the route's server has given up shards after that epoch. */
static inline bool route_gave_shards(const struct client_route *route, const struct shard_map *map,
                                     uint64_t epoch) {
  uint32_t rank = (uint32_t)route->dialer.route.peer->rank;
  return rank < map->server_count && map->ranks[rank].oldest_epoch > epoch;
}

/* Returns the next route of one lane, from `*position` on, or NULL. */
struct client_route *route_table_next(const struct route_table *table, const struct lane *lane,
                                      uint32_t *position);

/* Returns a table for the cluster's first `server_count` servers, which adds routes to those of
 * `earlier`. That may be NULL. Returns NULL if there is no memory. */
struct route_table *route_table_extend(struct transport *transport, struct route_table *earlier,
                                       uint32_t server_count, const struct dialer_ops *ops);

/* Frees the table, the earlier ones and the routes. NULL is allowed. */
void route_table_free(struct route_table *table);

/* Under the lane's lock: brings the route in line with the cluster. Its first link is begun as soon
 * as the cluster knows the server. */
void route_dial(struct client_route *route);

#endif
