/* A call is a client's request to one server over one route. It ends exactly once: with its reply,
 * a cancel, its deadline, or the loss of its link. */
#ifndef PSLITE_TRANSPORT_CLIENT_CALL_H
#define PSLITE_TRANSPORT_CLIENT_CALL_H

#include "pslite/worker.h"
#include "transport/client/route.h"
#include "transport/client/routing.h"
#include "transport/client/sequence.h"

enum call_state {
  CALL_POSTED,   /* on its way to its lane */
  CALL_WAITING,  /* for its route's link, or for the server to have a handler */
  CALL_LINKED,   /* it is being sent, or awaits its reply */
  CALL_UNLINKED, /* its link broke; it waits briefly to learn whether the server has died */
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
  struct list entry; /* in one of its route's lists */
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

/* ---- For the owner, from any thread ---- */

void call_issue(struct call *call);

/* For a request with nothing to send: only runs `done`, as if the server had answered. */
void call_skip(struct call *call);

/* Runs `task` under the lock of the call's lane, after the call's issue. */
void call_post(struct call *call, struct task *task);

/* From such a task: makes the call end soon, unless it has ended. */
void call_cancel(struct call *call);

/* ---- For this folder, under the lane's lock ---- */

/* Records the call's first failure. Its message names the operation and the server. */
COLD void call_fail(struct call *call, pslite_status status, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* The same for a call that has a `stop_status`. */
void call_fail_as_stopped(struct call *call);

void call_end(struct call *call);

/* Sends those of the route's waiting calls that can go now, and fails those that never will. */
void calls_send_waiting(struct client_route *route);

/* The link has stopped, so its calls end or become CALL_UNLINKED. */
void calls_leave_link(struct link *link);

/* The route is up again, so its unlinked calls end with the failure of their link. */
void calls_end_unlinked(struct client_route *route);

/* Fails the route's waiting and unlinked calls. */
void calls_fail_all(struct client_route *route, pslite_status status, const char *reason);

/* The side's `stream_failed`. */
void call_stream_failed(struct link *link, struct outgoing *message, pslite_status status,
                        const char *reason);

#endif
