/* Numbers the pushes that a client may repeat, so that servers can apply each only once. Any thread
 * may call, under any lock. */
#ifndef PSLITE_TRANSPORT_CLIENT_SEQUENCE_H
#define PSLITE_TRANSPORT_CLIENT_SEQUENCE_H

#include "transport/link/shared.h"

struct sequence {
  uint64_t number; /* from 1 */
  struct list entry;
};

/* Gives `sequence` the client's next number. Returns the lowest number that is still open, which is
 * the wire's `settled`. */
uint64_t sequence_open(struct transport *transport, struct sequence *sequence);

/* Says that the push will not be repeated any more. */
void sequence_close(struct transport *transport, struct sequence *sequence);

#endif
