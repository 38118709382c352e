/* The short public calls on a running node, which check their arguments and then ask one of its
 * parts. */
#include "base/sized.h"
#include "node/node.h"
#include "pslite/memory.h"
#include "transport/transport.h"

#include <stdio.h>

unsigned pslite_roles(const pslite_node *node) {
  if (!node)
    return 0;
  return node->settings.is_guest ? PSLITE_GUEST : node->settings.roles;
}

int pslite_rank(const pslite_node *node, unsigned role) {
  if (!(pslite_roles(node) & role))
    return -1;
  if (role == PSLITE_SCHEDULER)
    return 0;
  if (role == PSLITE_GUEST)
    return (int)node->job->self.incarnation;
  return role == PSLITE_SERVER   ? node->job->self.server_rank
         : role == PSLITE_WORKER ? node->job->self.worker_rank
                                 : -1;
}

int pslite_count(const pslite_node *node, unsigned role) {
  if (!node)
    return 0;
  if (role == PSLITE_SERVER)
    return cluster_count(node->cluster, PSLITE_SERVER);
  if (role == PSLITE_GUEST)
    return *node->fork_marker ? cluster_count_guests(node->cluster) : 0;
  return role == PSLITE_WORKER ? node->settings.worker_count : role == PSLITE_SCHEDULER;
}

static bool needs_restart(pslite_node *node) {
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
    if (part->needs_restart && part->needs_restart(part))
      return true;
  return false;
}

pslite_status pslite_barrier(pslite_node *node, unsigned roles) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (node_refuse_guest(node, "barriers", &thread_error))
    return FAIL(&thread_error, PSLITE_INVALID, "%s: %s", __func__, thread_error.text);
  if ((roles & ~(unsigned)EVERY_ROLE) || !(roles & node->settings.roles))
    return FAIL(
        &thread_error, PSLITE_INVALID,
        "pslite_barrier: `roles` is %#x, but must be a set of roles with one of this node's",
        roles);
  status = node_check_wait(node, false, PSLITE_FOREVER, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (node->worker)
    transport_urge(node->worker);
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  status = control_barrier(node->control, roles, needs_restart(node), &thread_error);
  return node_end_blocking(&interrupt, status, __func__, &thread_error);
}

static pslite_peer_state peer_state_of(const pslite_node *node, const struct member *member) {
  if (member->reported_state == MEMBER_DEPARTED)
    return PSLITE_PEER_STATE_FINISHED;
  if (member_counts_as_gone(member))
    return PSLITE_PEER_STATE_LOST;
  /* Only servers are told of every worker that finishes. */
  return member->has_finished && node->server ? PSLITE_PEER_STATE_FINISHED
                                              : PSLITE_PEER_STATE_ALIVE;
}

pslite_status pslite_get_peer(pslite_node *node, unsigned role, int rank,
                              pslite_peer_info *theirs) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (role == PSLITE_GUEST || rank < 0 || rank >= pslite_count(node, role))
    return FAIL(&thread_error, PSLITE_INVALID,
                "pslite_get_peer: the job has no node of role %#x and rank %d", role, rank);
  struct member member = cluster_member(node->cluster, role, rank);
  pslite_peer_info info = {.struct_size = sizeof info,
                           .state = peer_state_of(node, &member),
                           .incarnation = member.incarnation,
                           .lacks_values = role == PSLITE_SERVER && member.lacks_values};
  (void)snprintf(info.address, sizeof info.address, "%s", member.host);
  struct transport *transport = role == PSLITE_SERVER ? node->worker : node->server;
  if (transport && role != PSLITE_SCHEDULER)
    info.van = transport_van(transport, role, rank);
  return sized_write(theirs, &info, sizeof info, "pslite_peer_info", &thread_error);
}

pslite_status pslite_get_stats(pslite_node *node, pslite_stats *theirs) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  pslite_stats stats = node_stats(node);
  return sized_write(theirs, &stats, sizeof stats, "pslite_stats", &thread_error);
}

const char *pslite_get_step(pslite_node *node, pslite_step step) {
  return node && *node->fork_marker ? log_step_message(node->log, step) : NULL;
}

pslite_status pslite_alloc(pslite_node *node, size_t size, void **address) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (!address)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_alloc: `address` is NULL");
  *address = NULL;
  return status == PSLITE_OK ? memory_alloc(node->memory, size, address, &thread_error) : status;
}

pslite_status pslite_free(pslite_node *node, void *address) {
  pslite_status status = node_check(node, __func__, &thread_error);
  return status == PSLITE_OK ? memory_free(node->memory, address, &thread_error) : status;
}

pslite_status pslite_register(pslite_node *node, const void *address, size_t size) {
  pslite_status status = node_check(node, __func__, &thread_error);
  return status == PSLITE_OK ? memory_register(node->memory, address, size, &thread_error) : status;
}

pslite_status pslite_deregister(pslite_node *node, const void *address, size_t size) {
  pslite_status status = node_check(node, __func__, &thread_error);
  return status == PSLITE_OK ? memory_deregister(node->memory, address, size, &thread_error)
                             : status;
}
