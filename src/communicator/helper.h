/* The mailbox's own thread. It does the work that no request prompts: it keeps the timeouts, copies
 * large blocks from a member to itself, starts the exchanges that have waited for their turn, and
 * runs the callbacks that must not run inside a public call. */
#ifndef PSLITE_COMMUNICATOR_HELPER_H
#define PSLITE_COMMUNICATOR_HELPER_H

#include "communicator/state.h"

/* The thread's function, whose argument is the mailbox. It returns when the mailbox `is_stopping`
 * and no work is left. */
void *helper_run(void *context);

#endif
