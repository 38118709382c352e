/* A ticket stands for a request or a command that this node has issued. It completes exactly once;
 * from then on the library doesn't touch the buffers that were given with it. */
#ifndef PSLITE_TICKET_H
#define PSLITE_TICKET_H

#include "pslite/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pslite_ticket pslite_ticket;

#define PSLITE_FOREVER (-1.0)

/* Runs at completion, with no library lock held: on a thread of the library's, or on one that is
 * inside a wait or a test. On failure pslite_last_error() has the message. `ticket` is valid during
 * the call. It may issue requests; it may wait only on the node's callback thread (see
 * PSLITE_CALLBACK_THREAD). */
typedef void (*pslite_callback)(void *context, pslite_ticket *ticket, pslite_status status);

/* Returns the ticket's status once it is complete and its callback has returned, or PSLITE_PENDING
 * after `seconds`, which changes nothing. May be repeated, and called by several threads. */
PSLITE_API pslite_status pslite_wait(pslite_ticket *ticket, double seconds);

/* A wait of no time. */
PSLITE_API pslite_status pslite_test(pslite_ticket *ticket);

/* Asks for the ticket to complete soon: with PSLITE_CANCELLED, unless its answer comes first. The
 * buffers are the library's until it has. */
PSLITE_API pslite_status pslite_cancel(pslite_ticket *ticket);

/* Gives up the handle. A request in flight goes on. NULL is allowed. */
PSLITE_API void pslite_release(pslite_ticket *ticket);

#ifdef __cplusplus
}
#endif
#endif
