/* A call is a client's request to one server over one route. It ends exactly once: with its reply,
 * a cancel, its deadline, or the loss of its link. A call that has a routing may be sent again
 * before that, to other servers too (see reroute.h). */
#ifndef PSLITE_TRANSPORT_CLIENT_CALL_H
#define PSLITE_TRANSPORT_CLIENT_CALL_H

#include "transport/client/call_types.h"

/* ---- For the owner, from any thread ---- */

void call_issue(struct call *call);

/* For a request with nothing to send: only runs `done`, as if the server had answered. */
void call_skip(struct call *call);

/* Runs `task` under the lock of the call's lane, after the call's issue. */
void call_post(struct call *call, struct task *task);

/* From such a task: makes the call end soon, unless it has ended. */
void call_cancel(struct call *call);

/* ---- For this folder, under the lane's lock ---- */

/* Sends the call by its lane's map, or makes it wait, or fails it. It has reached its lane, and is
 * in no list. */
void call_dispatch(struct call *call);

/* Ends a call that a server has refused for its epoch, or prepares to send it again. */
void call_take_refusal(struct call *call);

/* Sends those of the route's waiting calls that can go now, and fails those that never will. */
void calls_send_waiting(struct client_route *route);

/* The side's `stream_failed`. */
void call_stream_failed(struct link *link, struct outgoing *message, pslite_status status,
                        const char *reason);

#endif
