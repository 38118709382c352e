/* What the scheduler tells the servers beyond the shard map, and what they answer.
 *
 * A shard has one owner, which serves its requests. It may also have followers, to which the owner
 * sends every change before it answers. A replica is a follower that stays. A shard moves when one
 * of its followers becomes its owner. */
#ifndef PSLITE_CLUSTER_SHARD_PLAN_H
#define PSLITE_CLUSTER_SHARD_PLAN_H

#include "cluster/shard_map.h"

#define MAX_FOLLOWERS 2 /* a replica, and the server to which the shard or its replica moves */
#define NO_SERVER UINT32_MAX

struct follower {
  uint32_t server;  /* NO_SERVER if the entry is unused */
  bool is_complete; /* it has the whole shard. Otherwise the owner must copy the shard to it. */
  uint64_t since;   /* the version of the plan that added it */
};

/* A plan never changes once it is in use. It is one allocation, which its holder frees with free().
 */
struct shard_plan {
  uint64_t version; /* rises with each plan */
  /* The map that goes with the plan. It belongs to the cluster, and outlives the plan. */
  const struct shard_map *map;
  /* This server is about to give shards away. Until a later plan says otherwise, it serves no
   * request. It sends REPORT_SEALED when its followers have all its changes. */
  bool is_sealed;
  struct follower followers[][MAX_FOLLOWERS]; /* by shard */
};

enum shard_report_kind {
  /* Every follower that plan `version` added to this server's shards is complete. */
  REPORT_COPIED,
  REPORT_SEALED, /* as plan `version` asked. It counts only until the next plan. */
  /* `follower` has missed a change, as `text` explains. The owner holds its answers back until a
   * plan no longer has any of that follower's entries from plan `version` or earlier. */
  REPORT_FOLLOWER_FAILED,
  /* This server cannot copy or seal as plan `version` asks, and `text` says why. Trying again will
   * not help. `follower` is the server that cannot take the shards, or NO_SERVER. */
  REPORT_REFUSED,
  /* This server's shards have changed in a way that their followers cannot repeat, such as a load.
   * All their entries from plan `version` or earlier must be removed, or added anew. */
  REPORT_CHANGED,
  /* A load, or an accepted loss, may have removed the cause of this server's earlier refusals. */
  REPORT_RECOVERED
};

/* A server repeats its reports to a restarted scheduler, so any report may come twice or late. */
struct shard_report {
  enum shard_report_kind kind;
  uint64_t version;
  uint32_t follower;
  const char *text;
};

#endif
