/* Makes outgoing shm links: it connects, sends the hello, and waits for the welcome. */
#ifndef PSLITE_VAN_SHM_DIAL_H
#define PSLITE_VAN_SHM_DIAL_H

#include "van/shm/shm.h"

/* The van's `connect` operation. It does not call the sink. */
pslite_status shm_dial_start(struct van_endpoint *base, const struct van_address *address,
                             void *owner, struct van_link **made, struct error *error);

/* Takes an outgoing link that is not open yet as far as it can go. It tells the sink when the
 * link opens. */
void shm_dial_continue(struct shm_link *link);

#endif
