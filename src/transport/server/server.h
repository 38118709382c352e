/* A transport that accepts links from the job's workers and other servers, and runs a handler for
 * each of their requests (served.h). Any thread may call. */
#ifndef PSLITE_TRANSPORT_SERVER_SERVER_H
#define PSLITE_TRANSPORT_SERVER_SERVER_H

#include "transport/server/services.h"
#include "transport/transport.h"

/* The server listens from here on, on every van that it can open. */
pslite_status server_create(const struct transport_config *config, struct transport **created,
                            struct error *error);

/* The text by which clients find this server. It is valid as long as the transport. */
const char *server_addresses(struct transport *transport);

/* Breaks the links from a worker, which then makes new ones. The requests that were arriving over
 * them are abandoned soon. The caller must hold no lane's lock. */
void server_reset_links(struct transport *transport, int worker, const char *reason);

/* Whether every worker that has had a link to this server has finished or is lost. */
bool server_has_no_workers(struct transport *transport);

#endif
