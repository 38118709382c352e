/* The receiver's read-only mappings of the peer's regions. A mapping lasts as long as its slot,
 * so a steady state causes no page faults.
 *
 * The sink may hold pointers into a mapping until the link is closed, whatever the peer does. A
 * retired region is therefore replaced with zero pages instead of being unmapped. Its window of
 * address space is used again for the next region of that size class. */
#ifndef PSLITE_VAN_SHM_VIEWS_H
#define PSLITE_VAN_SHM_VIEWS_H

#include "van/shm/shm.h"

/* Applies a SHM_PACKET_REGION or a SHM_PACKET_RETIRE. It closes `fd`, unless that is -1. */
void shm_views_update(struct shm_link *link, const struct shm_packet *packet, int fd);

/* Checks the place of a body, and returns its address in this process. Returns NULL if the link
 * broke. */
const char *shm_views_find(struct shm_link *link, const struct shm_body *body);

/* The van's `pin_body` operation. */
pslite_status shm_views_pin(struct van_link *base, const void *body, int device,
                            struct error *error);

/* Unmaps all of the peer's regions. */
void shm_views_unmap(struct shm_link *link);

#endif
