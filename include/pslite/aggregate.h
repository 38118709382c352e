/* The summing server is a ready-made server that needs no handler. Workers push to it and pull from
 * it, and use it together for all-reduce, broadcast and synchronous rounds. Every server calls
 * pslite_aggregate. For the operations that they do together, every worker calls
 * pslite_group_open. */
#ifndef PSLITE_AGGREGATE_H
#define PSLITE_AGGREGATE_H

#include "pslite/worker.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The types of number that the server can sum. The server sums and stores 16-bit floats as float32,
 * and rounds them to nearest even when it sends them back. A sum of int32 wraps around on overflow,
 * and an average of int32 is rounded towards zero. An average never overflows. */
typedef enum pslite_type {
  PSLITE_FLOAT32 = 0,
  PSLITE_FLOAT64 = 1,
  PSLITE_FLOAT16 = 2,
  PSLITE_BFLOAT16 = 3,
  PSLITE_INT32 = 4
} pslite_type;

/* A rule says how a push or a round changes the value of a key. A value starts as zeros, and has
 * the length of the key's first push. */
typedef enum pslite_rule {
  /* The server adds a push, or the sum of a round, to the value. */
  PSLITE_ADD = 0,
  /* The value is the mean of the key's pushes, or a round's sum divided by the number of
   * workers. */
  PSLITE_AVERAGE = 1,
  /* A push, or the sum of a round, replaces the value. */
  PSLITE_ASSIGN = 2
} pslite_rule;

/* ---- On a server ---- */

enum {
  /* The server sums rounds and all-reduces in the order of the workers' ranks, so that runs repeat
   * bit for bit. This costs a copy of every share of a round, and a copy of each piece of an
   * all-reduce that arrives out of turn. */
  PSLITE_FIXED_ORDER = 2,
  /* The server applies a large push piece by piece as it arrives, unless the push belongs to a
   * round. This saves one pass over memory. However, a pull may see part of a push, and that part
   * stays applied if the rest never arrives. */
  PSLITE_APPLY_IN_PIECES = 4,
  /* If this server replaces a lost one, the values that were lost start from zero. */
  PSLITE_ACCEPT_LOSS = 16
};

/* A complete round, as `update` receives it. It lists each key that any worker named on this
 * server, once. The struct is valid during the call of `update`. */
typedef struct pslite_round {
  uint64_t number; /* how many rounds the servers completed before this one */
  const uint64_t *keys;
  size_t key_count;
  /* How many numbers each key has. For 16-bit types, `sums` and `values` hold float32. */
  const size_t *counts;
  /* The sum of each key. Under PSLITE_AVERAGE, it is already divided by the number of workers. */
  const void *const *sums;
  /* The stored value of each key, which `update` changes. */
  void *const *values;
} pslite_round;

typedef struct pslite_aggregate_options {
  size_t struct_size;
  /* The application, which must be below 2^31. Groups use this number with its top bit set. */
  uint32_t app;
  uint32_t flags;
  /* The type and the rule of stored values. An all-reduce stores nothing, and has its own. */
  pslite_type type;
  pslite_rule rule;
  /* Optional. The optimiser, which replaces the rule for rounds. It updates the values at the end
   * of each round, before the server answers any worker. It runs on the same threads as a handler,
   * and must not call the library.
   *
   * Any status other than PSLITE_OK fails the round; return such a status before you write to
   * `values`. The other servers still apply the round, unless their `update` fails too.
   *
   * Only `values` move with a key to another server, and have replicas. State that the function
   * keeps elsewhere does not. */
  pslite_status (*update)(void *context, const pslite_round *round);
  void *context;
  /* Optional. The folder of a snapshot. Before it serves any request, the server loads its own
   * shards of this application and of every table, as pslite_load_own_shards does. If that fails,
   * the application can't be served any more; leave the job. */
  const char *snapshot;
} pslite_aggregate_options;

/* Makes this node a summing server for one application, and a host of embedding tables, for the
 * life of the node. The server applies a plain push at once. A key that was never pushed reads as
 * zeros. `options` may be NULL.
 *
 * A server that replaces a lost one can't know which keys the lost server held. So a request that
 * needs the value of a key that the replacement doesn't hold fails with PSLITE_VALUES_LOST. That
 * lasts until the key is restored or the loss is accepted. All-reduce and broadcast store nothing,
 * so they keep working. */
PSLITE_API pslite_status pslite_aggregate(pslite_node *node,
                                          const pslite_aggregate_options *options);

