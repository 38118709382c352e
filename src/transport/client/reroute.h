/* Moves a client from one shard map to the next, and keeps the calls to each key in order.
 *
 * A key's calls take the same lane whichever server owns it, so each lane changes its map alone:
 * 1. It holds the routes to the servers that have given up shards, or that have refused a call.
 *    Calls that have a routing wait there, and those that have not begun to leave are taken back.
 * 2. It waits until the calls that may need another route, or must keep their order, have left
 * those routes' links. A server answers or refuses them, or they come back because the link has
 * broken.
 * 3. It takes the new map, and sends the waiting calls by it, in the order of their issue. From
 * then on it does the same with any call that was divided by an earlier map, as soon as that
 * arrives. When every lane has the map, it becomes the client's view, by which issuers divide new
 * requests. Those therefore cannot overtake an earlier call. */
#ifndef PSLITE_TRANSPORT_CLIENT_REROUTE_H
#define PSLITE_TRANSPORT_CLIENT_REROUTE_H

#include "transport/client/state.h"

/* Gives the client its first map, before its lanes run. */
void reroute_start(struct client_transport *client, const struct shard_map *map);

/* Under the lane's lock, after its routes have read the cluster: takes the steps that are possible.
 */
void reroute_refresh(struct client_lane *lane);

#endif
