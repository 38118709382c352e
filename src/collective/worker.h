/* A group runs operations, each made of numbered requests: its flights. It keeps only a window of
 * them in the air, so that a piece is still in cache when its sum comes back, and a server holds
 * little. Every worker sends them in the same order, so the oldest can always complete. */
#ifndef PSLITE_COLLECTIVE_WORKER_H
#define PSLITE_COLLECTIVE_WORKER_H

#include "base/error.h"
#include "base/list.h"
#include "collective/protocol.h"
#include "reduce/loops.h"

#include <pthread.h>
#include <stdatomic.h>

struct failed_operation {
  uint64_t id;
  bool is_round;
  struct failure failure;
};

struct pslite_group {
  pslite_node *node;
  pslite_worker_options options;
  const struct loops *loops;
  pslite_worker *by_piece; /* places by piece_server */
  pslite_worker *by_key;   /* places as the options say */
  int rank, worker_count, server_count;
  uint64_t epoch;
  struct list entry;                /* among the process's groups */
  atomic_uint_fast64_t collectives; /* started so far */
  atomic_bool is_in_round;
  /* These two belong to whoever set is_in_round. */
  uint64_t rounds; /* started so far */
  bool has_declared_placement;

  pthread_mutex_t lock; /* of the rest, and of its operations and flights */
  struct list queue;    /* operations with flights yet to send */
  size_t in_the_air;
  struct list spare_flights;
  /* For a server's replacement: the latest all-reduce or broadcast that failed, and the latest
   * round.
   */
  struct failed_operation latest_failed[2];
};

struct flight {
  struct operation *operation;
  size_t index;
  bool is_gated;  /* as its operation was when it was claimed */
  bool is_spared; /* by a cancel and the deadline */
  /* For its kind. The buffer stays with the struct, from one flight to the next. */
  uint64_t key;
  bool is_packed;
  char *buffer;
  size_t buffer_size;

  struct list entry;
  pslite_ticket *ticket;
  unsigned holders; /* the thread that sends it, and its callback */
};

struct operation_kind {
  const char *name;
  /* Both run with no lock held. `transfer` has its size, callback and deadline filled in. */
  pslite_status (*send)(struct flight *flight, pslite_transfer *transfer, pslite_ticket **ticket,
                        struct error *error);
  pslite_status (*landed)(struct flight *flight, pslite_ticket *ticket,
                          struct error *error); /* optional */
  void (*ended)(struct operation *operation);   /* optional */
};

/* The first member of its kind's struct, which comes from calloc. The kind fills the first part. */
struct operation {
  const struct operation_kind *kind;
  pslite_group *group;
  size_t flight_count; /* at least 1 */
  size_t window;       /* it waits while the group has this many flights in the air */
  uint64_t id;
  bool is_round;
  /* It ends with operation_commit. A cancel or the deadline then acts on the flights between the
   * first and that call, and on the first only once one of those has failed. */
  bool has_commit;
  /* Its data awaits the work that was on a stream when it started. A flight sent later would await
   * later work too, so a window of them leaves at the start, and the rest once one has landed. */
  bool is_gated;
  pslite_callback callback;
  void *context;

  int64_t deadline;
  pslite_ticket *ticket;
  bool is_cancellable, is_cancelled, is_committed;
  size_t next_flight;
  struct list entry, flights;
  struct failure failure;
};

/* The checks that every call on a group starts with. */
pslite_status group_check_call(const pslite_group *group, const void *arguments, double deadline,
                               pslite_callback callback, pslite_ticket **ticket,
                               struct error *error);

/* Rounds name the same keys as the application's plain pushes and pulls, and must place them alike.
 * A group with the default placement may only all-reduce, so its first round makes this check. */
pslite_status group_declare_placement(pslite_group *group);

/* Makes the id of a group's call from its number. */
pslite_status group_make_id(const pslite_group *group, uint64_t number, uint64_t *id,
                            struct error *error);

/* From `landed`: adds the last flights, after which the operation can't be given up. */
void operation_commit(struct operation *operation, size_t flight_count);

/* Takes over the operation. If it fails, nothing was sent and nothing is called. */
pslite_status operation_start(struct operation *operation, double deadline, pslite_ticket **ticket,
                              struct error *error);

/* abort.c: has every server fail the operation, for the reason in its `failure`. */
void operation_abort(const struct operation *operation);

/* abort.c: tells a replacement which calls have failed, since other workers may yet come to them.
 */
void group_hear_of_server(void *context, int rank, pslite_peer_state state);

#endif
