/* Accepts shm links. A connection is ungreeted until its hello arrives, and the sink does not
 * know of it before then. */
#ifndef PSLITE_VAN_SHM_LISTENER_H
#define PSLITE_VAN_SHM_LISTENER_H

#include "van/shm/shm.h"

/* Gives the endpoint an address and a listening socket. */
pslite_status shm_listener_open(struct shm_endpoint *endpoint, struct error *error);

/* Closes the listening socket, and the connections that wait on it. */
void shm_listener_close(struct shm_endpoint *endpoint);

/* Accepts a bounded number of connections. It may call the sink, and may free any ungreeted
 * link. */
void shm_listener_accept(struct shm_endpoint *endpoint);

/* Opens an ungreeted link if its hello has arrived, and tells the sink. It frees the link if the
 * hello is bad or late, or if the sink refuses the link. */
void shm_listener_read_hello(struct shm_link *link);

#endif
