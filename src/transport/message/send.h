/* Cuts a link's outgoing messages into frames, the most urgent first, as far as its credit goes. */
#ifndef PSLITE_TRANSPORT_MESSAGE_SEND_H
#define PSLITE_TRANSPORT_MESSAGE_SEND_H

#include "transport/message/message_link.h"

/* Queues a message on a link that is up, and sends what it can. The side's `sent` follows, perhaps
 * before this returns. */
void send_message(struct link *link, struct outgoing *message);

/* The same for a message that need not be held (see held.h). */
void send_enqueue(struct link *link, struct outgoing *message);

struct head_room {
  char *address;
  size_t size;
};

/* Returns room for the whole message in one head. Its address is NULL unless the message can be
 * sent at once. */
struct head_room send_reserve_whole(struct link *link, const struct outgoing *message);

/* Sends the message in that room. The side's `sent` does not follow. */
void send_whole(struct link *link, struct outgoing *message, struct head_room room);

/* Sends no more of a message that is not OUTGOING_SENT. Its bodies may still be exposed. */
void send_withdraw(struct link *link, struct outgoing *message);

/* Whether every message of the link has been handed to the van, whole or with its ABORT. */
bool send_is_idle(const struct link *link);

/* Sends all that can be sent, and flushes the van. */
void send_flush(struct link *link);

/* Takes the counts in a head of the peer's. Returns false, and breaks the link, if they are
 * impossible. */
bool send_take_counts(struct link *link, const struct wire_head *head);

/* After the van has stopped: ends every outgoing message. */
void send_abandon(struct link *link);

#endif
