/* The size of a link's window. It is fixed on a short path, and wherever PSLITE_WINDOW is set. On a
 * long path, each end lets its own limit grow with the rate that the path has carried, up to a
 * bound on which both ends have agreed. Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_LINK_WINDOW_H
#define PSLITE_TRANSPORT_LINK_WINDOW_H

#include "transport/link/link.h"

/* The window with which this end would start the link. */
uint32_t window_choose(const struct link *link);

/* The size to which this end would let the window grow on a long path, or 0. */
uint32_t window_choose_bound(const struct link *link);

/* The same for the link's own path, so it is 0 on a short one. */
uint32_t window_offer_bound(const struct link *link);

/* Prepares the credit and the van of a link whose terms are set. */
void window_open(struct link *link);

static inline bool window_can_grow(const struct link *link) {
  return link->terms.max_window > link->terms.window;
}

/* For a link whose window can grow: credit has come back while messages were waiting. */
void window_adapt(struct link *link);

/* Tells the peer of a larger window, if one is due, and starts to use it. Returns false if the van
 * is full. */
bool window_send_notice(struct link *link);

/* Takes a WIRE_WINDOW. A failure breaks the link. */
void window_take_notice(struct link *link, uint32_t window);

#endif
