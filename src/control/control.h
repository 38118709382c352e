/* A node's end of the control plane, a star round the scheduler: joining, ranks, barriers,
 * liveness, commands and finishing. It has its own thread. On the scheduler's node it also runs the
 * scheduler itself, so that every role is used the same way. Any thread may call. */
#ifndef PSLITE_CONTROL_CONTROL_H
#define PSLITE_CONTROL_CONTROL_H

#include "base/error.h"
#include "net/net.h"

#define JOB_SECRET_SIZE 32
#define CONTROL_MAX_ADDRESSES (64 * KIB)

struct control;

/* A node as the others see it. */
struct member {
  unsigned roles;
  int server_rank; /* -1 without that role */
  int worker_rank;
  uint32_t incarnation; /* 0, and higher for each replacement */
  bool lost;
  bool finished;          /* a worker that is in control_finish; only servers are kept informed */
  bool departed;          /* it counts as lost, but had finished: that is no failure of the job */
  bool follows_scheduler; /* as in struct hosts; `host` is then as this node reached that host */
  unsigned threads;
  const char *host;    /* numeric */
  const char *machine; /* its net_machine_id */
  /* How to reach a server's vans; opaque text. Only workers are told it: "" elsewhere. */
  const char *addresses;
};

/* "server 1 at 192.0.2.1", "server 0 and worker 0 at ...", or without ranks "a worker at ...". */
struct member_name {
  char text[64 + HOST_CAPACITY];
};
struct member_name roster_name(const struct member *member);

/* A command or a reply. The pointers are valid during the call that passes it. */
struct control_message {
  uint64_t id;   /* the sender's number for the command; for a received command, the handle */
  unsigned role; /* addressees when sending; where it comes from when receiving */
  int rank;
  uint32_t app;
  int32_t command;
  pslite_status status; /* of a reply; after a failure the body is the message */
  const void *body;
  size_t body_size;
};

/* A worker's or a server's word to the other, that their link can't be made. */
struct cut {
  unsigned role; /* these three are the addressee's when sending, and the origin's when receiving */
  int rank;
  uint32_t incarnation;
  const char *reason;
  /* Otherwise the origin has given the addressee up. A worker in doubt goes on trying, and leaves
   * the verdict to the server, or to the scheduler if the server's connection has closed too. */
  bool is_doubt;
  unsigned link_index; /* of a doubt: the link, and the attempt that last made it */
  uint32_t attempt;
};

/* What a node adds to the job's status. */
struct control_report {
  pslite_stats stats;
  pslite_stats earlier_stats;
  int64_t interval;
  int64_t worker_idle;
  int64_t server_idle;
  size_t van_count;
  const char *vans[MAX_VANS];
  uint32_t van_peers[MAX_VANS];
};

/* All run on the control thread, with no lock held, and must not block. They may call the control
 * functions that don't block. None but `tick` and `report` runs before control_join has succeeded.
 */
struct control_events {
  /* A node, perhaps the scheduler, was lost: `message` says who, where and why. */
  void (*lost)(void *context, const struct member *member, const char *message);
  /* A replacement has taken a lost node's ranks. It is starting: a server accepts links soon. */
  void (*replaced)(void *context, const struct member *member);
  /* Optional. A worker has called control_finish. */
  void (*finished)(void *context, const struct member *member);
  /* Optional. */
  void (*cut)(void *context, const struct cut *cut);
  /* Answer with control_reply. */
  void (*command)(void *context, const struct control_message *command);
  /* One addressee's reply to our command `id`, or its failure. `last` is set exactly once for each
   * command, also when the scheduler is lost. */
  void (*reply)(void *context, const struct control_message *reply, bool last);
  /* About four times a second, and at least eight times in each peer timeout. */
  void (*tick)(void *context);
  /* Optional. Somebody asks for the job's status; `report` starts as zeros. */
  void (*report)(void *context, struct control_report *report);
};

/* The pointers outlive the control. */
struct control_config {
  const struct settings *settings;
  const struct hosts *hosts;
  struct log *log;
  const struct control_events *events;
  void *context;
  int64_t start_deadline;
};

/* What the job tells a node that has joined. Valid until control_close. */
struct control_job {
  struct member self;
  uint8_t secret[JOB_SECRET_SIZE]; /* that data links must prove */
};

pslite_status control_open(const struct control_config *config, struct control **result,
                           struct error *error);

/* On the scheduler's node, before control_stop: the port that it has taken. */
int control_port(const struct control *control);

/* Blocks until every node has joined, saying every few seconds what it waits for. A node that
 * already knows that it can't run passes its message as `failure`, else NULL: it tells the
 * scheduler, if it can reach it within a few seconds, so that the others fail with that message
 * rather than wait. Returns REFUSED, TIMED_OUT, PEER_LOST or the like. */
pslite_status control_join(struct control *control, const char *addresses, const char *failure,
                           const struct control_job **job, struct error *error);

/* The second half of starting: blocks until every node has its links. With a `failure` it returns
 * at once, and every other node's start fails with that message. A replacement doesn't wait for the
 * others, and its failure is only its loss. */
pslite_status control_ready(struct control *control, const char *failure, struct error *error);

/* Why the start has failed meanwhile, or PSLITE_OK. Doesn't block. */
pslite_status control_start_failure(struct control *control, struct error *error);

/* Calls `visit` with the current holder of a rank, under control's lock. After control_join. */
void control_visit_member(struct control *control, unsigned role, int rank,
                          void (*visit)(void *context, const struct member *member), void *context);

/* Blocks. Fails, naming the node, if one that it needs is lost and not replaced within the rejoin
 * timeout, or has called control_finish and so will never come (PSLITE_DEADLOCK). */
pslite_status control_barrier(struct control *control, unsigned roles, struct error *error);

/* PSLITE_INVALID if a worker has declared another `placement` for the application. Unless this node
 * has heard of one, it blocks until the scheduler has answered, or is lost. */
pslite_status control_declare(struct control *control, uint32_t app, const char *placement,
                              struct error *error);

/* Doesn't block. The report waits for the job to start, and is dropped once the scheduler is lost.
 */
void control_report_cut(struct control *control, const struct cut *cut);

/* Neither blocks. The caller has checked the addressees and the size. */
pslite_status control_send(struct control *control, const struct control_message *command,
                           struct error *error);
pslite_status control_reply(struct control *control, const struct control_message *reply,
                            struct error *error);

/* Blocks until every node has called it or is lost; events go on meanwhile. PSLITE_PEER_LOST if one
 * was lost and not replaced, or at once if the scheduler is. PSLITE_PENDING at `deadline`, which is
 * kept to within a tick. */
pslite_status control_finish(struct control *control, int64_t deadline, struct error *error);

/* Ends the thread, so that no event follows; the other calls then fail with PSLITE_FINISHED. Before
 * control_finish has returned, the others see this node as lost, with `reason` if it isn't NULL. */
void control_stop(struct control *control, const char *reason);

/* For any thread, events included. The control thread soon reports every member as lost, this one
 * too, and leaves the job. `reason` is not copied. */
void control_resign(struct control *control, const char *reason);

/* As control_stop, during control_finish or after its deadline: the others see no failure. */
void control_depart(struct control *control);

/* Stops it if need be, and frees it. NULL is allowed. */
void control_close(struct control *control);

#endif
