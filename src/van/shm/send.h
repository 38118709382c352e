/* Writes frames into a link's outgoing ring.
 *
 * While both ends are busy, only the cache lines of the frames move between cores. No wake-up is
 * lost, because each end publishes its change and then loads the other's `asleep`, while `arm`
 * stores `asleep` and then looks for changes. All of these accesses are sequentially consistent. */
#ifndef PSLITE_VAN_SHM_SEND_H
#define PSLITE_VAN_SHM_SEND_H

#include "van/shm/shm.h"

/* The van's `reserve`, `send` and `flush` operations. */
void *shm_send_reserve(struct van_link *base, size_t head_size);
void shm_send_frame(struct van_link *base, size_t head_size, const struct span *body);
void shm_send_flush(struct van_link *base);

/* Whether the peer has read more of the ring since `reserve` found it full. */
bool shm_send_has_new_room(struct shm_link *link);

#endif
