/* A link's TCP connection: dialling, accepting, the hellos, and acting on the peer's notices. */
#ifndef PSLITE_VAN_FABRIC_CONNECTION_H
#define PSLITE_VAN_FABRIC_CONNECTION_H

#include "van/fabric/fabric.h"

/* The `connect` of van.h. */
pslite_status fabric_connection_start(struct van_endpoint *base, const struct van_address *address,
                                      void *owner, struct van_link **started, struct error *error);

/* Accepts a bounded number of connections, and tells the sink of each. If it cannot accept, it
 * stops watching the listener until fabric_connection_resume_accepting. */
void fabric_connection_accept(struct fabric_endpoint *endpoint);
void fabric_connection_resume_accepting(struct fabric_endpoint *endpoint);

/* Acts on what has happened on the link's socket. It calls no sink. */
void fabric_connection_serve(struct fabric_link *link);

#endif
