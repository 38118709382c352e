/* Communicators, whose members push values straight to each other. This header has the state that
 * the files of the folder share, and protocol.h describes their requests.
 *
 * An exchange is one member's part in one operation. A collective takes these steps:
 *   1. communicator.c takes the public call, and arguments.c checks it.
 *   2. agreement.c announces the call to every other member, and compares their announcements with
 *      it. Small values travel with the announcements, and the collective then ends here.
 *   3. plan.c divides larger values into blocks, and chooses the path of each block.
 *   4. pieces.c moves the blocks along those paths, a piece at a time. Where paths meet,
 *      reduction.c combines the pieces. group_sum.c may take the place of steps 3 and 4.
 *   5. exchange.c completes the ticket, or tells the other members of a failure.
 * For a send and a receive, messages.c takes the place of agreement.c. mailbox.c receives all
 * requests. The thread of helper.c keeps the timeouts, and blame.c finds the member that caused
 * one.
 *
 * One lock, the mailbox's, guards all of this state unless a comment says otherwise. The functions
 * of this folder are called with that lock held, unless their comment says otherwise. Some release
 * it for a while. Their caller must then count among the `users` of its exchange. */
#ifndef PSLITE_COMMUNICATOR_STATE_H
#define PSLITE_COMMUNICATOR_STATE_H

#include "base/hash_table.h"
#include "collective/collective.h"
#include "collective/worker_gpu_arena.h"
#include "communicator/members.h"
#include "reduce/combine.h"

/* A member announces a collective only if the one this many before it has ended. That bounds the
 * memory that it needs on other members. */
#define MAX_ANNOUNCED 16

/* A block of this size is written past the caches, where it would not stay anyway. */
#define UNCACHED_SIZE (8 * MIB)

#define CLOSED_REASON "it has closed the communicator"

/* What all communicators of a node share. The node owns it. */
struct mailbox {
  struct node_part part;
  pslite_node *node;
  struct gpu_arena gpu_arena; /* has its own lock */
  struct wakeup wakeup;       /* of the helper thread */

  pthread_mutex_t lock;
  pslite_worker *worker; /* these three are set when the first communicator opens */
  bool has_helper, is_serving;
  pthread_t helper;
  bool has_tried_to_sum, is_summing; /* these four belong to group_sum.c */
  pslite_group *group;
  uint64_t group_call_count;
  bool has_finished;               /* the node starts no more operations */
  struct hash_table communicators; /* from the hash of a name to a pslite_communicator * */
  struct list exchanges;           /* those that have not ended, the oldest first */

  /* The work of the helper thread. */
  bool is_stopping;
  int64_t next_alarm;    /* no exchange has an earlier `alarm` */
  struct list ended;     /* exchanges whose tickets must be completed */
  struct list copying;   /* exchanges that copy a block from an input to an output */
  struct list startable; /* communicators whose queues may be able to move */
};

/* Collectives and messages each start in the order of their calls. */
struct exchange_queue {
  struct list waiting, started;
  uint64_t next_number;
};

/* What another member said when it was last asked why it is late. */
struct probe_result {
  int64_t asked_at; /* 0 unless the question is in flight */
  int32_t awaited_worker;
};

enum communicator_state { COMMUNICATOR_UNOPENED, COMMUNICATOR_OPEN, COMMUNICATOR_CLOSED };

/* It exists from its opening or from the first request for it, until the node ends. */
struct pslite_communicator {
  struct mailbox *mailbox;
  uint64_t id;
  enum communicator_state state;

  /* These are fixed once it has been opened. */
  char *name;
  double timeout;
  uint32_t flags;
  struct member_table members;

  struct exchange_queue collectives, messages;
  struct list early_notices; /* announcements and aborts of collectives that have not started */
  struct list offers;        /* those that no receive has taken, in the order of their arrival */
  struct list startable_entry;
  struct probe_result *probes; /* indexed by rank */
  int64_t probed_at;
};

/* A copy of the values of an announcement, an abort, an offer or a withdrawal. That of an offer is
 * freed by answering its request, and the others by free. */
struct notice {
  struct list entry;
  pslite_request *request; /* of an offer */
  enum request_type type;
  int worker;
  size_t payload_size;
  struct announcement call;
  char payload[]; /* is followed by a zero */
};

