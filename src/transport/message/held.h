/* Holds outgoing messages back while they wait for a GPU stream, together with the later requests
 * that must not pass them. */
#ifndef PSLITE_TRANSPORT_MESSAGE_HELD_H
#define PSLITE_TRANSPORT_MESSAGE_HELD_H

#include "transport/message/message_link.h"

static inline bool held_has_any(const struct link *link) {
  return !list_empty(&message_link_of(link)->held.messages);
}

/* Holds a new message and returns true, if it must wait. The message later goes to send_enqueue, or
 * to the side's `stream_failed`. */
bool held_try_hold(struct link *link, struct outgoing *message);

void held_remove(struct link *link, struct outgoing *message);

/* After the van has stopped: ends every held message. */
void held_abandon(struct link *link);

#endif
