/* Decides which of this node's regions a peer has mapped.
 *
 * The peer may read a body long after its frame. A slot is therefore retired only after its
 * region has been freed, which the transport does not allow while a body in it is lent. When
 * live regions take every slot, bodies in other regions go through the transit slab. */
#ifndef PSLITE_VAN_SHM_LENDING_H
#define PSLITE_VAN_SHM_LENDING_H

#include "van/shm/shm.h"

/* The van's `can_send_from` operation. It gives the region a slot if it has none. */
bool shm_lending_offer(struct van_link *base, struct region *region);

/* Called on each tick. About once a second, it tells the peer to unmap the regions that this
 * node has freed. */
void shm_lending_sweep(struct shm_link *link, int64_t now);

#endif
