/* Tells a van where to put an incoming body. That is the body's final destination if the van can
 * reach it. Otherwise it is a chunk, from which the bytes are copied or given to the handler. */
#ifndef PSLITE_TRANSPORT_MESSAGE_LANDING_H
#define PSLITE_TRANSPORT_MESSAGE_LANDING_H

#include "transport/message/message_link.h"

/* The `place` and `landed` of the van's sink. */
bool landing_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                   struct van_landing *landing);
void landing_landed(void *owner, const struct van_landing *landed);

/* Gets a buffer for all of a message's values. The van can reach it, if the pool has room. */
pslite_status landing_get_buffer(struct link *link, struct incoming *message, struct buffer *buffer,
                                 struct error *error);

/* After the van has stopped: releases the link's landings. */
void landings_abandon(struct link *link);

/* Frees all but `keep` of the lane's unused chunks. */
void landing_trim(struct lane *lane, size_t keep);

#endif
