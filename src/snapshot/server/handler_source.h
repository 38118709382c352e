/* What pslite_serve needs to know of the shard operations that pslite_serve_shards was given. */
#ifndef PSLITE_SNAPSHOT_SERVER_HANDLER_SOURCE_H
#define PSLITE_SNAPSHOT_SERVER_HANDLER_SOURCE_H

#include "base/error.h"
#include "transport/server/services.h"

/* Call it just before a program's handler is added. It chooses what the handler does when shards
 * move, and has any state that the handler holds already copied to the replicas. It refuses a
 * handler that the job cannot use. It may block. */
pslite_status handler_source_admit(pslite_node *node, const pslite_server_options *options,
                                   enum service_kind *kind, struct error *error);

#endif
