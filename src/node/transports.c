#include "node/transports.h"

#include "node/embedded.h"
#include "node/shard_keeping.h"
#include "transport/client/client.h"
#include "transport/server/server.h"

pslite_status transports_choose_vans(pslite_node *node, struct error *error) {
  return vans_create(&node->settings, &node->hosts, node->log, node->memory, &node->vans, error);
}

static void report_epoch(pslite_node *node, uint64_t epoch) {
  control_report_epoch(node->control, epoch);
}

static void report_cut(pslite_node *node, const struct cut *cut) {
  control_report_cut(node->control, cut);
}

static void report_follower_cut(pslite_node *node, const struct cut *cut) {
  struct cut marked = *cut;
  marked.is_between_servers = true;
  control_report_cut(node->control, &marked);
}

static pslite_status make_transport(pslite_node *node, unsigned role, struct transport **made,
                                    struct error *error) {
  struct transport_config config = {.role = node->settings.is_guest ? PSLITE_GUEST : role,
                                    .settings = &node->settings,
                                    .log = node->log,
                                    .trace = node->trace,
                                    .memory = node->memory,
                                    .vans = node->vans,
                                    .executor = node->executor,
                                    .peer_executor = node->peer_executor,
                                    .wakeup = &node->wakeup,
                                    .node = node,
                                    .cluster = node->cluster,
                                    .report_cut = report_cut,
                                    .report_epoch = report_epoch};
  if (!(node->settings.roles & role))
    return PSLITE_OK;
  if (role != PSLITE_SERVER)
    return client_create(&config, made, error);
  pslite_status status = server_create(&config, made, error);
  config.trace = NULL;
  config.report_cut = report_follower_cut;
  return status == PSLITE_OK ? shard_keeping_create(node, &config, error) : status;
}

pslite_status transports_create(pslite_node *node, struct error *error) {
  /* The server listens before an embedded scheduler does, and leaves descriptors for it. With this
   * fixed order, the same descriptors are counted on every run. */
  vans_leave_descriptors(node->vans, embedded_descriptors(&node->settings));
  pslite_status status = make_transport(node, PSLITE_SERVER, &node->server, error);
  vans_leave_descriptors(node->vans, 0);
  return status == PSLITE_OK ? make_transport(node, PSLITE_WORKER, &node->worker, error) : status;
}
