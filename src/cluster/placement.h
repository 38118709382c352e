/* The names by which nodes and snapshots refer to the built-in placements. */
#ifndef PSLITE_CLUSTER_PLACEMENT_H
#define PSLITE_CLUSTER_PLACEMENT_H

#include "pslite/worker.h"

/* Returns NULL for a program's own placement function, which cannot be compared between nodes. A
 * NULL placement is "hash". */
const char *placement_name(pslite_placement placement);

/* Returns NULL unless a built-in placement has that name. */
pslite_placement placement_named(const char *name);

#endif
