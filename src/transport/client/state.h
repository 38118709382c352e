/* What a client adds to a transport. Only this folder uses it. */
#ifndef PSLITE_TRANSPORT_CLIENT_STATE_H
#define PSLITE_TRANSPORT_CLIENT_STATE_H

#include "transport/client/client.h"

struct client_transport {
  struct transport transport;
  struct client_view view;

  pthread_mutex_t lock; /* guards these, and changes of the view; it is taken after a lane's lock */
  size_t starting_routes;
  struct failure start_failure;

  struct spinlock sequences_lock; /* guards the rest, which sequence.c owns */
  uint64_t latest_sequence;
  struct list open_sequences;
};

static inline struct client_transport *client_of(struct transport *transport) {
  return CONTAINER_OF(transport, struct client_transport, transport);
}

#endif
