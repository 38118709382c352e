/* A call is a worker's request to one server over one route, from its issue to its reply. */
#ifndef PSLITE_TRANSPORT_CALL_H
#define PSLITE_TRANSPORT_CALL_H

#include "pslite/worker.h"
#include "transport/lane.h"
#include "transport/message.h"
#include "transport/transport.h"

struct route;

enum call_state {
  CALL_POSTED,
  CALL_PARKED,
  CALL_LINKED,
  CALL_DOOMED,
  CALL_ENDED /* its completion is ready, or has run */
};

struct call {
  /* The owner fills these in, and of `request` the part that message.h names, but for `chunked`
   * and `ipc`. */
  struct route *route;
  const struct wire_type_name *type; /* of the values; NULL where it is not declared */
  struct outgoing request;
  const struct piece *out;     /* where a pull's values go; NULL: into `answer` */
  uint64_t out_size;           /* what they must add up to, or with `any_lengths` at most */
  const uint64_t *out_lengths; /* NULL: all equal */
  const struct device_values *out_device; /* where `out` is on a GPU */
  bool any_lengths;
  bool unattended; /* nobody is expected to wait for it */
  int64_t deadline;
  /* Runs once, on the lane's driver, with no lock held. Its argument is `task`. */
  void (*done)(struct task *task);

  /* The outcome. The owner clears the failure and returns the buffers; all start out empty. */
  struct failure failure;
  pslite_fate fate;
  uint64_t answer_size;
  struct buffer answer;
  struct buffer answer_lengths; /* empty where they are all equal */

  /* The transport's. */
  struct task task;
  enum call_state state;
  struct list entry;
  struct link *link;
  struct reply *reply;
  bool is_seen_early;     /* the handler sees its values before they are whole */
  pslite_status stopping; /* CANCELLED or TIMED_OUT, once it is */
  int64_t stopping_since;
  struct timer timer;
  int64_t traced_from;
};

/* The routes to a server are fixed by transport_start. A key must always take the same one. */
unsigned transport_route_count(const struct transport *transport, int server);
void transport_list_routes(const struct transport *transport, int server, struct route **routes);

/* The traits that memory needs to go over every link without a copy; see van_ops.reach. */
unsigned transport_reach(struct transport *transport);

/* How many calls have not begun to leave, about. */
uint64_t transport_unsent(struct transport *transport);

void call_issue(struct call *call);

/* For a request with nothing to send: only runs `done`, as if the route had answered. */
void call_skip(struct call *call);

/* Runs `task` under the call's lane's lock, after its issue. */
void call_post(struct call *call, struct task *task);

/* From such a task: makes the call end soon, unless it has. */
void call_cancel(struct call *call);

/* ---- Between call.c and reply.c ---- */

void call_end(struct call *call);

/* Records the call's failure, as this thread's message with the server's name before it. */
void call_fail(struct call *call, pslite_status status);

/* Frees the slot of a reply that has come. Returns its call, or NULL if that has ended already. */
struct call *call_answered(struct link *link, uint32_t id);

/* The call that a reply is for, as above. False, and a broken link, if no such reply is due. */
bool call_find(struct link *link, uint32_t id, struct call **call);

/* A reply as it arrives. */
struct reply {
  struct incoming incoming;
  struct call *call; /* NULL: nobody wants it */
  struct piece piece;
  struct list spare, made;
};

struct incoming *reply_begin(struct link *link, const struct wire_message *wire);
void reply_choose(struct link *link, struct incoming *message);
void reply_arrived(struct link *link, struct incoming *message);
void reply_recycle(struct link *link, struct incoming *message);

/* A reply with no payload. */
void reply_done(struct link *link, uint32_t id);

#endif
