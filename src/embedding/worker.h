/* The worker's side of embedding tables. worker.c checks a public call, and makes an operation of
 * it. An operation is a series of steps, most of which make an exchange: at most one request to
 * each server, sent again for the shards that have moved. worker_operation.c runs that series,
 * worker_steps.c has the steps, worker_exchange.c makes the exchanges, and worker_piece.c turns a
 * piece of the caller's arrays into requests and back.
 *
 * The operations of a table take turns, in the order of their calls. An operation passes the turn
 * on when it has sent its last requests, so most operations never wait for it. Requests that were
 * planned by different shard maps could overtake each other. So an operation takes up a new map
 * only when all earlier operations have completed. */
#ifndef PSLITE_EMBEDDING_WORKER_H
#define PSLITE_EMBEDDING_WORKER_H

#include "base/free_list.h"
#include "embedding/distinct_ids.h"
#include "embedding/protocol.h"
#include "memory/memory.h"
#include "node/node.h"
#include "node/ticket.h"
#include "transport/client/sequence.h"
#include "transport/gpu/stream_wait.h"

#define TABLE_ROUND_TIMEOUT 1800.0 /* seconds; PyTorch's Gloo waits as long for a worker */

#define TABLE_HOSTING_FIX                                                                          \
  "Every server must run `pslite serve`, or call pslite_aggregate (node.aggregate in Python)"

/* A worker's credit at one server, in rows; see protocol.h. */
struct table_credit {
  uint64_t spent, granted;
};

/* The node owns the table, and frees it when the node ends. Any thread may use it. */
struct pslite_table {
  struct node_part part;
  pslite_node *node;
  pslite_worker *worker;
  uint32_t spread; /* the low half of its requests' keys */
  bool has_replicas;
  const struct type_loops *type;
  /* A request that holds only the declaration. It never changes. */
  struct table_request bare_request;
  _Atomic double lr;
  atomic_uint_fast64_t first_epoch;
  atomic_size_t in_flight; /* how many operations have not completed */
  atomic_bool is_awaited;
  /* 0 if the latest round to end has worked, and else its `restart_count` plus 1. */
  _Atomic uint32_t needed_restart_count;
  atomic_size_t overlapping_size; /* the sum of the operations' fields of that name */

  /* Only the operation that has the turn uses these. */
  uint64_t credit_epoch, round_epoch, round_count;
  uint32_t round_restart_count;
  struct executor *stream_waiter; /* NULL until an operation must wait for a GPU stream */

  pthread_mutex_t lock; /* guards the rest */
  bool is_turn_taken;
  const struct shard_map *map; /* of the latest operation to have the turn */
  struct list waiting_operations, begun_operations, all_operations;
  struct free_list unused_operations;
  struct table_credit *credits; /* indexed by the server's rank */
  int credit_count;
};

/* An operation's dealings with one server. */
struct operation_part {
  struct table_operation *operation;
  pslite_ticket *ticket;           /* of its latest request, or NULL; the table's lock guards it */
  const struct table_reply *reply; /* to that request if it has succeeded, and else NULL */
  size_t reply_size;
  struct table_request *request; /* in the operation's `requests` */
  size_t id_count, run_count;
  uint64_t key;
  bool is_sent;   /* in the latest attempt */
  bool has_moved; /* that request has ended with STATUS_MOVED */
};

/* An array of the caller's, which may be on a GPU. */
struct operation_array {
  char *address;
  struct device_buffer place;
};

typedef void (*operation_step)(struct table_operation *operation);

/* A function that fails with a message. */
typedef pslite_status (*operation_action)(struct table_operation *operation, struct error *error);

struct exchange {
  enum table_command command;
  uint32_t flags;
  bool is_last;             /* the operation sends nothing afterwards */
  operation_action collect; /* optional: takes in the replies of each attempt */
  operation_step next;
  operation_step start_again; /* optional: runs with the new map, in place of a second attempt */
};

#define NO_PART UINT32_MAX

/* One public call. Between two steps, the threads that complete its requests change it under the
 * table's lock. Otherwise it belongs to the thread that runs its step. */
struct table_operation {
  pslite_ticket ticket;
  pslite_table *table;
  /* The command that does the call's work. TABLE_SHARE stands for a round. */
  enum table_command command;
  const char *name; /* for messages, as in "pulling from" */
  pslite_table_call call;
  double lr;
  int64_t deadline;
  uint64_t round_id;
  uint32_t restart_count;       /* control_restart_count when the call was made */
  struct failure round_failure; /* the reason for giving up a round, while the servers are told */

  operation_step first_step, next_step;
  operation_step held_step; /* runs when the earlier operations have completed */
  int64_t held_since;
  atomic_uint unanswered; /* the step's requests in flight, and 1 while the step runs */
  bool has_turn;
  size_t overlapping_size; /* of its buffers, once it has sent its last requests */
  /* The table's lock guards these five. */
  bool is_held; /* it waits to run `held_step` */
  bool is_cancelled, ignores_cancel;
  bool has_changed_rows; /* a server has applied a part of the call */
  struct failure failure;

