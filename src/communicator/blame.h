/* Finds the member that is at fault when an operation times out. The member for which an exchange
 * waits may itself be waiting for another. So shortly before the deadline, the exchange asks every
 * member for whom it waits, and follows the answers. A member that doesn't answer is at fault. */
#ifndef PSLITE_COMMUNICATOR_BLAME_H
#define PSLITE_COMMUNICATOR_BLAME_H

#include "communicator/state.h"

/* Returns how long before its deadline the exchange asks. No lock is needed. */
static inline int64_t blame_lead_time(const struct exchange *exchange) {
  return clock_earlier(exchange->timeout / 4, SECOND);
}

void blame_ask_members(struct exchange *exchange);

/* Returns this node's answer: the rank of a worker, or -1. */
int32_t blame_find_awaited_worker(struct mailbox *mailbox);

/* Writes the message for the exchange's timeout. `delay` is how late its alarm has rung. */
void blame_explain(const struct exchange *exchange, int64_t delay, struct error *error);

#endif
