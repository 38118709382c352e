#include "node/members.h"

#include "transport/server/server.h"

#include <stdlib.h>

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

/* The transports hear first, so that whatever the application does in response already works. A
 * member's departure is no failure, so the application does not hear of it. */
static void on_change(void *context, const struct member *member, enum member_change change) {
  pslite_node *node = context;
  if (node->worker)
    transport_read_cluster(node->worker);
  if (node->server)
    transport_read_cluster(node->server);
  if (change == CHANGE_LOST)
    tell_application(node, member->role, member->rank, PSLITE_PEER_STATE_LOST);
  else if (change == CHANGE_REPLACED)
    tell_application(node, member->role, member->rank, PSLITE_PEER_STATE_ALIVE);
  else if (change == CHANGE_FINISHED && member->state == MEMBER_ALIVE)
    tell_application(node, member->role, member->rank, PSLITE_PEER_STATE_FINISHED);
}

struct cluster_observer members_observer(pslite_node *node) {
  return (struct cluster_observer){.changed = on_change, .context = node};
}
