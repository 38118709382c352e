/* A route is one of the ways between a client and a server. It outlives the links that serve it:
 * when a link breaks, the client makes another. dial.h is a client's end of a route, and accept.h
 * is a server's. Only one link of a route carries new requests; probe.h says why there may be more.
 * Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_PEER_ROUTE_H
#define PSLITE_TRANSPORT_PEER_ROUTE_H

#include "transport/link/link.h"

enum route_state {
  ROUTE_DOWN, /* a link is being made, or is awaited */
  ROUTE_UP,
  ROUTE_LOST, /* the peer is gone, and may be replaced */
  ROUTE_DONE  /* the client has finished, or the transport is closing */
};

enum route_event {
  ROUTE_LINK_ESTABLISHED,
  ROUTE_LINK_ENDED,
  ROUTE_PEER_LOST,
  ROUTE_PEER_REPLACED,
  ROUTE_FINISHED
};

struct route {
  struct lane *lane;
  struct peer *peer;
  unsigned index; /* among the routes between those two nodes */
  enum route_state state;
  uint32_t incarnation; /* of the peer that it leads to */
  uint32_t attempt;     /* of the latest link */
  struct link *link;    /* or NULL */
  struct timer timer;
  int64_t down_since;
  uint32_t probe;       /* the number of the latest probe */
  struct link *standby; /* that probe's link, or NULL */
  struct list retired;  /* the links from which the route has moved, until they end */
};

/* The only function that changes a route's state. */
void route_apply(struct route *route, enum route_event event);

/* Brings a link up as the route's, after its greeting. */
void route_establish(struct route *route, struct link *link, struct link_terms terms);

/* Breaks the route's link, if it has one, and lets go of it. The link's requests will fail with
 * `status` and `reason`, even if it had broken already. */
void route_drop_link(struct route *route, pslite_status status, const char *reason);

/* Brings a link up as the route's standby, after its greeting. */
void route_establish_standby(struct route *route, struct link *link, struct link_terms terms);

/* Whether the peer has lately been heard on the standby, and so is alive. */
bool route_has_live_standby(const struct route *route);

/* Breaks the standby, if there is one, and lets go of it. */
void route_drop_standby(struct route *route);

/* Retires the route's link. The standby takes its place if `to_standby`, and otherwise none does.
 */
void route_move(struct route *route, bool to_standby);

/* As route_drop_link, for the standby and the retired links too. */
void route_drop_all_links(struct route *route, pslite_status status, const char *reason);

/* Gives the route's peer up for `reason`, and tells the peer through the scheduler. */
void route_lose_peer(struct route *route, const char *reason);

/* Records in the cluster that a peer is gone, and logs it. Returns whether that was news. Any
 * thread may call. */
bool peer_lose(const struct transport *transport, const struct peer *peer, uint32_t incarnation,
               const char *reason);

/* Without the scheduler, only the links can tell of a peer's death. */
static inline bool route_has_scheduler(const struct route *route) {
  return cluster_has_scheduler(route->lane->transport->config.cluster);
}

#endif
