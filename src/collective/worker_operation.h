/* An operation is one call on a group, such as an all-reduce. It has one ticket, and consists of
 * numbered pushes and pulls, which are its subrequests.
 *
 * A group keeps only a window of subrequests in flight. A piece is then still in the cache when its
 * sum comes back, and a server needs little memory. Every worker sends its subrequests in the same
 * order, so the oldest one can always complete. */
#ifndef PSLITE_COLLECTIVE_WORKER_OPERATION_H
#define PSLITE_COLLECTIVE_WORKER_OPERATION_H

#include "collective/worker_group.h"

/* This belongs to the operation_ops. The buffer is kept when the subrequest's struct is reused. */
struct subrequest_state {
  uint64_t key;
  struct piece_command command;
  uint64_t answer_size; /* of a leader's request */
  bool has_waited;      /* of a continuation: an earlier request has waited for the call's stream */
  char *buffer;
  size_t buffer_size;
};

struct subrequest {
  struct operation *operation;
  size_t index;
  /* What the operation's flag was when the index was first sent. `send` may clear it for index 0.
   */
  bool awaits_stream;
  bool ignores_cancel;  /* neither pslite_cancel nor the deadline ends it */
  bool is_continuation; /* it has the index and the state of a subrequest that has ended */
  bool continues;       /* `answered` sets this to ask for such a continuation */
  struct subrequest_state state;

  /* These belong to worker_operation.c. */
  struct list entry;
  struct free_entry free_entry;
  pslite_ticket *ticket;
  unsigned references; /* one for the thread that sends it, and one for its callback */
};

/* What differs between the kinds of operation. The functions run with no lock held. */
struct operation_ops {
  const char *name;
  /* Starts the push or pull. `transfer` already has its size, callback and deadline. */
  pslite_status (*send)(struct subrequest *subrequest, pslite_transfer *transfer,
                        pslite_ticket **ticket, struct error *error);
  /* Runs when a subrequest's push or pull has ended with `status`, whose message is in `error`.
   * Returns the status of the subrequest. */
  pslite_status (*answered)(struct subrequest *subrequest, pslite_ticket *ticket,
                            pslite_status status, struct error *error);
  /* Optional. Runs just before the operation's ticket completes. */
  void (*ended)(struct operation *operation);
};

/* An operation starts as OPERATION_RUNNING, and changes its state at most once. */
enum operation_state { OPERATION_RUNNING, OPERATION_CANCELLED, OPERATION_COMMITTED };

/* This must be the first member of a struct that comes from calloc. */
struct operation {
  /* The caller of operation_start fills in these. */
  const struct operation_ops *ops;
  pslite_group *group;
  size_t subrequest_count; /* at least 1 */
  size_t window;           /* the operation waits while the group has this many in flight */
  uint64_t id;
  bool is_round;
  /* The operation will call operation_commit. A cancel or the deadline then ends only the
   * subrequests between the first one and that call. The first is cancelled once one of those has
   * failed. */
  bool has_commit;
  /* The data is ready only after the work that was on a GPU stream when the operation started. A
   * subrequest that is sent later would wait for later work too. So one window of subrequests is
   * sent at the start. The first to succeed clears this flag, and the others then follow. */
  bool awaits_stream;
  pslite_callback callback;
  void *context;

  /* These belong to worker_operation.c. */
  enum operation_state state;
  int64_t deadline;
  pslite_ticket *ticket;
  bool is_cancellable;
  size_t first_of_attempt; /* the index that counts as the first for `has_commit` */
  size_t next_index;
  struct list entry;       /* in the group's queue */
  struct list subrequests; /* those in flight */
  struct failure failure;  /* the first one, which stops the operation */
};

/* Starts the operation, and takes ownership of it. If this fails, nothing was sent, no callback is
 * called, and the operation has been freed. */
pslite_status operation_start(struct operation *operation, double deadline, pslite_ticket **ticket,
                              struct error *error);

/* Adds `count` subrequests. Call it from `answered`. */
void operation_extend(struct operation *operation, size_t count);

/* Adds the `count` subrequests of a new attempt, which has its own `has_commit`. Call it from
 * `answered`, for the last subrequest in flight. */
void operation_repeat(struct operation *operation, size_t count, bool has_commit);

/* Adds the last `count` subrequests of an attempt. Call it from `answered`. Unless the operation
 * has been cancelled already, it can no longer be cancelled or time out. */
void operation_commit(struct operation *operation, size_t count);

#endif
