/* The small functions of node.h that the other files of this folder build on. */
#include "node/node.h"

#include "memory/memory.h"
#include "transport/transport.h"

pslite_status node_refuse_call(const pslite_node *node, const char *call, struct error *error) {
  if (!node)
    return FAIL(error, PSLITE_INVALID, "%s: the node is NULL", call);
  return FAIL(error, PSLITE_FORKED,
              "%s: the node belongs to the process that this one was forked from. Use it only "
              "there, or start a node of this process's own",
              call);
}

pslite_status node_refuse_guest(const pslite_node *node, const char *what, struct error *error) {
  if (!node->settings.is_guest)
    return PSLITE_OK;
  return FAIL(error, PSLITE_INVALID,
              "this node is a guest, and a guest takes no part in %s. Use a node from pslite_start",
              what);
}

void node_begin_blocking(const pslite_node *node, struct interrupt *interrupt) {
  *interrupt =
      (struct interrupt){.ask = node->options.interrupted, .context = node->options.context};
  interrupt_begin(interrupt);
}

pslite_status node_end_blocking(struct interrupt *interrupt, pslite_status status, const char *call,
                                struct error *error) {
  interrupt_end(interrupt);
  return interrupt->has_come ? FAIL(error, PSLITE_CANCELLED,
                                    "%s was interrupted, and this node has left the job", call)
                             : status;
}

void node_adopt(pslite_node *node, struct node_part *part) {
  part->next = atomic_load(&node->parts);
  while (!atomic_compare_exchange_weak(&node->parts, &part->next, part)) {
  }
}

struct node_part *node_find_part(pslite_node *node, void (*destroy)(struct node_part *part)) {
  struct node_part *first = NULL;
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
    if (part->destroy == destroy)
      first = part;
  return first;
}

void node_each_transport(pslite_node *node, void (*act)(struct transport *transport)) {
  if (node->worker)
    act(node->worker);
  if (node->server)
    act(node->server);
}

int64_t node_hosting_timeout(const pslite_node *node) {
  const struct settings *settings = &node->settings;
  return cluster_replicas(node->cluster) > 1 ? 3 * settings->peer_timeout + settings->rejoin_timeout
                                             : settings->peer_timeout;
}

pslite_stats node_stats(pslite_node *node) {
  pslite_stats stats = {.struct_size = sizeof stats};
  memory_get_stats(node->memory, &stats);
  if (node->worker)
    transport_add_stats(node->worker, &stats);
  if (node->server)
    transport_add_stats(node->server, &stats);
  return stats;
}