struct range {
  char *address;
  size_t size;
  bool is_on_gpu;
};

static inline struct range range_part(struct range range, size_t offset, size_t size) {
  return (struct range){range.address + offset, min_size(size, range.size - offset),
                        range.is_on_gpu};
}

/* What an exchange has to do with one member, which may be this one. */
struct partner {
  /* These two are fixed. They say what the call means, whichever path the bytes take. In a
   * reduction, `received` is the output to which the member contributes. */
  struct range sent, received;
  struct notice *announcement;
  size_t awaited;  /* how many requests must still come from the member */
  unsigned placed; /* how many of its pieces are arriving in buffers of the exchange */
};

enum exchange_stage {
  EXCHANGE_AWAITS_STREAM,
  EXCHANGE_QUEUED,
  EXCHANGE_STARTED, /* it waits for the other members' calls */
  EXCHANGE_AGREED,  /* it has begun to move its values */
  EXCHANGE_ENDED
};

/* Its ticket owns it. */
struct exchange {
  /* These are fixed before it is queued. */
  struct mailbox *mailbox;
  pslite_communicator *communicator;
  pslite_operation operation; /* without its pointers to spans and to the type */
  struct announcement call;   /* without the fields that differ between receivers */
  struct combiner combiner;
  struct device_buffer gpu; /* of its first buffer on a GPU */
  bool has_kernel;          /* the GPU can do its reduction */
  pslite_ticket *ticket;
  int64_t timeout, deadline;

  enum exchange_stage stage;
  struct failure failure; /* the first one */
  /* The exchange can't end while this is not 0. It counts requests that use its buffers, and
   * threads that have released the lock. */
  size_t users;
  size_t awaited; /* the sum over the partners */
  int64_t alarm;  /* when the helper thread must next look at it */
  struct list entry, queue_entry;
  struct list pushes; /* in flight */

  int unheard;         /* how many members' announcements are missing, this member's included */
  uint64_t balance;    /* of the announcements so far */
  char *announcements; /* the values that it has pushed */
  int peer;            /* of a message; a receive has PSLITE_ANY_MEMBER until it takes an offer */
  uint64_t number;     /* of a receive: that of the offer */
  int piece_shift;
  struct plan *plan;
  pslite_group *group; /* does the all-reduce in place of a plan, or is NULL */
  uint64_t group_call;
  pslite_ticket *group_ticket;
  struct list copy_entry;
  size_t copied;
  struct partner partners[]; /* indexed by rank */
};

static inline const struct member_table *members_of(const struct exchange *exchange) {
  return &exchange->communicator->members;
}

static inline bool kind_is_message(int kind) {
  return kind == PSLITE_SEND || kind == PSLITE_RECEIVE;
}

static inline bool kind_reduces(int kind) {
  return kind == PSLITE_ALL_REDUCE || kind == PSLITE_REDUCE || kind == PSLITE_REDUCE_SCATTER;
}

static inline bool kind_has_root(int kind) {
  return kind == PSLITE_REDUCE || kind == PSLITE_BROADCAST || kind == PSLITE_GATHER ||
         kind == PSLITE_SCATTER;
}

static inline bool exchange_has_failed(const struct exchange *exchange) {
  return exchange->failure.status != PSLITE_OK;
}

/* Changes the number of requests that must still come from a member. */
static inline void exchange_await(struct exchange *exchange, int rank, ptrdiff_t change) {
  exchange->partners[rank].awaited += (size_t)change;
  exchange->awaited += (size_t)change;
}

static inline struct exchange *exchange_in_queue(struct list *entry) {
  return CONTAINER_OF(entry, struct exchange, queue_entry);
}

static inline struct notice *notice_at(struct list *entry) {
  return CONTAINER_OF(entry, struct notice, entry);
}

/* Whether that many bytes from one member to another travel with an announcement or an offer. */
static inline bool is_inline(const struct exchange *exchange, size_t size) {
  return size <= 64 * KIB && (kind_is_message(exchange->call.kind) ||
                              size * (size_t)members_of(exchange)->count <= 256 * KIB);
}

#endif
