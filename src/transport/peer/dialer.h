/* The state of a client's end of a route, which dial.h and probe.h move. The lane's lock guards it.
 */
#ifndef PSLITE_TRANSPORT_PEER_DIALER_H
#define PSLITE_TRANSPORT_PEER_DIALER_H

#include "transport/peer/route.h"

struct dialer;

/* How a dialer calls its owner. */
struct dialer_ops {
  /* The route is up. */
  void (*established)(struct dialer *dialer);
  /* The route has become ROUTE_LOST or ROUTE_DONE, so what waits for it must fail. */
  void (*failed)(struct dialer *dialer, pslite_status status, const char *reason);
  /* PROBE_DRAINING has ended without a move, so what waits may take the route's link after all. */
  void (*resumed)(struct dialer *dialer);
  /* Whether a reply is still due on the link. */
  bool (*awaits_reply)(const struct link *link);
};

enum probe_state {
  PROBE_NONE,
  PROBE_DIALLING,
  PROBE_STANDING_BY,
  PROBE_DRAINING, /* as before, and the owner gives the route's link no further request */
  PROBE_MOVED     /* the route has moved to the probe's link, and the server has yet to follow */
};

/* probe.c owns this. */
struct probe {
  enum probe_state state;
  unsigned van;    /* that is being probed, or the first that the next probe may take */
  unsigned rounds; /* of probes for a preferred van, with this holder of the server's rank */
  int64_t standing_since;
  struct timer timer;
};

/* The owner zeroes it, and fills in `ops`, `route_count`, `is_starting`, and the route's first
 * three fields and `retired`. */
struct dialer {
  struct route route;
  struct probe probe;
  const struct dialer_ops *ops;
  unsigned route_count; /* to the same server */

  bool is_starting;      /* the node's start waits for the route's first link */
  unsigned van;          /* the index of the van that it is trying or using */
  unsigned good_van;     /* that of the latest link that was the route's */
  unsigned absent_vans;  /* a bit for each van that can never reach this holder of the rank */
  uint32_t good_attempt; /* the latest that made a link to this holder of the rank, or 0 */
  unsigned failures;     /* in a row */
  char *skipped_vans;    /* for each van that has failed since the latest link, a line on why */
  bool must_warn;        /* of those */
  bool has_met_silence;  /* on one of those, before the first link */
  int64_t began_at;      /* when it first tried to reach this holder of the rank */
};

static inline struct dialer *dialer_of(const struct link *link) {
  return CONTAINER_OF(link->route, struct dialer, route);
}

static inline const struct transport_config *dialer_config(const struct dialer *dialer) {
  return &dialer->route.lane->transport->config;
}

static inline struct lane_endpoint *dialer_endpoint(const struct dialer *dialer, unsigned van) {
  return &dialer->route.lane->endpoints[van];
}

static inline struct member_name dialer_server_name(const struct dialer *dialer) {
  return peer_name(dialer->route.lane->transport, dialer->route.peer);
}

#endif
