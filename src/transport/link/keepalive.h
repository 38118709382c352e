/* Keeps idle links alive, and breaks a link whose peer has fallen silent. */
#ifndef PSLITE_TRANSPORT_LINK_KEEPALIVE_H
#define PSLITE_TRANSPORT_LINK_KEEPALIVE_H

#include "transport/link/link.h"

/* Does one round for the lane's links, under its lock. It must be called several times in each peer
 * timeout, and also while the driver is in a handler, so that a slow handler never looks like a
 * death. */
void keepalive_tick(struct lane *lane);

/* Whether a link that is up has been silent for longer than a healthy one ever is. */
static inline bool keepalive_is_overdue(const struct link *link) {
  return link->keepalive.silence >= link->terms.shorter_timeout / 3;
}

#endif
