#include "node/transport_feed.h"

#include "transport/lane.h"
#include "transport/peer.h"

/* True while this thread holds the cluster's lock and calls transport_meet. */
static _Thread_local bool is_feeding;

void transport_feed_change(pslite_node *node, const struct member *member,
                           enum member_change change) {
  bool is_gone = change == CHANGE_LOST || change == CHANGE_DEPARTED;
  if (member->role == PSLITE_SCHEDULER) {
    if (is_gone && node->worker)
      transport_lose_scheduler(node->worker);
    if (is_gone && node->server)
      transport_lose_scheduler(node->server);
    return;
  }
  struct transport *transport = member->role == PSLITE_SERVER ? node->worker : node->server;
  if (!transport)
    return;
  is_feeding = true;
  transport_meet(transport,
                 &(struct peer_news){member->rank, member->incarnation, member->host,
                                     member->is_on_this_machine ? transport->machine.text : "-",
                                     cluster_observed_addresses(member),
                                     is_gone ? cluster_observed_loss(member) : NULL,
                                     member->threads, member->has_finished});
  is_feeding = false;
}

void transport_feed_cut(struct transport *transport, const struct cut *cut) {
  if (!cut->is_doubt)
    transport_hear_cut(transport, cut->rank, cut->incarnation, cut->reason);
  else if (cut->role == PSLITE_WORKER)
    transport_hear_doubt(transport, cut->rank, cut->incarnation,
                         &(struct doubt){cut->link_index, cut->attempt, cut->reason});
}

/* Once the scheduler has departed, a server that has finished cannot be told from one that has
 * died, so its loss counts as a departure. A worker says on its links that it has finished. */
static void on_lost(pslite_node *node, unsigned role, int rank, uint32_t incarnation,
                    const char *message, const char *reason) {
  bool has_departed = cluster_member(node->cluster, PSLITE_SCHEDULER, 0).state == MEMBER_DEPARTED &&
                      (role == PSLITE_SERVER || transport_has_finished(node->server, rank));
  if (cluster_set_gone(node->cluster, role, rank, incarnation,
                       has_departed ? MEMBER_DEPARTED : MEMBER_LOST, message))
    log_write(node->log, has_departed ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING, "%s", message);
  if (reason)
    control_report_cut(
        node->control,
        &(struct cut){.role = role, .rank = rank, .incarnation = incarnation, .reason = reason});
}

static void on_doubted(pslite_node *node, int server, uint32_t incarnation,
                       const struct doubt *doubt) {
  control_report_cut(node->control, &(struct cut){PSLITE_SERVER, server, incarnation, doubt->reason,
                                                  true, doubt->link_index, doubt->attempt});
}

static void on_finished(pslite_node *node, int worker) {
  if (is_feeding)
    return;
  pthread_mutex_lock(&node->server->peers_lock);
  const struct peer *peer = &node->server->peers[worker];
  uint32_t incarnation = peer->incarnation;
  bool has_finished = peer->finished;
  pthread_mutex_unlock(&node->server->peers_lock);
  if (has_finished)
    cluster_set_finished(node->cluster, worker, incarnation);
}

void transport_feed_configure(struct transport_config *config) {
  config->lost = on_lost;
  config->doubted = on_doubted;
  config->finished = on_finished;
}

void transport_feed_wake_waiters(struct transport *transport) {
  if (!lane_calling || lane_calling->transport != transport)
    transport_spread_news(transport);
}
