/* A ready-made server that sums, and what workers do together through it: all-reduce, broadcast and
 * synchronous rounds. Every server calls pslite_aggregate, and every worker pslite_group_open. */
#ifndef PSLITE_AGGREGATE_H
#define PSLITE_AGGREGATE_H

#include "pslite/worker.h"

#ifdef __cplusplus
extern "C" {
#endif

/* 16-bit floats are summed and stored as float32, and rounded to nearest even when they are sent
 * back. Sums of int32 wrap round, and their averages are rounded towards zero. An average never
 * overflows. */
typedef enum pslite_type {
  PSLITE_FLOAT32 = 0,
  PSLITE_FLOAT64 = 1,
  PSLITE_FLOAT16 = 2,
  PSLITE_BFLOAT16 = 3,
  PSLITE_INT32 = 4
} pslite_type;

/* What becomes of a key's value, which starts as zeros of the length of its first push. */
typedef enum pslite_rule {
  PSLITE_ADD = 0,     /* a push, or a round's sum, is added to it */
  PSLITE_AVERAGE = 1, /* it is the mean of its pushes, or a round's sum over the count of workers */
  PSLITE_ASSIGN = 2   /* a push, or a round's sum, replaces it */
} pslite_rule;

/* ---- On a server ---- */

enum {
  /* Sum rounds and all-reduces in the order of the workers' ranks, so that runs repeat bit for bit.
   * Costs a copy of every share of a round, and of what arrives out of turn in an all-reduce. */
  PSLITE_FIXED_ORDER = 2,
  /* Outside rounds, apply a large push piece by piece as it arrives. That saves a pass over memory,
   * but a pull may see half of a push, and half stays if the rest never comes. */
  PSLITE_APPLY_IN_PIECES = 4,
  /* On a replacement, let the values that were lost with its predecessor start from zero. */
  PSLITE_ACCEPT_LOSS = 16
};

/* The keys that a complete round named on this server, each once. Valid during the callback. */
typedef struct pslite_round {
  uint64_t number; /* how many rounds this server has completed before */
  const uint64_t *keys;
  size_t key_count;
  const size_t *counts;    /* how many numbers each key has; for 16-bit types they are float32 */
  const void *const *sums; /* under PSLITE_AVERAGE, divided by the count of workers */
  void *const *values;     /* to be updated */
} pslite_round;

typedef struct pslite_aggregate_options {
  size_t struct_size;
  uint32_t app; /* below 2^31; groups use this number with the top bit set */
  uint32_t flags;
  /* Of stored values. An all-reduce stores nothing, and brings its own. */
  pslite_type type;
  pslite_rule rule;
  /* Optional. The optimiser: updates the values at the end of each round, in place of the rule, and
   * before anyone is answered. It runs as a handler does, and must not call the library. Any status
   * but PSLITE_OK fails the round: return it before writing to `values`. Other servers apply
   * the round unless their `update` fails too. */
  pslite_status (*update)(void *context, const pslite_round *round);
  void *context;
} pslite_aggregate_options;

/* Serves one application for the life of the node. Plain pushes are applied at once; a key that was
 * never pushed reads as zeros. `options` may be NULL.
 *
 * A server that replaces a lost one can't know which keys that one held. It fails a request that
 * needs the value of a key that it doesn't hold with PSLITE_VALUES_LOST, until the key has been
 * restored or the loss accepted. All-reduce and broadcast store nothing, and go on. */
PSLITE_API pslite_status pslite_aggregate(pslite_node *node,
                                          const pslite_aggregate_options *options);

/* ---- On a worker ---- */

/* As the `command` of a push to a summing server. A handler of your own may honour them too. */
enum {
  PSLITE_COMMAND_RESTORE = INT32_MIN, /* the push sets its keys' values, whatever the rule */
  PSLITE_COMMAND_ACCEPT_LOSS          /* what pslite_accept_loss sends, with an empty value */
};

/* Lets the keys that a replaced server doesn't hold read as zeros again. `server` is a rank, or -1
 * for all. One worker's call serves all workers, until the server is replaced again. Blocks until
 * the servers have answered. */
PSLITE_API pslite_status pslite_accept_loss(pslite_node *node, uint32_t app, int server);

/* A worker's place among all the job's workers, for one application. Freed with the node. Every
 * worker makes the same calls on its group, in the same order. A call that fails for one worker
 * fails for all who still wait on it, and leaves the group usable. */
typedef struct pslite_group pslite_group;

/* Open one group for an application; and after a lost worker has been replaced, a new one on every
 * worker. `options` may be NULL; their placement and type are those of rounds. */
PSLITE_API pslite_status pslite_group_open(pslite_node *node, const pslite_worker_options *options,
                                           pslite_group **group);

/* The struct is copied; the tensors are the library's until the call completes. */
typedef struct pslite_collective {
  size_t struct_size;
  const void *values;
  void *out;   /* `values` itself, or apart from it; after a failure, part may have been written */
  size_t size; /* of each, in bytes; the same on every worker */

  /* Of an all-reduce. */
  pslite_type type;
  pslite_rule rule; /* PSLITE_ADD or PSLITE_AVERAGE */
  /* 0: dense. Otherwise a power of two from 64 to 65536: blocks of this many bytes don't travel if
   * all their bits are zero. The result is the same. Tensors on a GPU travel dense. */
  uint32_t block_size;

  int32_t root;    /* of a broadcast: the rank whose `values` are sent; the others' are ignored */
  double deadline; /* seconds from now, after which it fails with PSLITE_TIMED_OUT; 0: none */
  pslite_callback callback;
  void *context;
  void *stream; /* for tensors on a GPU, as in pslite_transfer */
  /* Optional, for a broadcast. NumPy's name for the type of the values, such as "int64", or
   * "bfloat16". The call fails if workers name different types. Other names are ignored. */
  const char *type_name;
} pslite_collective;

/* These start and return, as pslite_push does: if they fail, nothing was sent and no callback runs.
 * Any number may be in flight, and they may complete in any order. `ticket` may be NULL if there is
 * a callback; otherwise release the ticket. */
PSLITE_API pslite_status pslite_all_reduce(pslite_group *group, const pslite_collective *collective,
                                           pslite_ticket **ticket);

/* On the root, `out` may be NULL. */
PSLITE_API pslite_status pslite_broadcast(pslite_group *group, const pslite_collective *collective,
                                          pslite_ticket **ticket);

/* Pushes this worker's share of the next round: any keys, or none. It completes when every worker
 * has, and every server has applied the round. If the transfer has an `out`, that gets the keys'
 * new values. Its `command` and `tag` are ignored. A worker has one round in flight at a time.
 *
 * With several servers, a cancel or a deadline has no effect once all of them have every worker's
 * share, so that giving up can't leave a round applied by only some. Losing a node then can. */
PSLITE_API pslite_status pslite_push_round(pslite_group *group, const pslite_transfer *transfer,
                                           pslite_ticket **ticket);

#ifdef __cplusplus
}
#endif
#endif
