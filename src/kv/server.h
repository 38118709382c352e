/* What the library's own handlers may do beyond the public calls of a server. */
#ifndef PSLITE_KV_SERVER_H
#define PSLITE_KV_SERVER_H

#include "base/error.h"
#include "pslite/server.h"
#include "transport/server/services.h"

/* Does what pslite_serve does, but takes a reserved application too. */
pslite_status handler_add(pslite_node *node, const pslite_server_options *options,
                          struct error *error);

/* The same for a handler that is not SERVICE_BY_RANK. */
pslite_status handler_add_sharded(pslite_node *node, const pslite_server_options *options,
                                  struct service_sharding sharding, struct error *error);

/* Does what pslite_reject_as does, but `answer` may be any failure. `call` names the caller
 * in a message about a request that has been answered already. */
pslite_status request_reject(pslite_request *request, pslite_status answer, const char *message,
                             const char *call, struct error *error);

#endif
