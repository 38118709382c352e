/* Takes the replies to a client's calls. A reply is checked against what its call expects before
 * any of it is written to the caller's memory. Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_CLIENT_REPLY_H
#define PSLITE_TRANSPORT_CLIENT_REPLY_H

#include "transport/link/link.h"

/* The side's `begin`, `choose`, `arrived`, `abandoned` and `clear_lane`. */
struct incoming *reply_begin(struct link *link, const struct wire_message *wire);
void reply_choose(struct link *link, struct incoming *message, enum view view);
void reply_arrived(struct link *link, struct incoming *message);
void reply_recycle(struct link *link, struct incoming *message);
void reply_clear_lane(struct lane *lane);

/* Takes a WIRE_DONE. */
void reply_done(struct link *link, uint32_t id);

#endif
