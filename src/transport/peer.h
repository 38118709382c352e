/* The transport's own structs: the transport, its peers, and the routes to them. */
#ifndef PSLITE_TRANSPORT_PEER_H
#define PSLITE_TRANSPORT_PEER_H

#include "base/error.h"
#include "pslite/server.h"
#include "transport/lane.h"
#include "transport/message.h"
#include "transport/transport.h"

struct frame;
struct link;

/* The current holder of a rank. The transport's `peers_lock` guards what isn't marked. */
struct peer {
  int rank; /* fixed */
  uint32_t incarnation;
  bool lost;
  bool finished;
  bool same_machine;
  bool in_process;       /* as of its latest link */
  atomic_bool ipc_fails; /* not under the lock */
  char host[HOST_CAPACITY];
  char *loss;      /* the message for the latest loss of this rank, or NULL */
  char *addresses; /* of a server */
  const char *van;
  unsigned extra_links; /* of a worker: beyond one, how many it makes to a lane at most */
  /* A chain. A worker's is fixed at the start, and a server's grows as the routes greet it. */
  struct route *routes;
  unsigned route_count;
};

static inline void peer_succeed(struct peer *peer, uint32_t incarnation) {
  peer->incarnation = incarnation;
  peer->lost = false;
  peer->finished = false;
  peer->van = NULL;
}

enum route_state {
  ROUTE_DOWN, /* a link is being made, or awaited */
  ROUTE_UP,
  ROUTE_LOST,
  ROUTE_DONE /* the worker has finished, or the transport is closed */
};

/* One of the ways between a worker and a server, which outlives the links that serve it. */
struct route {
  struct lane *lane;
  struct peer *peer;
  unsigned index;
  struct route *next;
  struct list entry; /* in the lane's */
  enum route_state state;
  uint32_t incarnation; /* of the peer */
  uint32_t attempt;
  struct link *link;
  struct timer timer;
  int64_t down_since;

  /* A server's, under the transport's `peers_lock`: the worker's doubt, until the lane reads it. */
  char *doubt;
  uint32_t doubted_attempt;
  char *doubt_read; /* the lane's, while `timer` runs for it */

  /* A worker's. */
  uint32_t good_attempt; /* the latest that made a link */
  unsigned van;
  bool van_is_chosen;
  bool is_awaited; /* by transport_linked */
  unsigned failures;
  char *passed_over;  /* why the vans before `van` were, a line each */
  bool must_warn;     /* of that */
  struct list parked; /* calls that wait for the link, or for a handler */
  struct list doomed; /* calls of a broken link, until it is known whether the server lives */
};

/* What a message's owner can get without a copy, when it chooses where the values go. */
enum offer { OFFER_NONE, OFFER_INLINE, OFFER_BODY };

/* What a worker and a server do differently. All run under the lane's lock; those that may release
 * it, to call the application, run only on the driver. A failure breaks the link. */
struct side {
  enum wire_type incoming_type;
  void (*greet)(struct link *link, const struct van_frame *frame);
  /* DONE, OPEN or LAST has arrived. */
  void (*notice)(struct link *link, const struct frame *frame);
  /* Returns a message with `index` set, or NULL. */
  struct incoming *(*begin)(struct link *link, const struct wire_message *wire);
  /* Whether `choose` may run while earlier messages are still arriving. */
  bool (*may_run_ahead)(struct link *link, struct incoming *message);
  /* The index is whole: sets the destination. Also asked to leave TO_VIEW, with OFFER_NONE. */
  void (*choose)(struct link *link, struct incoming *message, enum offer offer);
  void (*chunk)(struct link *link, struct incoming *message, uint64_t offset, const void *bytes,
                size_t size);
  /* One of these two ends each incoming message. */
  void (*arrived)(struct link *link, struct incoming *message);
  void (*abandoned)(struct link *link, struct incoming *message);
  /* The link has done with an outgoing message, which is sent or never will be. */
  void (*sent)(struct link *link, struct outgoing *message);
  /* A message that waited at a gate can't be sent; this thread's message says why. */
  void (*refused)(struct link *link, struct outgoing *message, pslite_status status);
  /* The link is stopped, and holds no message any more. */
  void (*ended)(struct link *link);
  /* Brings a route in line with its peer and the transport. */
  void (*refresh)(struct route *route);
  /* Frees an entry of the lane's `made`, as the lane is destroyed. */
  void (*free_spare)(struct lane *lane, struct list *entry);
};

