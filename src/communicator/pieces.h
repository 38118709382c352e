/* Moves the blocks of a plan, one piece for each push.
 *
 * A piece that is copied lands in the output, and is answered at once. An operand is answered only
 * when its piece has been reduced and passed on. A sender has only a window of pieces in flight, so
 * few operands ever wait. Each sender goes through a block in order, so the block's first missing
 * piece can always be sent. */
#ifndef PSLITE_COMMUNICATOR_PIECES_H
#define PSLITE_COMMUNICATOR_PIECES_H

#include "communicator/exchange.h"

/* Makes the plan, unless there is one. Returns false if the exchange has failed. The caller is a
 * user. */
bool pieces_plan(struct exchange *exchange, int piece_shift);

/* Starts to send. Releases the lock for a while. */
void pieces_start(struct exchange *exchange);

/* The handler's `place`, `handle` and `abandon`, for a piece. They are called without the
 * lock. */
void *pieces_place(struct mailbox *mailbox, pslite_request *request);
void pieces_handle(struct mailbox *mailbox, pslite_request *request);
void pieces_abandon(struct mailbox *mailbox, pslite_request *request);

#endif
