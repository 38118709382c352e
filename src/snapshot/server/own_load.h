/* A load that one server does alone, on the caller's thread. */
#ifndef PSLITE_SNAPSHOT_SERVER_OWN_LOAD_H
#define PSLITE_SNAPSHOT_SERVER_OWN_LOAD_H

#include "base/error.h"
#include "pslite/snapshot.h"

/* Does what pslite_load_own_shards does. With `adds_tables`, it loads every table too. */
pslite_status own_load(pslite_node *node, const pslite_snapshot_options *given, bool adds_tables,
                       struct error *error);

#endif
