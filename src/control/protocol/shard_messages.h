/* Converts shard maps and plans to messages and back. Both are sent as runs of equal shards. */
#ifndef PSLITE_CONTROL_PROTOCOL_SHARD_MESSAGES_H
#define PSLITE_CONTROL_PROTOCOL_SHARD_MESSAGES_H

#include "base/error.h"
#include "cluster/shard_plan.h"
#include "control/protocol/codec.h"

/* These return NULL when out of memory. The caller frees a message with free(). The plan's message
 * has no `members_epoch` and no `sealed` yet. */
Ctl__ShardMap *shard_messages_write_map(const struct shard_map *map);
Ctl__ShardPlan *shard_messages_write_plan(const struct shard_plan *plan,
                                          const struct shard_map *map);

/* These return PSLITE_PROTOCOL for a message that does not fit a job with `server_count` ranks and
 * the shards of `known`. The caller frees the result. */
pslite_status shard_messages_read_map(const Ctl__ShardMap *message, const struct shard_map *known,
                                      uint32_t server_count, struct shard_map **result,
                                      struct error *error);

/* The plan gets `known` as its map, and is not sealed. A shard that has another owner there than in
 * the message gets no followers. */
pslite_status shard_messages_read_plan(const Ctl__ShardPlan *message, const struct shard_map *known,
                                       uint32_t server_count, struct shard_plan **result,
                                       struct error *error);

#endif
