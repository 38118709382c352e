/* Changes the van of a route that has been up. A probe is a second link, over another van. It
 * greets the server and then stands by, so it shows that the van works and disturbs nothing.
 *
 * A route that has passed over a preferred van probes it again, at growing intervals, and then
 * moves to the probe's link:
 * 1. At a moment when the old link has sent all its requests, the client sends a MOVE on it. Later
 *    requests wait for the new link.
 * 2. When the MOVE arrives, every earlier request has reached its handler. The server then repeats
 *    the MOVE on the new link, and announces its handlers there.
 * 3. The old link is retired. It still carries the replies that are due, however late they come,
 *    and the client then closes it.
 *
 * A route that is in trouble, because its link is down or overdue, probes every other van. If one
 * answers and the route's own link is lost, the next attempt takes that van. These probes never
 * delay the verdict on a server that does not answer.
 *
 * Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_PEER_PROBE_H
#define PSLITE_TRANSPORT_PEER_PROBE_H

#include "transport/peer/dialer.h"

/* Ends any probe, and plans the next if one is needed. Call this when the route has come up, or has
 * failed. */
void probe_restart(struct dialer *dialer);

/* The route's link was up, and has ended. */
void probe_note_link_lost(struct dialer *dialer);

/* The side's `overdue`. */
void probe_note_overdue(struct link *link);

/* The server has welcomed the probe's link. */
void probe_stand_by(struct link *link, struct link_terms terms);

/* Takes the server's MOVE. A failure breaks the link. */
void probe_confirm_move(struct link *link);

/* A link other than the route's own has ended. */
void probe_note_ended(struct link *link);

/* Logs that the route has left `good_van` for a van that it prefers. */
void probe_report_return(struct dialer *dialer);

/* Whether the server will read what is sent on the link after all of the route's earlier frames. */
static inline bool probe_keeps_order(const struct link *link) {
  return link == link->route->link && dialer_of(link)->probe.state != PROBE_MOVED;
}

#endif
