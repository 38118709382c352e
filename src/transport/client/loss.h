/* Decides what becomes of the calls whose link has broken, or whose server is lost. Every function
 * here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_CLIENT_LOSS_H
#define PSLITE_TRANSPORT_CLIENT_LOSS_H

#include "transport/client/call_types.h"

/* The link has stopped, so its calls end, become CALL_UNLINKED, or wait to be sent again. */
void calls_leave_link(struct link *link);

/* The route is up again, so its unlinked calls end with the failure of their link. */
void calls_end_unlinked(struct client_route *route);

/* Ends a call whose route has failed, unless a map that is about to come may give its keys to other
 * servers. The call then waits, and the lane reads the news again when that is due. */
void call_lose_route(struct call *call, pslite_status status, const char *reason);

/* The same for the route's waiting and unlinked calls. */
void calls_lose_route(struct client_route *route, pslite_status status, const char *reason);

#endif
