#include "node/members.h"

#include "base/text.h"
#include "transport/served.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct standing {
  uint32_t incarnation;
  bool lost;
  char *message; /* of its loss */
};

struct members {
  pslite_node *node;
  pthread_mutex_t lock;
  size_t count;
  struct standing standings[]; /* the scheduler, the servers, the workers */
};

struct notice {
  struct task task;
  pslite_node *node;
  unsigned role;
  int rank;
  pslite_peer_state state;
};

pslite_status members_create(pslite_node *node, struct members **created) {
  size_t count = 1 + (size_t)node->settings.server_count + (size_t)node->settings.worker_count;
  struct members *members = calloc(1, sizeof *members + count * sizeof(struct standing));
  if (!members)
    return FAIL(PSLITE_NO_MEMORY, "no memory for the list of the job's %zu nodes", count);
  members->node = node;
  members->count = count;
  pthread_mutex_init(&members->lock, NULL);
  *created = members;
  return PSLITE_OK;
}

void members_destroy(struct members *members) {
  if (!members)
    return;
  for (size_t i = 0; i < members->count; i++)
    free(members->standings[i].message);
  pthread_mutex_destroy(&members->lock);
  free(members);
}

static struct standing *standing_of(struct members *members, unsigned role, int rank) {
  int first = role == PSLITE_SCHEDULER ? 0 : 1;
  if (role == PSLITE_WORKER)
    first += members->node->settings.server_count;
  return &members->standings[first + rank];
}

static void tell_options(struct task *task) {
  struct notice *notice = CONTAINER_OF(task, struct notice, task);
  const pslite_options *options = &notice->node->options;
  options->peer_changed(options->context, notice->role, notice->rank, notice->state);
  free(notice);
}

static void tell_handlers(struct task *task) {
  struct notice *notice = CONTAINER_OF(task, struct notice, task);
  transport_tell_handlers(notice->node->server, notice->rank, notice->state);
  free(notice);
}

static void post(struct executor *executor, struct notice notice) {
  struct notice *copy = malloc(sizeof *copy);
  if (!copy) {
    log_write(notice.node->log, PSLITE_LOG_ERROR, "no memory to tell the application of %s %d",
              role_name(notice.role), notice.rank);
    return;
  }
  *copy = notice;
  executor_post(executor, &copy->task);
}

static void tell_application(pslite_node *node, unsigned role, int rank, pslite_peer_state state) {
  if (node->options.peer_changed && state != PSLITE_PEER_STATE_FINISHED)
    post(node->executor, (struct notice){{.run = tell_options}, node, role, rank, state});
  if (role == PSLITE_WORKER && node->server)
    post(node->news, (struct notice){{.run = tell_handlers}, node, role, rank, state});
}

/* Returns whether this was news. */
static bool note(struct members *members, unsigned role, int rank, uint32_t incarnation,
                 const char *loss, bool tells) {
  struct standing *standing = standing_of(members, role, rank);
  pthread_mutex_lock(&members->lock);
  bool is_news = incarnation > standing->incarnation ||
                 (incarnation == standing->incarnation && loss && !standing->lost);
  if (is_news) {
    free(standing->message);
    *standing = (struct standing){incarnation, loss != NULL, loss ? strdup(loss) : NULL};
  }
  if (is_news && tells)
    tell_application(members->node, role, rank,
                     loss ? PSLITE_PEER_STATE_LOST : PSLITE_PEER_STATE_ALIVE);
  pthread_mutex_unlock(&members->lock);
  return is_news;
}

static void tell_transport(struct transport *transport, const struct member *member, int rank,
                           const char *loss) {
  if (transport && rank >= 0)
    transport_meet(transport, &(struct peer_news){rank, member->incarnation, member->host,
                                                  member->machine, member->addresses, loss});
}

/* The transports hear first, so that what the application does on hearing already works. */
static void spread(struct members *members, const struct member *member, const char *loss,
                   bool tells) {
  pslite_node *node = members->node;
  tell_transport(node->worker, member, member->server_rank, loss);
  tell_transport(node->server, member, member->worker_rank, loss);
  if (member->roles & PSLITE_SCHEDULER) {
    if (loss && node->worker)
      transport_lose_scheduler(node->worker);
    if (loss && node->server)
      transport_lose_scheduler(node->server);
    note(members, PSLITE_SCHEDULER, 0, member->incarnation, loss, tells);
  }
  if (member->server_rank >= 0)
    note(members, PSLITE_SERVER, member->server_rank, member->incarnation, loss, tells);
  if (member->worker_rank >= 0)
    note(members, PSLITE_WORKER, member->worker_rank, member->incarnation, loss, tells);
}

void members_hear(struct members *members, const struct member *member, const char *loss) {
  if (loss)
    log_write(members->node->log, PSLITE_LOG_WARNING, "%s", loss);
  spread(members, member, loss, true);
}

static void introduce(void *context, const struct member *member) {
  bool serves = member->server_rank >= 0;
  char loss[HOST_CAPACITY + 80];
  (void)snprintf(loss, sizeof loss, "%s %d at %s was lost before this node joined",
                 serves ? "server" : "worker", serves ? member->server_rank : member->worker_rank,
                 member->host);
  spread(context, member, member->lost ? loss : NULL, member->lost);
}

void members_introduce(struct members *members) {
  pslite_node *node = members->node;
  for (int rank = 0; node->worker && rank < node->settings.server_count; rank++)
    control_visit_member(node->control, PSLITE_SERVER, rank, introduce, members);
  for (int rank = 0; node->server && rank < node->settings.worker_count; rank++)
    control_visit_member(node->control, PSLITE_WORKER, rank, introduce, members);
}

void members_lose(pslite_node *node, unsigned role, int rank, uint32_t incarnation,
                  const char *message) {
  if (note(node->members, role, rank, incarnation, message, true))
    log_write(node->log, PSLITE_LOG_WARNING, "%s", message);
}

void members_see_finish(pslite_node *node, int worker) {
  tell_application(node, PSLITE_WORKER, worker, PSLITE_PEER_STATE_FINISHED);
}

bool members_is_lost(struct members *members, unsigned role, int rank, uint32_t incarnation) {
  const struct standing *standing = standing_of(members, role, rank);
  pthread_mutex_lock(&members->lock);
  bool lost = standing->lost && standing->incarnation >= incarnation;
  pthread_mutex_unlock(&members->lock);
  return lost;
}

pslite_status members_check(struct members *members, unsigned roles) {
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&members->lock);
  for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role <<= 1) {
    int count = roles & role ? pslite_count(members->node, role) : 0;
    for (int rank = 0; rank < count && status == PSLITE_OK; rank++) {
      const struct standing *standing = standing_of(members, role, rank);
      if (standing->lost)
        status =
            FAIL(PSLITE_PEER_LOST, "%s", standing->message ? standing->message : "a node was lost");
    }
  }
  pthread_mutex_unlock(&members->lock);
  return status;
}
