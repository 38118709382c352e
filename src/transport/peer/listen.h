/* Opens a server's listeners: one on each lane, for each van that works on this host. */
#ifndef PSLITE_TRANSPORT_PEER_LISTEN_H
#define PSLITE_TRANSPORT_PEER_LISTEN_H

#include "transport/link/shared.h"

/* Call this before the lanes start. `*addresses` becomes the text by which clients find the
 * listeners (see van/addresses.h). The caller frees it, after a failure too. */
pslite_status listen_on_all_vans(struct transport *transport, char **addresses,
                                 struct error *error);

#endif
