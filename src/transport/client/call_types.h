/* The state of a call (see call.h). */
#ifndef PSLITE_TRANSPORT_CLIENT_CALL_TYPES_H
#define PSLITE_TRANSPORT_CLIENT_CALL_TYPES_H

#include "pslite/worker.h"
#include "transport/client/route.h"
#include "transport/client/routing.h"
#include "transport/client/sequence.h"

enum call_state {
  CALL_POSTED,   /* on its way to its lane */
  CALL_WAITING,  /* for its route's link, for the server to have a handler, or for a new map */
  CALL_LINKED,   /* it is being sent, or awaits its reply */
  CALL_UNLINKED, /* its link broke; it waits briefly to learn whether the server has died */
  CALL_DIVIDED,  /* its keys have several owners now, and it waits for a sub-call to each */
  CALL_MOVED,    /* it will end with STATUS_MOVED when the client has a newer map */
  CALL_ENDED     /* `done` is queued, or has run */
};

struct call {
  /* The owner fills these in. Of `request`, it fills in the owner's part, except `is_chunked` and
   * `ipc`, which depend on the server's handler. */
  struct client_route *route;
  /* NULL if the call is never held or sent again, and its wire extension is the owner's affair.
   * Otherwise the extension has the epoch of the map by which the owner chose `route`. */
  const struct routing *routing;
  const struct wire_type_name *type; /* of the values; NULL if it is not declared */
  struct outgoing request;
  const struct piece *out;          /* where a pull's values go; NULL for `answer` */
  uint64_t out_size;                /* their size, or with `any_lengths` their greatest size */
  const uint64_t *out_lengths;      /* NULL if they are all equal */
  const struct gpu_values *out_gpu; /* NULL unless `out` is on a GPU */
  bool any_lengths;
  bool is_unattended; /* no thread is expected to wait for it */
  int64_t deadline;
  /* Runs once, on the lane's driver, with no lock held. Its argument is `task`. */
  void (*done)(struct task *task);

  /* The outcome. The failure and the buffers start out empty, and the owner empties them again. */
  struct failure failure;
  pslite_fate fate;
  bool has_wrong_epoch; /* the server refused it, because its shard map has another epoch */
  uint64_t answer_size;
  struct buffer answer;
  struct buffer answer_lengths; /* empty if they are all equal */

  /* The rest belongs to this folder, under the lane's lock. */
  struct task task;
  enum call_state state;
  struct client_route *taken_route; /* `route` at first, and always on the same lane */
  struct list entry;                /* in one of that route's lists, or in the lane's `moved` */
  uint64_t stamp;                   /* the order of its issue among the calls of its lane */
  const struct piece *first_piece;  /* of the values */
  struct sequence sequence;         /* its number is 0 unless this call has opened it */
  struct call *parent;              /* of a sub-call; otherwise NULL */
  struct division *division;        /* in the state CALL_DIVIDED */
  bool is_awaited;                  /* it counts in its lane's `awaited_calls` */
  bool may_be_handled;              /* by a server to which it was sent earlier */
  uint8_t lost_links;
  struct link *link;
  struct reply *reply;
  bool is_seen_early;        /* the handler sees its values before they are whole */
  pslite_status stop_status; /* PSLITE_CANCELLED or PSLITE_TIMED_OUT, once it is being stopped */
  int64_t stopping_since;
  struct timer timer;
  int64_t traced_from;
};

/* A reply while it arrives. reply.c owns it. */
struct reply {
  struct incoming incoming;
  struct call *call; /* NULL if its call has ended */
  struct piece piece;
  struct free_entry entry;
};

static inline struct route *call_route(const struct call *call) {
  return &call->taken_route->dialer.route;
}

static inline struct lane *call_lane(const struct call *call) {
  return call_route(call)->lane;
}

static inline uint64_t call_epoch(const struct call *call) {
  return call->request.wire.extension.epoch;
}

static inline struct lengths call_answer_lengths(const struct call *call) {
  return lengths_of((const uint64_t *)(void *)call->answer_lengths.address, call->answer_size,
                    call->request.wire.key_count);
}

static inline bool call_is_routed(const struct call *call, enum worker_routing kind) {
  return call->routing && call->routing->kind == kind;
}

/* Whether the call goes wherever its keys' shards go. */
static inline bool call_follows_map(const struct call *call) {
  return call->routing && routing_follows_map(call->routing);
}

#endif
