/* Reads frames from a link's incoming ring, checks them, and gives them to the sink. Only `poll`
 * delivers frames. */
#ifndef PSLITE_VAN_SHM_RECEIVE_H
#define PSLITE_VAN_SHM_RECEIVE_H

#include "van/shm/shm.h"

/* Delivers the frames that have arrived and start before the position `end`, but at most one
 * full ring. */
void shm_receive_until(struct shm_link *link, uint64_t end);

/* Does the link's share of one poll: it notes new room for sending, and delivers a bounded
 * number of frames. */
void shm_receive_turn(struct shm_link *link);

/* The loads are sequentially consistent, because `arm` calls this after it has set `asleep`. */
static inline bool shm_receive_has_frame(struct shm_link *link) {
  uint64_t header = atomic_load(shm_header_at(link->in.ring, link->in.position));
  return (uint32_t)header == shm_stamp(link->in.position);
}

#endif
