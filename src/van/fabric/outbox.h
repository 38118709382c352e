/* Appends frames to a link's stream, and posts the stream as messages. */
#ifndef PSLITE_VAN_FABRIC_OUTBOX_H
#define PSLITE_VAN_FABRIC_OUTBOX_H

#include "van/fabric/fabric.h"

/* The operations of van.h. */
void *fabric_outbox_reserve(struct van_link *base, size_t head_size);
void fabric_outbox_send(struct van_link *base, size_t head_size, const struct span *body);
void fabric_outbox_flush(struct van_link *base);

/* Posts as many messages as it can, and returns whether it posted any. */
bool fabric_outbox_post(struct fabric_link *link);

/* Whether a message is waiting to be posted. */
bool fabric_outbox_is_due(const struct fabric_link *link);

/* Takes the `consumed` of a message from the peer. */
void fabric_outbox_acknowledge(struct fabric_link *link, uint64_t consumed);

/* Has everything sent again that the peer has not consumed. */
void fabric_outbox_rewind(struct fabric_link *link);

#endif
