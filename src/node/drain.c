/* The public calls by which a node of the job drains a server. */
#include "control/control.h"
#include "node/node.h"

pslite_status pslite_drain(pslite_node *node, int rank) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (node_refuse_guest(node, "drains", &thread_error))
    return FAIL(&thread_error, PSLITE_INVALID, "%s: %s", __func__, thread_error.text);
  if (rank < 0 || rank >= pslite_count(node, PSLITE_SERVER))
    return FAIL(&thread_error, PSLITE_INVALID, "%s: the job has no server %d", __func__, rank);
  status = node_check_wait(node, false, PSLITE_FOREVER, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  status = control_drain(node->control, rank, &thread_error);
  return node_end_blocking(&interrupt, status, __func__, &thread_error);
}

pslite_status pslite_begin_drain(pslite_node *node,
                                 void (*refused)(void *context, const char *reason),
                                 void *context) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!(pslite_roles(node) & PSLITE_SERVER))
    return FAIL(&thread_error, PSLITE_INVALID, "%s: this node is not a server", __func__);
  return control_begin_drain(node->control, (struct drain_listener){refused, context},
                             &thread_error);
}
