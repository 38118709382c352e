/* What a round has to do with other servers: it finds the shards that have applied a round already,
 * and sends followers what the round has changed. The caller holds the lock of the rounds. */
#ifndef PSLITE_COLLECTIVE_SERVER_ROUND_REPLICAS_H
#define PSLITE_COLLECTIVE_SERVER_ROUND_REPLICAS_H

#include "collective/server.h"

/* Zeroed at first, except for `server`. */
struct round_replicas {
  struct summing_server *server;
  struct mapped_array is_applied; /* for each shard */
  struct mapped_array records;
  struct selection keys[MAX_SERVER_THREADS]; /* borrows the runs of each store's `round_keys` */
};

enum applied_shards { APPLIED_TO_NONE, APPLIED_TO_SOME, APPLIED_TO_ALL };

/* Finds which of this server's shards have applied the round, here or on an earlier owner. */
pslite_status replicas_find_applied(struct round_replicas *replicas, uint64_t id,
                                    enum applied_shards *applied, struct error *error);

/* The caller of the next three also holds the locks of the first `store_count` stores. */

/* Takes those shards out of the open round, after replicas_find_applied has found some. */
void replicas_leave_out_applied(struct round_replicas *replicas, uint64_t id, size_t store_count);

/* Notes the keys of the open round, and makes room for their records. Only followers need this. */
pslite_status replicas_prepare(struct round_replicas *replicas, size_t store_count,
                               struct error *error);

/* Sends the records of the noted keys. If `count` is not NULL, it marks every shard as having
 * applied the latest round of that count. Call it between keeper_begin_change and
 * keeper_end_change. */
void replicas_commit(struct round_replicas *replicas, const struct round_count *count,
                     bool has_followers);

void replicas_free(struct round_replicas *replicas);

#endif
