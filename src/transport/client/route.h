/* A client's route, with the calls on it that have no link. Its lane's lock guards it. */
#ifndef PSLITE_TRANSPORT_CLIENT_ROUTE_H
#define PSLITE_TRANSPORT_CLIENT_ROUTE_H

#include "transport/peer/dial.h"

struct client_route {
  struct dialer dialer;
  struct list waiting;  /* calls in the state CALL_WAITING; call.c owns both lists */
  struct list unlinked; /* calls in the state CALL_UNLINKED */
};

static inline struct client_route *client_route_of(struct route *route) {
  return CONTAINER_OF(route, struct client_route, dialer.route);
}

#endif
