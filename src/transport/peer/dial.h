/* A client's end of a route. It chooses a van, makes the link, and makes it again when it breaks.
 * Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_PEER_DIAL_H
#define PSLITE_TRANSPORT_PEER_DIAL_H

#include "transport/peer/dialer.h"

/* Begins to make the route's first link. */
void dial_start(struct dialer *dialer);

/* Brings the route in line with the cluster and with the transport's own state. */
void dial_refresh(struct dialer *dialer);

/* The side's `connected`, `greeted` and `ended`. They pass a probe's link on to probe.h. */
void dial_connected(struct link *link, const char *from);
void dial_greeted(struct link *link, const struct van_frame *frame);
void dial_ended(struct link *link);

/* Frees what the dialer holds. This one needs no lock. */
void dial_clear(struct dialer *dialer);

#endif
