/* A client's end of a route. It chooses a van, makes the link, and makes it again when it breaks.
 * Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_PEER_DIAL_H
#define PSLITE_TRANSPORT_PEER_DIAL_H

#include "transport/peer/route.h"

struct dialer;

/* How a dialer calls its owner. */
struct dialer_ops {
  /* The route is up. */
  void (*established)(struct dialer *dialer);
  /* The route has become ROUTE_LOST or ROUTE_DONE, so what waits for it must fail. */
  void (*failed)(struct dialer *dialer, pslite_status status, const char *reason);
};

/* The owner zeroes it, and fills in `ops`, `route_count` and the route's first three fields. */
struct dialer {
  struct route route;
  const struct dialer_ops *ops;
  unsigned route_count; /* to the same server */

  bool is_starting;      /* the node's start waits for the route's first link */
  unsigned van;          /* the index of the van that it is trying or using */
  uint32_t good_attempt; /* the latest that made a link to this holder of the rank, or 0 */
  unsigned failures;     /* in a row */
  char *skipped_vans;    /* for each van before `van`, a line that says why it was skipped */
  bool must_warn;        /* of those */
};

/* Begins to make the route's first link. */
void dial_start(struct dialer *dialer);

/* Brings the route in line with the cluster and with the transport's own state. */
void dial_refresh(struct dialer *dialer);

/* The side's `connected`, `greeted` and `ended`. */
void dial_connected(struct link *link, const char *from);
void dial_greeted(struct link *link, const struct van_frame *frame);
void dial_ended(struct link *link);

/* Frees what the dialer holds. This one needs no lock. */
void dial_clear(struct dialer *dialer);

#endif
