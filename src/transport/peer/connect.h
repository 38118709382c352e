/* The steps by which a client makes one link, for an attempt or for a probe. Every function here
 * needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_PEER_CONNECT_H
#define PSLITE_TRANSPORT_PEER_CONNECT_H

#include "transport/peer/dialer.h"

#define CONNECT_TIME (10 * SECOND)

/* Finds the server's address on a van, and opens the lane's endpoint. PSLITE_UNAVAILABLE means that
 * the van can never reach this holder of the server's rank. */
pslite_status connect_prepare(struct dialer *dialer, unsigned van, struct van_address *address,
                              struct error *error);

/* Begins a link, which breaks unless it is up within `time`. */
pslite_status connect_begin(struct dialer *dialer, unsigned van, const struct van_address *address,
                            int64_t time, struct link **link, struct error *error);

/* Greets over the route's link or its standby, once the van has connected it. */
void connect_send_hello(struct link *link);

/* Reads the server's answer. Returns false, and breaks the link, unless that is a WELCOME. */
bool connect_read_welcome(struct link *link, const struct van_frame *frame,
                          struct link_terms *terms);

#endif