extern const struct side worker_side, server_side;

/* One application's handler. */
struct service {
  pslite_server_options options; /* without `type` */
  struct wire_open open;         /* announces it to the workers */
};

struct transport {
  struct transport_config config;
  const struct side *side;
  struct lane *lanes;
  unsigned lane_count;
  struct peer *peers;
  int peer_count;
  char *addresses;
  struct machine_id machine;

  /* Fixed by transport_start. */
  int rank;
  uint32_t incarnation;
  uint8_t secret[WIRE_SECRET_SIZE];

  atomic_uint reach;         /* of all the vans that links have risen on */
  atomic_size_t extra_links; /* the sum of the peers' */
  atomic_bool scheduler_lost;
  atomic_bool finishing;
  atomic_bool closing;
  atomic_uint staging_told; /* a bit for each enum staging_cause */

  /* A server's handlers. Entries are fixed once `service_count` covers them. */
  struct service *services[WIRE_MAX_APPS];
  atomic_uint service_count;

  pthread_mutex_t peers_lock; /* taken after a lane's lock, and before none */
  size_t awaited_routes;
  struct failure start_failure;
};

/* "server 1 at 192.0.2.7". */
struct peer_name {
  char text[HOST_CAPACITY + 32];
};
struct peer_name peer_name(struct transport *transport, const struct peer *peer);

static inline unsigned transport_peer_role(const struct transport *transport) {
  return transport->config.role == PSLITE_WORKER ? PSLITE_SERVER : PSLITE_WORKER;
}

/* Has every lane call routes_read_news. */
void transport_spread_news(struct transport *transport);
void routes_read_news(struct lane *lane);

/* Under the lane's lock: gives up the peer that `route` leads to, and says why. */
void route_lose_peer(struct route *route, const char *reason);

/* Sets this thread's message to that of the peer's loss. */
void peer_explain_loss(struct transport *transport, const struct peer *peer);

/* ---- addresses.c ---- */

/* Opens a server's listeners, and writes `transport->addresses`. */
pslite_status addresses_listen(struct transport *transport, struct error *error);

/* How many lanes a server has; 0 if its addresses are malformed. */
unsigned old_lane_count(const char *addresses);

/* Writes the vans that a server offers, as "shm, tcp". */
void addresses_list_vans(const char *addresses, char *names, size_t capacity);

/* Copies the address of a server's lane on a van. False if it has none. */
bool old_find(const char *addresses, const char *van, unsigned lane,
              char address[VAN_ADDRESS_CAPACITY]);

/* Gives the address of a van with ports the host by which this node knows the server. */
void addresses_relocate(char address[VAN_ADDRESS_CAPACITY], const char *host);

/* ---- greeting.c ---- */

/* Both return false if the link is broken. The second signs `greeting`. */
bool greeting_send_frame(struct link *link, const void *head, size_t size);
bool greeting_send(struct link *link, enum wire_type type, struct wire_greeting *greeting);

/* Copies a greeting of `type` out of `frame`. Returns what is wrong with it, or NULL. */
const char *greeting_read(struct link *link, const struct van_frame *frame, enum wire_type type,
                          struct wire_greeting *greeting);

/* ---- dial.c: a worker's routes ---- */

pslite_status dial_start(struct transport *transport, struct error *error);
void dial_connected(struct link *link);
void dial_greet(struct link *link, const struct van_frame *frame);
void dial_ended(struct link *link);
void dial_refresh(struct route *route);

/* ---- call.c ---- */

/* Sends the parked calls that can go now, and fails those that never will. */
void calls_unpark(struct route *route);

/* Fails a list of calls with this thread's message, or with their own if `status` is OK. */
void calls_fail(struct list *calls, pslite_status status);

/* ---- accept.c: a server's ---- */

void accept_stranger(struct link *link);
void accept_greet(struct link *link, const struct van_frame *frame);
void accept_notice(struct link *link, const struct frame *frame);
void accept_ended(struct link *link);
void accept_refresh(struct route *route);

#endif
