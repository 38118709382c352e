/* One node: it owns the control plane, the memory, the vans and the transports, and wires them
 * together. The fields are fixed from pslite_start's return, unless marked. */
#ifndef PSLITE_NODE_NODE_H
#define PSLITE_NODE_NODE_H

#include "base/executor.h"
#include "base/list.h"
#include "control/control.h"

struct pslite_node {
  const bool *is_ours; /* on a page that a forked child sees as zeros */
  pslite_options options;
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  struct memory *memory;
  struct executor *executor; /* the callback thread */
  struct control *control;
  const struct control_job *job;
  struct commands *commands;
  struct wakeup wakeup; /* of threads that wait for a ticket without driving a lane */
};

pslite_status node_refuse_call(const pslite_node *node, const char *call);

/* The first step of a public call: refuses NULL, and a node inherited through fork. */
static inline pslite_status node_check(const pslite_node *node, const char *call) {
  return LIKELY(node && *node->is_ours) ? PSLITE_OK : node_refuse_call(node, call);
}

#endif
