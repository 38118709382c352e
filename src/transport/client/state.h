/* What a client adds to a transport. Only this folder uses it. */
#ifndef PSLITE_TRANSPORT_CLIENT_STATE_H
#define PSLITE_TRANSPORT_CLIENT_STATE_H

#include "transport/client/client.h"

struct client_transport {
  struct transport transport;
  struct client_view view;
  bool has_replicas; /* is fixed by transport_start */

  pthread_mutex_t lock; /* guards these, and changes of the view; it is taken after a lane's lock */
  size_t starting_routes;
  struct failure start_failure;

  struct spinlock sequences_lock; /* guards the rest, which sequence.c owns */
  uint64_t latest_sequence;
  struct list open_sequences;
};

struct client_lane {
  struct lane lane;
  struct free_list replies; /* reply.c owns this */
  /* By which the lane sends calls. It is written under the transport's lock too. */
  const struct shard_map *map;
  uint64_t latest_stamp;
  size_t awaited_calls; /* on the links of held routes; the next map waits for them */
  struct list moved;    /* calls in the state CALL_MOVED */
  struct timer check;   /* has the lane read the news */
};

/* How soon a lane looks again for a change that the cluster does not announce. */
#define CLIENT_CHECK_INTERVAL (20 * MILLISECOND)

static inline struct client_lane *client_lane_of(struct lane *lane) {
  return CONTAINER_OF(lane, struct client_lane, lane);
}

static inline void client_lane_check_later(struct client_lane *lane) {
  if (!timer_is_set(&lane->check))
    loop_set_timer(&lane->lane.loop, &lane->check, clock_now() + CLIENT_CHECK_INTERVAL);
}

static inline struct client_transport *client_of(struct transport *transport) {
  return CONTAINER_OF(transport, struct client_transport, transport);
}

#endif