/* ---- On a worker ---- */

/* The summing server understands these values as the `command` of a push. A handler that you write
 * may honour them too. */
enum {
  /* The push sets the values of its keys, whatever the rule is. */
  PSLITE_COMMAND_RESTORE = INT32_MIN,
  /* pslite_accept_loss sends this command, in a push with an empty value. */
  PSLITE_COMMAND_ACCEPT_LOSS
};

/* Accepts that a replaced server has lost its values. Keys that the replacement doesn't hold then
 * read as zeros again. `server` is a rank, or -1 for all servers. One worker's call holds for all
 * workers, until the server is replaced again. The function blocks until the servers have
 * answered. */
PSLITE_API pslite_status pslite_accept_loss(pslite_node *node, uint32_t app, int server);

/* A group is a worker's handle for the operations that all workers of the job do together, in one
 * application. It is freed with the node. Every worker must make the same calls on its group, in
 * the same order. A call that fails for one worker fails for every worker that still waits for it.
 * The group stays usable after a failure. */
typedef struct pslite_group pslite_group;

/* Opens a group. Each worker opens one group for an application. After a lost worker has been
 * replaced, every worker opens a new one. `options` may be NULL. The placement and the type in
 * `options` apply to rounds. */
PSLITE_API pslite_status pslite_group_open(pslite_node *node, const pslite_worker_options *options,
                                           pslite_group **group);

/* Describes an all-reduce or a broadcast. The library copies the struct. The tensors belong to the
 * library until the operation completes. */
typedef struct pslite_collective {
  size_t struct_size;
  const void *values;
  /* Receives the result. It is either `values` itself, or a buffer that doesn't overlap `values`.
   * After a failure, part of it may have been written. */
  void *out;
  size_t size; /* of `values` and of `out`, in bytes; it must be the same on every worker */

  /* The next three fields apply to an all-reduce. */
  pslite_type type;
  pslite_rule rule; /* PSLITE_ADD or PSLITE_AVERAGE */
  /* 0 sends the whole tensor. Any other size must be a power of two from 64 to 65536. The library
   * then divides the tensor into blocks of this many bytes, and doesn't send a block whose bits are
   * all zero. The result is the same. A tensor on a GPU is always sent whole. */
  uint32_t block_size;

  /* For a broadcast: the rank of the worker whose `values` are sent. The `values` of the other
   * workers are ignored. */
  int32_t root;
  /* The operation fails with PSLITE_TIMED_OUT after this many seconds. 0 means no deadline. */
  double deadline;
  pslite_callback callback;
  void *context;
  void *stream; /* a CUDA or HIP stream for tensors on a GPU, as in pslite_transfer */
  /* Optional, for a broadcast. The type of the values, as "bfloat16" or as a name from NumPy such
   * as "int64". The broadcast fails if workers name different types. The library ignores a name
   * that it doesn't know. */
  const char *type_name;
} pslite_collective;

/* Starts an all-reduce, which gives every worker the sum or the average of all workers' tensors.
 * Like pslite_push, the function returns without waiting. If it fails, nothing was sent and no
 * callback runs.
 *
 * Any number of all-reduces and broadcasts may be in flight, and they may complete in any order.
 * `ticket` may be NULL only if there is a callback. If it is not NULL, the caller must release the
 * ticket. */
PSLITE_API pslite_status pslite_all_reduce(pslite_group *group, const pslite_collective *collective,
                                           pslite_ticket **ticket);

/* Starts a broadcast, which gives every worker the `values` of the worker `root`. On the root,
 * `out` may be NULL. The rules of pslite_all_reduce for returning, failing and tickets apply here
 * too. */
PSLITE_API pslite_status pslite_broadcast(pslite_group *group, const pslite_collective *collective,
                                          pslite_ticket **ticket);

/* Pushes this worker's share of the next round. A share may have any keys, or none. The ticket
 * completes when every worker has pushed its share and every server has applied the round. If the
 * transfer has an `out`, that buffer receives the new values of the keys. The transfer's `command`
 * and `tag` are ignored. A worker has one round in flight at a time.
 *
 * With several servers, a cancel or a deadline has no effect once every server has every worker's
 * share. So a worker that gives up can't leave a round applied on only some servers. The loss of a
 * node at that stage can still do so. */
PSLITE_API pslite_status pslite_push_round(pslite_group *group, const pslite_transfer *transfer,
                                           pslite_ticket **ticket);

#ifdef __cplusplus
}
#endif
#endif
