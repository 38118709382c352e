/* Moves a call from state to state, and ends it. Every function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_CLIENT_PROGRESS_H
#define PSLITE_TRANSPORT_CLIENT_PROGRESS_H

#include "transport/client/call_types.h"

/* Changes the state of a call that has reached its lane, and keeps the lists of calls in step. */
void call_move(struct call *call, enum call_state state);

/* Records the call's first failure. Its message names the operation and the server. */
COLD void call_fail(struct call *call, pslite_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* The same for a call that has a `stop_status`. */
void call_fail_as_stopped(struct call *call);

void call_end(struct call *call);

/* These two end the call with a failure, in place of any earlier one. */
void call_end_with(struct call *call, pslite_status status, const char *reason);
void call_end_as_stopped(struct call *call);

/* Ends the call with STATUS_MOVED, or makes it CALL_MOVED if the client has no newer map yet. */
void call_end_as_moved(struct call *call);

/* Sets the fate of a call that leaves its link without a reply. */
void call_note_fate(struct call *call);

/* Sets the call's timer to its deadline, in place of any other time. */
void call_reset_timer(struct call *call);

/* Makes a call that has left its link CALL_WAITING again, as if it had never been sent. A push that
 * may have been applied will say that it is a repeat. */
void call_take_back(struct call *call);

/* Puts the route's waiting calls in the order of their issue. */
void calls_sort_waiting(struct client_route *route);

#endif
