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

/* Whether a link that is up may carry requests. It may not while an earlier link of its route is
 * still stopping, since that link could write an old push over a newer one. */
bool accept_may_serve(const struct link *link);

/* The link's client has said that it will send no more requests. */
void accept_finished(struct link *link);

/* A client cannot make a link again. The server gives that client up, unless the link is made while
 * its lane listens for a while. Call this without a lock. */
void accept_hear_doubt(struct transport *transport, const struct cut *doubt);

#endif
