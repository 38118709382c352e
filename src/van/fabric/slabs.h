/* Gives an endpoint everything that is pinned: its slots, its transit slab and its queues. */
#ifndef PSLITE_VAN_FABRIC_SLABS_H
#define PSLITE_VAN_FABRIC_SLABS_H

#include "van/fabric/fabric.h"

/* Divides what the node may pin among the van's endpoints. Call it once, when the van opens. */
void fabric_slabs_share_budget(struct fabric_van *van);

/* Makes them smaller until they fit, and logs that as a step down. It may block briefly. Call
 * fabric_slabs_release afterwards, even after a failure. */
pslite_status fabric_slabs_make(struct fabric_endpoint *endpoint, size_t link_count,
                                struct error *error);
void fabric_slabs_release(struct fabric_endpoint *endpoint);

#endif
