/* Stops a link, so that no READ writes its landings or reads its bodies any more.
 *
 * A link stops at once if it has no READ in flight and the peer has consumed all its bodies.
 * Otherwise it waits for its own READs, and for the peer's NOTICE_DONE. A peer that is frozen or
 * dead never helps, and then libfabric has only one fence: closing the queues that all links share.
 * So the endpoint renews its queues. It asks the other peers to pause, opens new queues, closes the
 * old ones, and tells those peers the new address. Their links then send and read again whatever
 * was in flight, and the transport notices nothing. */
#ifndef PSLITE_VAN_FABRIC_FENCE_H
#define PSLITE_VAN_FABRIC_FENCE_H

#include "van/fabric/fabric.h"

/* The `stop` and `close` of van.h. */
bool fabric_fence_stop(struct van_link *base);
bool fabric_fence_close(struct van_link *base);

/* Takes the next steps of a link that has a fault, or whose peer is renewing. It may call the
 * sink's `stopped`. Returns whether the link's state changed. Sets `*is_waiting` if it must be
 * called again although nothing arrives for this link. */
bool fabric_fence_advance(struct fabric_link *link, bool *is_waiting);

/* Begins or finishes a renewal if one is due. Returns whether it renewed the queues. */
bool fabric_fence_renew_if_due(struct fabric_endpoint *endpoint);

#endif
