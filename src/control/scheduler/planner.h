/* Decides which servers own and follow each shard. The planner sends nothing and reads no clock:
 * moves.c tells it what the servers report, and publishes what it decides.
 *
 * Its aims are, in order: a replica for every shard; no shard on a draining server, and equal
 * shares for the others; and all the replicas of one owner on one server. An owner copies one batch
 * of shards at a time. There is one move at a time, which may have many givers. */
#ifndef PSLITE_CONTROL_SCHEDULER_PLANNER_H
#define PSLITE_CONTROL_SCHEDULER_PLANNER_H

#include "cluster/shard_plan.h"

#define ANY_SERVER (NO_SERVER - 1)

enum server_use {
  USE_NONE,    /* the rank is vacant, or its server is lost */
  USE_ACTIVE,  /* it may be given shards and replicas */
  USE_DRAINING /* it must give all of them away */
};

struct planner_server {
  /* The caller sets these three. */
  enum server_use use;
  bool is_paused; /* it must not be asked to copy or give a shard now */
  uint64_t host;  /* equal for the servers of one host */

  /* Every function below that changes something brings these up to date. */
  uint32_t followed;     /* how many shards it follows */
  uint32_t unreplicated; /* how many of its own shards have no complete follower */
  bool is_copying;       /* a follower of one of its shards is not complete */
  bool is_giving;        /* one of its shards has a target */

  /* The planner sets this when it removes a complete follower. The caller clears it. */
  bool has_lost_follower;

  /* The planner's working space. */
  uint32_t replica; /* the server that should follow its shards, or NO_SERVER */
  uint32_t votes;
  uint32_t load; /* how many owners have it as their `replica` */
  int64_t surplus;
};

/* The planner changes `map` and `plan` in place. It adds followers for the plan's next version, so
 * the caller must raise that version and publish the plan before it reports on them. */
struct planner {
  int replicas;
  struct shard_map *map;
  struct shard_plan *plan;
  uint32_t *targets;              /* by shard: the follower that will own it, or NO_SERVER */
  struct planner_server *servers; /* as many as the map has ranks */
};

/* These two return false when out of memory. Call planner_free even then. */
bool planner_init(struct planner *planner, uint32_t server_count, int replicas);
bool planner_grow(struct planner *planner, uint32_t server_count);
void planner_free(struct planner *planner);

/* For a caller that has changed the map or the plan itself. */
void planner_count(struct planner *planner);

/* Gives the shards of a job that has no values yet their replicas, which are complete at once. */
void planner_place_first_replicas(struct planner *planner);

/* Removes the followers that are no longer needed. Returns whether there were any. */
bool planner_tidy(struct planner *planner);

/* Begins the copies and the move that are due. Returns whether it has begun any. */
bool planner_advance(struct planner *planner);

/* These three return whether they have changed anything. They concern only the entries of
 * `owner`'s shards from plan `version` or earlier. `follower` may be ANY_SERVER. planner_withdraw
 * ends what `owner`, which may be ANY_SERVER, does for any aim but the first. */
bool planner_set_copied(struct planner *planner, uint32_t owner, uint64_t version);
bool planner_drop(struct planner *planner, uint32_t owner, uint32_t follower, uint64_t version);
bool planner_withdraw(struct planner *planner, uint32_t owner);

/* Both concern the copies that `owner` has been asked for in plan `version` or earlier, and has not
 * finished. They return whether there are any, and the second removes their followers. */
bool planner_is_asked(const struct planner *planner, uint32_t owner, uint64_t version);
bool planner_drop_incomplete(struct planner *planner, uint32_t owner, uint64_t version);

/* Ends the move: each target becomes the owner, in `epoch`. The givers must be sealed. */
void planner_hand_over(struct planner *planner, uint64_t epoch);

/* Removes a server from every shard that has another complete copy, and cancels the move. If a
 * shard gets a new owner, the map gets `epoch`. Returns whether the map or the plan has changed. */
bool planner_remove_server(struct planner *planner, uint32_t rank, uint64_t epoch);

bool planner_is_moving(const struct planner *planner);

/* Whether `server`, as owner or follower, holds a copy of one of `owner`'s shards. */
bool planner_holds_copy(const struct planner *planner, uint32_t server, uint32_t owner);

/* Whether `server` has the only complete copy of one of `owner`'s shards, besides the owner's. */
bool planner_holds_replica(const struct planner *planner, uint32_t server, uint32_t owner);

#endif
