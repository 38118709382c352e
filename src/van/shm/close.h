/* Frees shm links.
 *
 * Stopping and closing are separate steps. Stopping (link.h) sets a flag in shared memory, and
 * the stopped end may still be reading the bodies that it was lent. Closing shuts down the
 * sending half of the socket, which tells the peer that this end reads its memory no more. */
#ifndef PSLITE_VAN_SHM_CLOSE_H
#define PSLITE_VAN_SHM_CLOSE_H

#include "van/shm/shm.h"

/* Frees a link in any state, without waiting for the peer and without calling the sink. */
void shm_close_now(struct shm_link *link);

/* The van's `close` operation. */
bool shm_close_link(struct van_link *base);

#endif
