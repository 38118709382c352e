/* A ticket is the handle of a request or a command that this node has issued. A ticket completes
 * exactly once. After that, the library no longer touches the buffers of the request. */
#ifndef PSLITE_TICKET_H
#define PSLITE_TICKET_H

#include "pslite/status.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pslite_ticket pslite_ticket;

/* Pass this as a number of seconds to wait without a time limit. */
#define PSLITE_FOREVER (-1.0)

/* A callback runs when its ticket completes. It runs on one of the library's threads, or on a
 * thread that is inside a wait or a test. No library lock is held. After a failure,
 * pslite_last_error() gives the message. `ticket` is valid during the call.
 *
 * A callback may issue requests. It may wait for a request only if it runs on the node's callback
 * thread (see PSLITE_CALLBACK_THREAD). */
typedef void (*pslite_callback)(void *context, pslite_ticket *ticket, pslite_status status);

/* Blocks until the ticket is complete and its callback has returned, and then returns the ticket's
 * status. If `seconds` pass first, the function returns PSLITE_PENDING and the request continues.
 * You may wait for a ticket more than once, and from several threads. */
PSLITE_API pslite_status pslite_wait(pslite_ticket *ticket, double seconds);

/* Does the same as pslite_wait with a time limit of 0. */
PSLITE_API pslite_status pslite_test(pslite_ticket *ticket);

/* Asks the library to complete the ticket soon. The ticket completes with PSLITE_CANCELLED, unless
 * its answer arrives first. The buffers belong to the library until the ticket is complete, so wait
 * for the ticket before you reuse them. */
PSLITE_API pslite_status pslite_cancel(pslite_ticket *ticket);

/* Gives up the caller's handle on the ticket. A request that is in flight continues. `ticket` may
 * be NULL. */
PSLITE_API void pslite_release(pslite_ticket *ticket);

#ifdef __cplusplus
}
#endif
#endif
