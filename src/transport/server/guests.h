/* Tells a server's handlers that a guest has gone, after the last of the guest's requests has been
 * handled. A handler can then free what it keeps for the guest, and nothing comes afterwards that
 * would make it keep more. */
#ifndef PSLITE_TRANSPORT_SERVER_GUESTS_H
#define PSLITE_TRANSPORT_SERVER_GUESTS_H

#include "transport/server/services.h"

/* The second frees the notices that the node's end has overtaken. */
void guests_init(struct transport *transport);
void guests_clear(struct transport *transport);

/* Call it for a guest that the cluster has just recorded as gone. It may run under the cluster's
 * lock. Returns false when out of memory. */
bool guests_report_gone(struct transport *transport, int rank, pslite_peer_state state);

#endif
