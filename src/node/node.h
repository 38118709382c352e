/* One node: it owns the control plane, the memory, the vans and the transports, and wires them
 * together. The fields are fixed from pslite_start's return, unless marked. */
#ifndef PSLITE_NODE_NODE_H
#define PSLITE_NODE_NODE_H

#include "base/error.h"
#include "base/executor.h"
#include "base/interrupt.h"
#include "base/list.h"
#include "control/control.h"
#include "node/meter.h"
#include "pslite/ticket.h"

/* Something of a higher layer's that ends with the node. */
struct node_part {
  struct node_part *next;
  /* Optional, with `is_idle`. Blocks until it is idle, and returns the first failure that nobody
   * watched. */
  pslite_status (*finish)(struct node_part *part, struct error *error);
  bool (*is_idle)(struct node_part *part);
  /* Optional. Runs on the node's `news` thread. */
  void (*server_changed)(struct node_part *part, int rank, pslite_peer_state state);
  void (*destroy)(struct node_part *part);
};

struct pslite_node {
  const bool *is_ours; /* on a page that a forked child sees as zeros */
  pslite_options options;
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  struct trace *trace; /* may be NULL */
  struct memory *memory;
  struct executor *executor; /* the callback thread */
  /* The thread for `worker_changed` and `server_changed`. What those fail may be what a callback
   * waits for. NULL on the scheduler. */
  struct executor *news;
  struct embedded *embedded; /* the scheduler, where it runs here; or NULL */
  struct control *control;
  const struct control_job *job;
  struct commands *commands;
  struct cluster *cluster;
  struct vans *vans;
  struct transport *worker; /* NULL without that role */
  struct transport *server;

  /* Any thread's. */
  struct wakeup wakeup; /* of threads that wait without driving a lane */
  _Atomic(struct node_part *) parts;
  _Atomic(struct farewell *) farewells; /* of pslite_at_end */
  bool has_departed;                    /* the finishing thread's */
  atomic_bool takes_no_requests;
  atomic_uint holds; /* on the memory: the node's own, and those of pslite_hold_memory */

  /* The control thread's. */
  int64_t trimmed_at;
  struct meter meter;
};

pslite_status node_refuse_call(const pslite_node *node, const char *call, struct error *error);

/* The first step of a public call: refuses NULL, and a node inherited through fork. */
static inline pslite_status node_check(const pslite_node *node, const char *call,
                                       struct error *error) {
  return LIKELY(node && *node->is_ours) ? PSLITE_OK : node_refuse_call(node, call, error);
}

/* Bracket a public call that heeds pslite_options.interrupted. The second returns `status`, or
 * PSLITE_CANCELLED after an interrupt, which has made the node leave even if the wait ended too. */
void node_begin_blocking(const pslite_node *node, struct interrupt *interrupt);
pslite_status node_end_blocking(struct interrupt *interrupt, pslite_status status, const char *call,
                                struct error *error);

pslite_stats node_stats(pslite_node *node);

void node_adopt(pslite_node *node, struct node_part *part);

/* Refuses a wait of `seconds` that would hold up the very thread that must end it. */
pslite_status node_check_wait(const pslite_node *node, bool ends_on_callback_thread, double seconds,
                              const char *call, struct error *error);

/* Blocks until `done`; false if `deadline` comes first. Whoever makes it true raises the wakeup.
 * With `on_data_path` that is a call's completion, and the waiter helps by driving the transport.
 */
bool node_wait(pslite_node *node, bool on_data_path, bool (*done)(void *context), void *context,
               int64_t deadline);

#endif
