/* Decides whether a small message may pass the large ones of its own priority that are ahead of it.
 * It may if it shares no key with any message that it would pass. Replies follow the same rule, by
 * the keys of their requests. */
#ifndef PSLITE_TRANSPORT_MESSAGE_PASSING_H
#define PSLITE_TRANSPORT_MESSAGE_PASSING_H

#include "transport/message/message_link.h"

/* Returns a new message's position, which is its key in the link's queue. A lower one is sent
 * first, and interrupts a message that has begun. */
int64_t passing_choose_position(struct link *link, const struct outgoing *message);

/* Whether a queued message has been allowed to pass. */
static inline bool passing_was_allowed(const struct outgoing *message) {
  return message->queued.key % 2 != 0;
}

/* Notes that `size` more bytes of a message have been sent. */
void passing_note_sent(struct link *link, const struct outgoing *message, size_t size);

#endif
