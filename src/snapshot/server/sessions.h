/* Receives the commands of protocol.h on a server. A session is this server's part in one save or
 * load. Sessions run one after another on a thread that starts with the first of them. */
#ifndef PSLITE_SNAPSHOT_SERVER_SESSIONS_H
#define PSLITE_SNAPSHOT_SERVER_SESSIONS_H

#include "base/error.h"
#include "pslite/node.h"

/* Makes a server answer the commands from now on. Any thread may call, any number of times. */
pslite_status sessions_listen(pslite_node *node, struct error *error);

#endif
