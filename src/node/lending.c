/* The public calls with which an application lends a thread to a node's transport. */
#include "node/node.h"
#include "pslite/compose.h"
#include "transport/transport.h"

struct need {
  int (*is_needed)(void *context);
  void *context;
};

static bool has_need(void *context) {
  const struct need *need = context;
  return need->is_needed(need->context) != 0;
}

static pslite_status find_transport(pslite_node *node, unsigned role, struct transport **transport,
                                    const char *call, struct error *error) {
  pslite_status status = node_check(node, call, error);
  if (status != PSLITE_OK)
    return status;
  *transport = role == PSLITE_SERVER ? node->server : role == PSLITE_WORKER ? node->worker : NULL;
  if (!*transport)
    return FAIL(error, PSLITE_INVALID,
                "%s: `role` is %u, but must be PSLITE_SERVER or PSLITE_WORKER, and a role of this "
                "node",
                call, role);
  return PSLITE_OK;
}

pslite_status pslite_lend_thread(pslite_node *node, unsigned role, int (*is_needed)(void *context),
                                 void *context) {
  struct transport *transport = NULL;
  pslite_status status = find_transport(node, role, &transport, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!is_needed)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_lend_thread: `is_needed` is NULL");
  status = node_check_wait(node, true, PSLITE_FOREVER, __func__, &thread_error);
  if (status == PSLITE_OK)
    transport_lend(transport, has_need, &(struct need){is_needed, context});
  return status;
}

pslite_status pslite_recall_threads(pslite_node *node, unsigned role) {
  struct transport *transport = NULL;
  pslite_status status = find_transport(node, role, &transport, __func__, &thread_error);
  if (status == PSLITE_OK)
    transport_recall(transport);
  return status;
}
