/* Brings a request from its first frame to the application's handler. These are the side's `begin`,
 * `may_choose_early`, `choose`, `chunk`, `arrived` and `abandoned`; see link/side.h. */
#ifndef PSLITE_TRANSPORT_SERVER_ARRIVAL_H
#define PSLITE_TRANSPORT_SERVER_ARRIVAL_H

#include "transport/server/served.h"

struct incoming *arrival_begin(struct link *link, const struct wire_message *wire);
bool arrival_may_choose_early(struct link *link, struct incoming *message);
void arrival_choose(struct link *link, struct incoming *message, enum view view);
void arrival_chunk(struct link *link, struct incoming *message, uint64_t offset, const void *bytes,
                   size_t size);
void arrival_complete(struct link *link, struct incoming *message);
void arrival_abandon(struct link *link, struct incoming *message);

/* Has the lane see soon whether its parked requests may go on. It needs the lane's lock. */
void arrival_review_parked(struct lane *lane);

/* ---- For the guard (see gate.h), without a lock ---- */

/* Gives the request to its handler. Returns false if the request has failed instead. */
bool arrival_run_handler(struct served *served);

/* Makes `served->incoming.view` last until the request ends. `reach` is that of the vans by which
 * the values may be sent on. */
pslite_status arrival_keep_view(struct served *served, unsigned reach, struct error *error);

/* Sends the held answers of one lane, which are linked by `hold.next`. */
void arrival_send_held(struct served *first);

#endif
