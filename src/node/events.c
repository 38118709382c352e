#include "node/events.h"

#include "node/command_receiver.h"
#include "node/command_sender.h"
#include "node/shard_keeping.h"
#include "node/transports.h"
#include "transport/server/guests.h"
#include "transport/server/server.h"

#include <stdlib.h>

/* ---- Changes of the cluster ---- */

/* A change, on its way to the thread that tells the application. */
struct notice {
  struct task task;
  pslite_node *node;
  unsigned role;
  int rank;
  pslite_peer_state state;
};

static void tell_options(struct task *task) {
  struct notice *notice = CONTAINER_OF(task, struct notice, task);
  const pslite_options *options = &notice->node->options;
  options->peer_changed(options->context, notice->role, notice->rank, notice->state);
  free(notice);
}

static void tell_handlers(struct task *task) {
  struct notice *notice = CONTAINER_OF(task, struct notice, task);
  services_report_worker(notice->node->server, notice->rank, notice->state);
  free(notice);
}

static void tell_parts(struct task *task) {
  struct notice *notice = CONTAINER_OF(task, struct notice, task);
  for (struct node_part *part = atomic_load(&notice->node->parts); part; part = part->next)
    if (part->server_changed)
      part->server_changed(part, notice->rank, notice->state);
  free(notice);
}

static void tell_parts_of_map(struct task *task) {
  struct notice *notice = CONTAINER_OF(task, struct notice, task);
  for (struct node_part *part = atomic_load(&notice->node->parts); part; part = part->next)
    if (part->map_changed)
      part->map_changed(part);
  free(notice);
}

static void post(struct executor *executor, struct notice notice) {
  struct notice *copy = malloc(sizeof *copy);
  if (!copy) {
    control_resign(notice.node->control, "it had no memory to tell its program of a lost node");
    return;
  }
  *copy = notice;
  executor_post(executor, &copy->task);
}

static void tell_application(pslite_node *node, unsigned role, int rank, pslite_peer_state state) {
  if (node->options.peer_changed && state != PSLITE_PEER_STATE_FINISHED)
    post(node->executor, (struct notice){{.run = tell_options}, node, role, rank, state});
  if (role == PSLITE_WORKER && node->server)
    post(node->peer_executor, (struct notice){{.run = tell_handlers}, node, role, rank, state});
  if (role == PSLITE_SERVER && node->worker)
    post(node->peer_executor, (struct notice){{.run = tell_parts}, node, role, rank, state});
}

static void on_guest_gone(pslite_node *node, const struct member *guest) {
  pslite_peer_state state =
      guest->state == MEMBER_LOST ? PSLITE_PEER_STATE_LOST : PSLITE_PEER_STATE_FINISHED;
  if (!guests_report_gone(node->server, (int)guest->incarnation, state))
    control_resign(node->control, "it had no memory to tell its handlers that a guest has gone");
}

/* The transports hear first, so that whatever the application does in response already works. A
 * member's departure is no failure, so the application does not hear of it. */
void node_on_member_change(void *context, const struct member *member, enum member_change change) {
  pslite_node *node = context;
  if (member->role == PSLITE_GUEST) {
    on_guest_gone(node, member);
    return;
  }
  if (node->worker)
    transport_read_cluster(node->worker);
  if (node->server)
    transport_read_cluster(node->server);
  if (atomic_load(&node->peers))
    transport_read_cluster(node->peers);
  if (change == CHANGE_MAP && node->worker)
    post(node->peer_executor, (struct notice){.task.run = tell_parts_of_map, .node = node});
  if (change == CHANGE_LOST)
    tell_application(node, member->role, member->rank, PSLITE_PEER_STATE_LOST);
  else if (change == CHANGE_REPLACED)
    tell_application(node, member->role, member->rank, PSLITE_PEER_STATE_ALIVE);
  else if (change == CHANGE_FINISHED && member->state == MEMBER_ALIVE)
    tell_application(node, member->role, member->rank, PSLITE_PEER_STATE_FINISHED);
}

/* ---- Events of the control plane ---- */

static void on_cut(void *context, const struct cut *cut) {
  pslite_node *node = context;
  transport_hear_cut(
      cut->role == PSLITE_SERVER && !cut->is_between_servers ? node->worker : node->server, cut);
}

static void on_command(void *context, const struct control_message *command) {
  command_receiver_on_command(((pslite_node *)context)->command_receiver, command);
}

static void on_reply(void *context, const struct control_message *reply, bool last) {
  command_sender_on_reply(((pslite_node *)context)->command_sender, reply, last);
}

static void on_tick(void *context) {
  pslite_node *node = context;
  node_each_transport(node, transport_tick);
  if (atomic_load(&node->peers))
    transport_tick(node->peers);
  int64_t now = clock_now();
  meter_tick(node, now);
  if (now - node->trimmed_at >= SECOND) {
    node->trimmed_at = now;
    memory_trim(node->memory);
  }
}

static void on_report(void *context, struct control_report *report) {
  meter_report(context, report);
}

/* The thread that starts the node waits in control_join meanwhile, so the control thread is the
 * only one that uses the node. */
static pslite_status on_counted(void *context, int server_count, int worker_count, bool encrypt,
                                struct error *error) {
  pslite_node *node = context;
  node->settings.server_count = server_count;
  node->settings.worker_count = worker_count;
  node->settings.encrypt = encrypt;
  pslite_status status = cluster_set_counts(node->cluster, server_count, worker_count, error);
  if (status == PSLITE_OK)
    status = transports_choose_vans(node, error);
  return status == PSLITE_OK ? transports_create(node, error) : status;
}

static void on_plan(void *context, struct shard_plan *plan) {
  shard_keeping_take_plan(context, plan);
}

static void on_resumed(void *context) {
  pslite_node *node = context;
  if (node->keeper)
    keeper_repeat_reports(node->keeper);
}

static const char *on_addresses(void *context) {
  return server_addresses(((pslite_node *)context)->server);
}

const struct control_events node_control_events = {.plan = on_plan,
                                                   .resumed = on_resumed,
                                                   .cut = on_cut,
                                                   .command = on_command,
                                                   .reply = on_reply,
                                                   .tick = on_tick,
                                                   .report = on_report,
                                                   .counted = on_counted,
                                                   .addresses = on_addresses};
