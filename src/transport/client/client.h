/* A transport that makes links to the job's servers, and sends them requests (call.h). A worker has
 * one. Any thread may call. */
#ifndef PSLITE_TRANSPORT_CLIENT_CLIENT_H
#define PSLITE_TRANSPORT_CLIENT_CLIENT_H

#include "transport/client/route.h"
#include "transport/transport.h"

/* The routes to one server are `count` consecutive ones from `first`. */
struct server_routes {
  uint32_t first, count;
};

/* It is fixed by transport_start. A key must always take the same route, to keep its order. */
struct route_table {
  struct server_routes *servers;
  struct client_route *routes;
  uint32_t server_count, route_count;
};

pslite_status client_create(const struct transport_config *config, struct transport **created,
                            struct error *error);

struct route_table client_routes(struct transport *transport);

/* After transport_start: returns PSLITE_PENDING while the first links are being made, and then
 * whether they all could be. The config's wakeup is raised when that changes. */
pslite_status client_check_links(struct transport *transport, struct error *error);

/* About how many calls have not begun to leave. */
uint64_t client_unsent_calls(struct transport *transport);

#endif