  /* The rows of the call. Summing a large push replaces the first four. */
  struct operation_array ids, values;
  size_t id_count;
  const struct type_loops *values_type;
  struct operation_array out;
  struct stream_wait stream_wait;

  const struct shard_map *map; /* by which it plans; NULL until it has begun */
  struct exchange exchange;
  bool is_repeating; /* the exchange or the round is past its first attempt */
  struct sequence
      sequence; /* of an exchange that must be applied only once; else its number is 0 */
  uint64_t settled;
  bool *is_done; /* by shard, in `done`: the exchange leaves it out. NULL means none. */

  /* The piece that is being sent. */
  size_t first_id, end_id;
  bool is_reserved;
  bool is_placed; /* the parts' requests have the whole piece, by `map` */
  struct distinct_ids distinct;
  uint32_t *servers,
      *places;      /* for each distinct id: its server or NO_PART, and its index in that request */
  char **rows;      /* for each distinct id: its row in a request or an answer */
  char *unsent_row; /* takes the rows of the ids that have no part */
  struct buffer plan, requests, staging, summed, done;

  uint64_t found_count;
  uint64_t *found_ids;
  /* Of a deletion: `found_count` after this piece, as counted beforehand, and whether to use that.
   */
  uint64_t expected_count;
  bool uses_expected_count;

  struct task task;
  struct list turn_entry, begun_entry, entry; /* in the table's three lists */
  struct free_entry unused;
  /* Indexed by the server's rank. They change under the table's lock. The array is kept for reuse.
   */
  struct operation_part *parts;
  int part_count, part_capacity;
};

static inline const struct declaration *table_declaration(const pslite_table *table) {
  return &table->bare_request.declaration;
}

/* The high half of a key is its server. The low half spreads workers and tables over the server's
 * threads. */
static inline uint64_t table_key(const pslite_table *table, int server) {
  return (uint64_t)server << 32 | table->spread;
}

static inline struct shard_run *part_runs(const struct operation_part *part) {
  return (struct shard_run *)(void *)((char *)part->request + table_runs_offset(part->id_count));
}

/* ---- worker_operation.c ---- */

/* Returns an operation whose other fields are zero, or NULL if there is no memory. */
struct table_operation *table_operation_create(pslite_table *table);

/* Takes back an operation that has not been submitted. */
void table_operation_discard(struct table_operation *operation);

/* Runs `first` when the operation has the turn, and the caller's stream has done its work. */
void table_operation_submit(struct table_operation *operation, operation_step first,
                            pslite_ticket **ticket);

/* Ends a step. When all earlier operations have completed, the operation takes up the latest map,
 * and `next` runs. It must first call table_operation_must_stop. */
void table_operation_change_map(struct table_operation *operation, operation_step next);

/* Sends the request of one part for the current exchange. A failure is recorded in the operation.
 */
void table_operation_send(struct table_operation *operation, int server);

/* Records a failure of `action` in the operation, and returns whether there was none. */
bool table_operation_try(struct table_operation *operation, operation_action action);

/* Ends a step. The caller must not touch the operation afterwards. */
void table_operation_continue(struct table_operation *operation, operation_step next);

/* For a step that has sent the operation's last requests. The operation keeps the turn until it
 * completes if the table's requests in flight already hold much memory. */
void table_operation_pass_turn(struct table_operation *operation);

void table_operation_fail(struct table_operation *operation, pslite_status status,
                          const char *message);

/* For the beginning of a step: whether the operation has failed, been cancelled or passed its
 * deadline. */
bool table_operation_must_stop(struct table_operation *operation);

/* The last step. It completes the ticket. */
void table_operation_complete(struct table_operation *operation);

/* Frees all of a table's operations, when its node ends. */
void table_operations_free(pslite_table *table);

/* ---- worker_exchange.c ---- */

/* Ends a step. Sends the piece to the servers of the shards that are not done, until all have
 * answered or the operation has failed. Afterwards no shard is done, except in a list. */
void table_exchange(struct table_operation *operation, struct exchange exchange);

/* Makes sure that the operation has `is_done`. */
pslite_status table_exchange_track_shards(struct table_operation *operation, struct error *error);

/* ---- worker_piece.c ---- */

/* The most ids that one piece has. */
size_t table_piece_limit(const pslite_table *table);

/* Replaces the ids and gradients of a push by its distinct ids and their sums. */
pslite_status table_piece_sum_all(struct table_operation *operation, struct error *error);

/* The first makes the ids from `end_id` on the operation's piece. The second gives it a piece
 * without ids. */
pslite_status table_piece_take_next(struct table_operation *operation, struct error *error);
void table_piece_take_none(struct table_operation *operation);

/* Writes the shards that are not done, and their ids, to the parts' requests. */
pslite_status table_piece_place(struct table_operation *operation, struct error *error);

/* The first writes the piece's rows to the requests. The second copies the rows of the replies to
 * the caller's `out`. */
pslite_status table_piece_pack(struct table_operation *operation, struct error *error);
pslite_status table_piece_unpack(struct table_operation *operation, struct error *error);

/* ---- worker_steps.c ---- */

/* The first step of every operation. */
void table_steps_begin(struct table_operation *operation);

#endif
