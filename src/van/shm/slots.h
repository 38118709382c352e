/* The sender's table of the regions that the peer has mapped. A frame names its body by a slot
 * of this table and an offset. Slot 0 is always the endpoint's transit slab. */
#ifndef PSLITE_VAN_SHM_SLOTS_H
#define PSLITE_VAN_SHM_SLOTS_H

#include "van/shm/shm.h"

/* Tells the peer that the slot now stands for `region`, or for nothing if that is NULL. Returns
 * 0 or an errno value. */
int shm_slots_announce(struct shm_link *link, unsigned index, const struct region *region);

/* Announces the transit slab, in the state SHM_TRANSIT_OWED. Returns false if it has not been
 * sent. */
bool shm_slots_pass_transit(struct shm_link *link);

/* Describes a body that lies in the transit slab or in a slot's region. Returns false if it lies
 * elsewhere. */
bool shm_slots_locate(struct shm_link *link, const struct span *span, struct shm_body *body);

/* Finds the slot of the region with that id, or a free slot if `region` is 0. It looks only at
 * slots that have been used before. */
static inline bool shm_slots_find(struct shm_slots *slots, uint64_t region, unsigned *index) {
  if (slots->last != SHM_TRANSIT_SLOT && slots->entries[slots->last].region == region) {
    *index = slots->last;
    return true;
  }
  for (unsigned i = SHM_TRANSIT_SLOT + 1; i < slots->used; i++)
    if (slots->entries[i].region == region) {
      *index = slots->last = i;
      return true;
    }
  return false;
}

#endif
