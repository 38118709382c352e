/* A server's end of its routes. It admits the links of the job's own nodes, and no others. Every
 * function here needs the lane's lock, unless its comment says otherwise. */
#ifndef PSLITE_TRANSPORT_PEER_ACCEPT_H
#define PSLITE_TRANSPORT_PEER_ACCEPT_H

#include "base/hash_table.h"
#include "transport/message/message_link.h"
#include "transport/peer/route.h"

/* Each lane of a server begins with this. */
struct accepting_lane {
  struct lane lane;
  struct hash_table routes; /* of struct accepted_route *, made as their links greet */
  struct list ungreeted;    /* accepted links that have not greeted yet, the oldest first */
  size_t ungreeted_count;
};

/* Each link of a server begins with this. */
struct accepted_link {
  struct message_link base;
  struct list entry; /* among the lane's ungreeted links */
  int64_t accepted_at;
  int client_rank;      /* as handlers see it */
  bool brings_requests; /* it has been its route's link, and has neither retired nor ended */
  bool owes_move;       /* the route has moved to it, and the client has yet to be told */
  char from[HOST_CAPACITY + 16];
};

/* These two need no lock. */
void accept_init_lane(struct lane *lane);
void accept_clear_lane(struct lane *lane);

/* The side's `refresh`, `connected`, `greeted` and `ended`. */
void accept_refresh(struct lane *lane);
void accept_connected(struct link *link, const char *from);
void accept_greeted(struct link *link, const struct van_frame *frame);
void accept_ended(struct link *link);

/* Takes a client's MOVE (see probe.h). A failure breaks the link. */
void accept_move(struct link *link, uint32_t probe);

/* Whether a link that is up may carry requests. Only its route's link may, and not while an earlier
 * one is still stopping, since that link could write an old push over a newer one. */
bool accept_may_serve(const struct link *link);

/* Sends the MOVE that is due on a link that may serve. Returns false if the van is full. */
bool accept_send_notice(struct link *link);

/* The link's client has said that it will send no more requests. */
void accept_finished(struct link *link);

/* A client cannot make a link again. The server gives that client up, unless the link is made while
 * its lane listens for a while. Call this without a lock. */
void accept_hear_doubt(struct transport *transport, const struct peer *client,
                       const struct cut *doubt);

#endif
