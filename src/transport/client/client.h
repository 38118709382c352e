/* A transport that makes links to the job's servers, and sends them requests (call.h). A worker's
 * client dials each server as soon as it hears of it. A server's client dials a route when the
 * first call takes it. Any thread may call. */
#ifndef PSLITE_TRANSPORT_CLIENT_CLIENT_H
#define PSLITE_TRANSPORT_CLIENT_CLIENT_H

#include "transport/client/route.h"
#include "transport/transport.h"

/* What issuers divide their requests by. Load `map` first: the table then has all of its ranks. */
struct client_view {
  const struct shard_map *_Atomic map;
  struct route_table *_Atomic table;
};

pslite_status client_create(const struct transport_config *config, struct transport **created,
                            struct error *error);

/* The view is filled in by transport_start, and lasts as long as the transport. */
const struct client_view *client_view(struct transport *transport);

/* After transport_start: adds the servers that the cluster has gained to the view's table, and
 * returns that table. It stays as it was if there is no memory. This takes only the cluster's lock
 * and locks that are held while taking no other. */
const struct route_table *client_update_routes(struct transport *transport);

/* The same for the route to one lane of a server. Returns NULL if there is no memory, or if the
 * cluster has no such rank. */
struct client_route *client_find_route(struct transport *transport, int server, unsigned lane);

/* After transport_start: returns PSLITE_PENDING while the first links are being made, and then
 * whether they all could be. The config's wakeup is raised when that changes. */
pslite_status client_check_links(struct transport *transport, struct error *error);

/* About how many calls have not begun to leave. */
uint64_t client_unsent_calls(struct transport *transport);

#endif
