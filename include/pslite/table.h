/* An embedding table gives each 64-bit id a row of numbers. The servers hold the rows, and apply an
 * optimiser to the gradients that workers push. Every server calls pslite_aggregate, which also
 * hosts tables. Every worker that uses a table calls pslite_table_open.
 *
 * The calls of one worker on one table take effect in the order in which they were made. To
 * save or load a table, wait for its calls, and then give its name to pslite_save or pslite_load.
 */
#ifndef PSLITE_TABLE_H
#define PSLITE_TABLE_H

#include "pslite/aggregate.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A worker node's handle on one table. The handle is freed with the node. */
typedef struct pslite_table pslite_table;

/* An initialiser gives a new row its values. They depend only on the seed and the id. */
typedef enum pslite_initializer {
  PSLITE_ZEROS = 0,
  PSLITE_NORMAL = 1, /* uses `mean` and `std` */
  PSLITE_UNIFORM = 2 /* uses `low` and `high` */
} pslite_initializer;

/* The optimisers compute what PyTorch's SGD, Adagrad and SparseAdam compute for sparse gradients.
 * Row-wise Adagrad keeps one accumulator for each row, to which it adds the mean of the squares of
 * the row's gradient. */
typedef enum pslite_optimizer {
  PSLITE_SGD = 0,             /* uses `lr` */
  PSLITE_ADAGRAD = 1,         /* uses `lr`, `lr_decay`, `initial_accumulator_value` and `eps` */
  PSLITE_ROWWISE_ADAGRAD = 2, /* uses the same */
  PSLITE_ADAM = 3             /* uses `lr`, `beta1`, `beta2` and `eps` */
} pslite_optimizer;

/* The declaration of a table. The library ignores the numbers that the initialiser and the
 * optimiser don't use. Those that they use have no defaults, so a number that is left at 0 is 0.
 * With an `lr` of 0, a push changes no values. With betas of 0, Adam keeps no averages. */
typedef struct pslite_table_options {
  size_t struct_size;
  const char *name; /* 1 to 127 printable ASCII characters without spaces; the library copies it */
  size_t dim;       /* how many numbers a row has, from 1 to 2^26 */
  /* Any floating type. The servers store and update 16-bit rows as float32. */
  pslite_type type;

  pslite_initializer init;
  double mean, std;
  double low, high;
  /* If `has_seed` is 0, the seed is a hash of the name, so that two tables start differently. */
  int has_seed;
  uint64_t seed;

  pslite_optimizer optimizer;
  double lr; /* the first learning rate; see pslite_table_set_lr */
  double lr_decay, initial_accumulator_value;
  double beta1, beta2;
  double eps;

  /* A row is deleted when it has not been used for this many steps, at most 2^30. 0 means never.
   * Each push and each round is a step. A push, a fill and a pull that may create rows use a
   * row. */
  uint64_t expire_after;

  /* Optional. Called when the servers have accepted or refused the declaration. */
  pslite_callback callback;
  void *context;
} pslite_table_options;

/* Declares a table, or opens the one that has been declared under this name. A declaration that
 * differs from the first fails with PSLITE_INVALID. Opening a table twice on one node gives the
 * same handle.
 *
 * If `ticket` is NULL and there is no callback, the function blocks until the servers have
 * answered. Otherwise it returns at once, and the ticket or the callback gets the outcome. It fails
 * with PSLITE_UNAVAILABLE if a server finishes without having called pslite_aggregate, or has not
 * called it within PSLITE_PEER_TIMEOUT. */
PSLITE_API pslite_status pslite_table_open(pslite_node *node, const pslite_table_options *options,
                                           pslite_table **table, pslite_ticket **ticket);

/* These are the flags of pslite_table_call. */
enum {
  /* For a pull. An absent row reads as its initial values, and the servers store nothing. */
  PSLITE_CREATE_NO_ROWS = 1 << 12,
  /* For a round. The servers divide the summed gradients by the number of workers, as DDP does. */
  PSLITE_AVERAGE_GRADIENTS = 1 << 13,
  /* `ids` is an array of int32_t. */
  PSLITE_INT32_IDS = 1 << 14
};

/* Describes one call on a table. The library copies the struct. The arrays that it points to belong
 * to the library until the call completes. `ids`, `values` and `out` may be in GPU memory. */
