/* Listens, connects and accepts through librdmacm. The queue pairs belong to the van's own
 * device context, so this file changes their states, which the library would otherwise do.
 * Nothing here calls the sink. */
#ifndef PSLITE_VAN_VERBS_CONNECTION_H
#define PSLITE_VAN_VERBS_CONNECTION_H

#include "van/verbs/rdma.h"

/* Listens on each address of the device, and writes the endpoint's `address`. Port 0 means any
 * port. */
pslite_status rdma_connection_listen(struct rdma_endpoint *endpoint, int port, struct error *error);

/* The van's `connect` operation. */
pslite_status rdma_connection_start(struct van_endpoint *base, const struct van_address *address,
                                    void *owner, struct van_link **started, struct error *error);

/* Handles a bounded number of librdmacm's events. */
void rdma_connection_read_events(struct rdma_endpoint *endpoint);

#endif
