/* What becomes of a call when shards get new owners. */
#ifndef PSLITE_TRANSPORT_CLIENT_ROUTING_H
#define PSLITE_TRANSPORT_CLIENT_ROUTING_H

#include "cluster/shard_map.h"

enum worker_routing {
  /* A key goes to the owner of its shard. If that server refuses the call, or gives up shards
   * before the call has left, the call is sent again by the new map, in order. With replicas the
   * same happens if the server dies or its link breaks, and a push is applied only once. */
  ROUTING_BY_KEY,
  /* The same, but a function gives the shard of a key. A call that a server may have seen is never
   * sent again: it fails with its server or its link. A server may leave such calls unanswered
   * while it keeps their shards, so they keep no order across a change of the map. */
  ROUTING_BY_SHARD,
  /* The issuer chooses the rank. A refused call goes there again, with the new epoch. */
  ROUTING_TO_RANK,
  /* The issuer chooses the rank by the map of one epoch. The call ends with STATUS_MOVED if it is
   * refused, or if that server has given up shards since and the call has not left or the server is
   * lost. The client has a map of a higher epoch by then. The call's fate says whether it may have
   * been applied. Such calls keep no order across a change of the map. */
  ROUTING_TO_OWNER
};

struct routing {
  enum worker_routing kind;
  /* For ROUTING_BY_SHARD: returns a number below `shard_count`. It runs on any thread, perhaps
   * under a lane's lock, and must always give the same result. */
  uint32_t (*find_shard)(void *context, uint64_t key, uint32_t shard_count);
  void *context;
  /* For ROUTING_BY_KEY: a push does no harm if it is applied twice, and so gets no sequence.
   * Servers must remember every push of a client that is later than its oldest open sequence. */
  bool is_idempotent;
  /* For ROUTING_TO_OWNER: keys are divided as for ROUTING_BY_KEY, by the map of the given epoch. */
  bool divides_by_key;
};

/* Whether the map, and not the issuer, chooses the server of a key. */
static inline bool routing_follows_map(const struct routing *routing) {
  return routing->kind <= ROUTING_BY_SHARD;
}

static inline uint32_t routing_find_server(const struct routing *routing,
                                           const struct shard_map *map, uint64_t key) {
  return UNLIKELY(routing->find_shard)
             ? map->servers[routing->find_shard(routing->context, key, map->shard_count)]
             : shard_map_server(map, key);
}

#endif
