/* One node of a job. It owns the control plane, the view of the cluster, the memory, the vans and
 * the transports, and connects them. start.c builds it, and end.c takes it apart. Unless a comment
 * says otherwise, the fields do not change after pslite_start has returned. */
#ifndef PSLITE_NODE_NODE_H
#define PSLITE_NODE_NODE_H

#include "base/error.h"
#include "base/executor.h"
#include "base/interrupt.h"
#include "base/list.h"
#include "control/control.h"
#include "node/meter.h"
#include "pslite/ticket.h"

/* How often a waiting thread checks a condition for which nothing raises the wakeup. */
#define NODE_POLL_TIME (50 * MILLISECOND)

struct keeper;
struct transport;

/* An object of a higher layer, such as a pslite_worker, that must end together with the node. */
struct node_part {
  struct node_part *next;
  /* Optional, together with `is_idle`. Blocks until the part is idle. Returns the first failure
   * that was reported to no ticket and no callback. */
  pslite_status (*finish)(struct node_part *part, struct error *error);
  bool (*is_idle)(struct node_part *part);
  /* Optional. Runs on the node's `peer_executor`. */
  void (*server_changed)(struct node_part *part, int rank, pslite_peer_state state);
  /* Optional. Runs on that thread too, on a worker, after the cluster has got a new shard map. */
  void (*map_changed)(struct node_part *part);
  /* Optional. Whether the next barrier must be a restart; see control_restart_count. */
  bool (*needs_restart)(struct node_part *part);
  /* Optional. Runs when the node begins to end, before its transports close. */
  void (*stop)(struct node_part *part);
  void (*destroy)(struct node_part *part);
};

struct pslite_node {
  const bool *fork_marker; /* points to true here, and to false in a forked child */
  pslite_options options;
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  struct trace *trace; /* may be NULL */
  struct memory *memory;
  struct executor *executor; /* the callback thread */
  /* The thread that runs `worker_changed` and `server_changed`. It is not the callback thread,
   * because a callback may be waiting for a request that those functions will fail. NULL on the
   * scheduler. */
  struct executor *peer_executor;
  struct embedded *embedded; /* the scheduler, if it runs inside this node; else NULL */
  struct control *control;
  const struct control_job *job;
  struct command_sender *command_sender;
  struct command_receiver *command_receiver;
  struct cluster *cluster;
  struct vans *vans;
  struct transport *worker; /* NULL without that role */
  struct transport *server;
  struct keeper *keeper; /* these two are NULL unless the node is a server */
  struct shard_keeping *shard_keeping;

  /* Any thread may use these. */
  struct wakeup wakeup; /* for threads that wait without driving the transport */
  _Atomic(struct node_part *) parts;
  struct transport *_Atomic peers; /* a server's client of the other servers, once it needs one */
  _Atomic(struct end_callback *) end_callbacks; /* of pslite_at_end */
  bool has_departed;                            /* only the thread that finishes touches it */
  atomic_bool takes_no_requests;
  atomic_uint holds; /* on the memory: one for the node, and one for each pslite_hold_memory */

  /* Only the control thread uses these. */
  int64_t trimmed_at;
  struct meter meter;
};

/* The failing path of node_check. */
pslite_status node_refuse_call(const pslite_node *node, const char *call, struct error *error);

/* The first step of a public call. It refuses NULL, and a node that was inherited through fork. */
static inline pslite_status node_check(const pslite_node *node, const char *call,
                                       struct error *error) {
  return LIKELY(node && *node->fork_marker) ? PSLITE_OK : node_refuse_call(node, call, error);
}

/* Fails on a guest. `what` names what a guest takes no part in, such as "barriers". */
pslite_status node_refuse_guest(const pslite_node *node, const char *what, struct error *error);

/* A public call that can be interrupted through pslite_options.interrupted runs between these two.
 * The second returns `status`, or PSLITE_CANCELLED after an interrupt. An interrupt makes the node
 * leave the job, even if the wait ended at the same moment. */
void node_begin_blocking(const pslite_node *node, struct interrupt *interrupt);
pslite_status node_end_blocking(struct interrupt *interrupt, pslite_status status, const char *call,
                                struct error *error);

/* How long a server may leave a first request unanswered, before it is taken to lack the handler.
 * With replicas, that includes the time in which a silent server is found and succeeded. */
int64_t node_hosting_timeout(const pslite_node *node);

pslite_stats node_stats(pslite_node *node);

/* Adds a part, which the node then finishes and destroys when it ends. Any thread may call. */
void node_adopt(pslite_node *node, struct node_part *part);

/* Returns the first part that was adopted with this `destroy`, or NULL. So two threads that each
 * adopt a part of one kind go on with the same one. */
struct node_part *node_find_part(pslite_node *node, void (*destroy)(struct node_part *part));

/* Calls `act` on the worker's transport and then on the server's, where the node has them. */
void node_each_transport(pslite_node *node, void (*act)(struct transport *transport));

/* Refuses a wait of `seconds` that would block the thread that is needed to end it. */
pslite_status node_check_wait(const pslite_node *node, bool ends_on_callback_thread, double seconds,
                              const char *call, struct error *error);

/* Blocks until `done` returns true, and returns false if `deadline` comes first. Whoever makes
 * `done` true must raise the node's wakeup. With `on_data_path`, that happens when a request
 * completes, and the waiting thread drives the transport meanwhile. */
bool node_wait(pslite_node *node, bool on_data_path, bool (*done)(void *context), void *context,
               int64_t deadline);

#endif
