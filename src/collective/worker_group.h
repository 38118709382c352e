/* A worker's group: the state that its collective calls share. The node owns the group, and frees
 * it when the node ends. The fields are fixed once the group is open, unless marked. */
#ifndef PSLITE_COLLECTIVE_WORKER_GROUP_H
#define PSLITE_COLLECTIVE_WORKER_GROUP_H

#include "base/free_list.h"
#include "collective/collective.h"
#include "collective/worker_gpu_arena.h"
#include "collective/worker_host.h"
#include "node/node.h"
#include "reduce/loops.h"

struct failed_operation {
  uint64_t id;
  bool is_round;
  struct failure failure;
};

struct pslite_group {
  struct node_part part;
  pslite_node *node;
  pslite_worker_options options;
  const struct loops *loops;
  pslite_worker *by_piece; /* places keys with piece_shard */
  pslite_worker *by_host;  /* places keys with host_server_of; NULL unless host_sums_first */
  pslite_worker *by_rank;  /* takes a key's piece number for the rank of its server */
  /* These two are for rounds, and NULL in a group that keeps its servers. Their requests belong to
   * one shard map, and end with STATUS_MOVED when that is out of date. */
  pslite_worker *by_owner; /* places keys like `by_rank` */
  pslite_worker *by_key;   /* places keys as `options` says */
  int rank, worker_count;
  int server_count;   /* with which the job started */
  bool keeps_servers; /* it uses those servers alone, whatever the shard map is */
  uint64_t epoch;
  struct host_layout host;
  atomic_bool failed_to_open;

  atomic_uint_fast64_t collective_count; /* how many all-reduces and broadcasts have started */
  _Atomic int64_t gpu_resumes_at; /* after a refusal, no sum on GPUs is tried before this time */
  struct gpu_arena gpu_arena;     /* has its own lock */
  atomic_bool is_in_round;
  /* Only the thread that has set `is_in_round` may use these two. */
  uint64_t round_count;
  bool has_declared_placement;

  pthread_mutex_t lock; /* guards the rest, and the group's operations and subrequests */
  struct list queue;    /* the operations that have subrequests left to send */
  size_t in_flight;     /* how many subrequests have been created and have not ended */
  struct free_list free_subrequests;
  const struct shard_map
      *told_map; /* whose owners know the next two; NULL until the group is open */
  /* The latest all-reduce or broadcast that failed, and then the latest round that failed. A server
   * that joins, or replaces a lost one, is told of both. */
  struct failed_operation latest_failed[2];
};

/* Checks the arguments that every call on a group has. */
pslite_status group_check_call(const pslite_group *group, const void *arguments, double deadline,
                               pslite_callback callback, pslite_ticket **ticket,
                               struct error *error);

/* Checks, once, that the group places keys as the application's plain pushes and pulls do, because
 * rounds use the same keys. A group with the default placement may never run a round, so the check
 * is left to its first round. The call may block for an answer from the scheduler. */
pslite_status group_declare_placement(pslite_group *group, struct error *error);

/* Makes the id of a call from its number in the group. */
pslite_status group_make_id(const pslite_group *group, uint64_t number, uint64_t *id,
                            struct error *error);

/* Does what pslite_group_open does, but takes a reserved application too. A group that keeps its
 * servers runs no rounds, and opening it never blocks. */
pslite_status group_create(pslite_node *node, const pslite_worker_options *options,
                           bool keeps_servers, pslite_group **opened, struct error *error);

#endif
