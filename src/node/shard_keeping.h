/* Connects a server's keeper (see shards/keeper.h) to its node. It gives the keeper two threads and
 * a transport to the other servers, but only once the scheduler has sent a plan. */
#ifndef PSLITE_NODE_SHARD_KEEPING_H
#define PSLITE_NODE_SHARD_KEEPING_H

#include "node/node.h"
#include "shards/keeper.h"

/* Sets the node's `keeper`, after its `server`. `peer_config` is for the transport. */
pslite_status shard_keeping_create(pslite_node *node, const struct transport_config *peer_config,
                                   struct error *error);

/* For the control thread. */
void shard_keeping_take_plan(pslite_node *node, struct shard_plan *plan);

/* The steps of the node's end. They do nothing on a node without a keeper. The first follows
 * control_stop, and the others follow the closing, the stop and the destruction of the server's
 * transport. */
void shard_keeping_stop(pslite_node *node);
void shard_keeping_close(pslite_node *node);
void shard_keeping_stop_links(pslite_node *node);
void shard_keeping_destroy(pslite_node *node);

#endif