typedef struct pslite_table_call {
  size_t struct_size;
  uint32_t flags;
  /* An array of uint64_t or int64_t. Two ids are the same if they have the same 64 bits. An id may
   * appear more than once. */
  const void *ids;
  size_t id_count;

  /* The gradients of a push, or the rows of a fill: `dim` numbers of the table's type for each
   * id. */
  const void *values;
  size_t values_size;
  /* The buffer that receives the rows of a pull, in the same form. */
  void *out;
  size_t out_size;

  /* Optional. Receives the number of rows that were counted, listed or deleted. */
  uint64_t *found_count;
  /* For pslite_table_list. If the call succeeds, this receives an array that the caller frees with
   * free(). */
  uint64_t **found_ids;

  /* The call fails with PSLITE_TIMED_OUT after this many seconds. The time that it waits behind
   * this worker's earlier calls on the table is not counted. 0 means 30 minutes for a round, and no
   * deadline for the other calls. */
  double deadline;
  pslite_callback callback;
  void *context;
  void *stream; /* a CUDA or HIP stream, as in pslite_transfer */
} pslite_table_call;

/* Each function that takes a pslite_table_call returns without waiting for the servers. If it
 * fails, nothing was sent and no callback runs. `ticket` may be NULL only if there is a callback.
 * If it is not NULL, the caller must release the ticket.
 *
 * A pull writes the rows of `ids` to `out`. A push sums the gradients of repeated ids, and then
 * takes one step of the optimiser. A fill sets the rows of `ids` to `values`, and resets their
 * optimiser state. For a fill, NULL `ids` mean 0 to id_count - 1, and a repeated id gets its last
 * row.
 *
 * All three create the rows that are absent. If that would pass a server's memory limit, the call
 * fails with PSLITE_LIMIT and changes no server. */
PSLITE_API pslite_status pslite_table_pull(pslite_table *table, const pslite_table_call *call,
                                           pslite_ticket **ticket);
PSLITE_API pslite_status pslite_table_push(pslite_table *table, const pslite_table_call *call,
                                           pslite_ticket **ticket);
PSLITE_API pslite_status pslite_table_fill(pslite_table *table, const pslite_table_call *call,
                                           pslite_ticket **ticket);

/* Pushes this worker's share of the table's next round. A share may have no ids. When every worker
 * has pushed its share, the servers take one step of the optimiser on the summed gradients. All
 * workers must have the same learning rate and the same PSLITE_AVERAGE_GRADIENTS.
 *
 * The round fails for all if a node is lost, or a worker finishes, cancels or passes its deadline.
 * No server then applies it, unless a node or a link fails while the servers are being told to.
 *
 * Each worker counts its calls, so one that skips a round stays a round behind. A pslite_barrier
 * that follows a failed round makes all workers count from the start again. They must also meet
 * there after a worker or a server has been replaced. */
PSLITE_API pslite_status pslite_table_push_round(pslite_table *table, const pslite_table_call *call,
                                                 pslite_ticket **ticket);

/* The first deletes the rows of `ids`, and skips those that are absent. The second counts the
 * table's rows. The third lists their ids, in no particular order. */
PSLITE_API pslite_status pslite_table_delete(pslite_table *table, const pslite_table_call *call,
                                             pslite_ticket **ticket);
PSLITE_API pslite_status pslite_table_count(pslite_table *table, const pslite_table_call *call,
                                            pslite_ticket **ticket);
PSLITE_API pslite_status pslite_table_list(pslite_table *table, const pslite_table_call *call,
                                           pslite_ticket **ticket);

/* A server that replaces a lost one can't know which rows the lost server held. So a call that
 * needs a row that the replacement doesn't hold fails with PSLITE_VALUES_LOST, and so do counting,
 * listing and saving. That lasts until the table is loaded from a snapshot, or until one worker
 * calls this function. The lost rows then start again from the initialiser. */
PSLITE_API pslite_status pslite_table_accept_loss(pslite_table *table,
                                                  const pslite_table_call *call,
                                                  pslite_ticket **ticket);

/* The learning rate of the pushes and rounds that this worker issues from now on. Each push carries
 * its rate, so every worker sets its own. */
PSLITE_API pslite_status pslite_table_set_lr(pslite_table *table, double lr);
PSLITE_API pslite_status pslite_table_get_lr(pslite_table *table, double *lr);

#ifdef __cplusplus
}
#endif
#endif
