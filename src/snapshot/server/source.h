/* Offers a source (see shards/source.h) to the node's snapshots, moves and replicas. */
#ifndef PSLITE_SNAPSHOT_SERVER_SOURCE_H
#define PSLITE_SNAPSHOT_SERVER_SOURCE_H

#include "shards/source.h"

/* Adds a source for the life of the node. No operation runs any more by the time that the functions
 * of pslite_at_end are called. Any thread may call, with any lock held. */
pslite_status sources_add(pslite_node *node, struct source *source, struct error *error);

/* Without a maker, a load refuses a table that has not been declared. */
pslite_status sources_set_table_maker(pslite_node *node, table_maker make, void *context,
                                      struct error *error);

#endif
