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

#endif
