#include "node/members.h"

#include "base/text.h"
#include "transport/served.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct standing {
  uint32_t incarnation;
  bool lost;
  bool departed; /* its loss is no failure */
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

pslite_status members_create(pslite_node *node, struct members **created, struct error *error) {
  size_t count = 1 + (size_t)node->settings.server_count + (size_t)node->settings.worker_count;
  struct members *members = calloc(1, sizeof *members + count * sizeof(struct standing));
  if (!members)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the list of the job's %zu nodes", count);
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
    post(node->news, (struct notice){{.run = tell_handlers}, node, role, rank, state});
  if (role == PSLITE_SERVER && node->worker)
    post(node->news, (struct notice){{.run = tell_parts}, node, role, rank, state});
}

enum telling { TELL_NOBODY, TELL_APPLICATION, TELL_AS_DEPARTURE };

/* Returns whether this was news. */
static bool note(struct members *members, unsigned role, int rank, uint32_t incarnation,
                 const char *loss, enum telling telling) {
  struct standing *standing = standing_of(members, role, rank);
  pthread_mutex_lock(&members->lock);
  bool is_news = incarnation > standing->incarnation ||
                 (incarnation == standing->incarnation && loss && !standing->lost);
  if (is_news) {
    free(standing->message);
    *standing = (struct standing){incarnation, loss != NULL, telling == TELL_AS_DEPARTURE,
                                  loss ? strdup(loss) : NULL};
  }
  if (is_news && telling == TELL_APPLICATION)
    tell_application(members->node, role, rank,
                     loss ? PSLITE_PEER_STATE_LOST : PSLITE_PEER_STATE_ALIVE);
  pthread_mutex_unlock(&members->lock);
  return is_news;
}

static void tell_transport(struct transport *transport, const struct member *member, int rank,
                           const char *loss) {
  if (transport && rank >= 0)
    transport_meet(transport,
                   &(struct peer_news){rank, member->incarnation, member->host, member->machine,
                                       member->addresses, loss, member->threads, member->finished});
}

/* The transports hear first, so that what the application does on hearing already works. */
static void spread(struct members *members, const struct member *member, const char *loss,
                   bool tells) {
  pslite_node *node = members->node;
  enum telling telling = member->departed ? TELL_AS_DEPARTURE
                         : tells          ? TELL_APPLICATION
                                          : TELL_NOBODY;
  tell_transport(node->worker, member, member->server_rank, loss);
  tell_transport(node->server, member, member->worker_rank, loss);
  if (member->roles & PSLITE_SCHEDULER) {
    if (loss && node->worker)
      transport_lose_scheduler(node->worker);
    if (loss && node->server)
      transport_lose_scheduler(node->server);
    note(members, PSLITE_SCHEDULER, 0, member->incarnation, loss, telling);
  }
  if (member->server_rank >= 0)
    note(members, PSLITE_SERVER, member->server_rank, member->incarnation, loss, telling);
  if (member->worker_rank >= 0)
    note(members, PSLITE_WORKER, member->worker_rank, member->incarnation, loss, telling);
}

void members_hear(struct members *members, const struct member *member, const char *loss) {
  struct log *log = members->node->log;
  if (loss)
    log_write(log, member->departed ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING, "%s", loss);
  else
    log_write(log, PSLITE_LOG_WARNING, "%s has joined in place of the one that was lost",
              roster_name(member).text);
  spread(members, member, loss, true);
}

void members_hear_finish(struct members *members, const struct member *member) {
  tell_transport(members->node->server, member, member->worker_rank, NULL);
}

void members_hear_cut(struct members *members, const struct cut *cut) {
  pslite_node *node = members->node;
  struct transport *transport = cut->role == PSLITE_SERVER ? node->worker : node->server;
  if (!cut->is_doubt)
    transport_hear_cut(transport, cut->rank, cut->incarnation, cut->reason);
  else if (cut->role == PSLITE_WORKER)
    transport_hear_doubt(transport, cut->rank, cut->incarnation,
                         &(struct doubt){cut->link_index, cut->attempt, cut->reason});
}

static void introduce(void *context, const struct member *member) {
  bool serves = member->server_rank >= 0;
  char loss[HOST_CAPACITY + 80];
  (void)snprintf(loss, sizeof loss, "%s %d at %s %s before this node joined",
                 serves ? "server" : "worker", serves ? member->server_rank : member->worker_rank,
                 member->host, member->departed ? "had departed" : "was lost");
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
                  const char *message, const char *reason) {
  /* With the scheduler departed, nothing tells a server that has finished from one that has died. A
   * worker says on its links that it has finished. */
  pthread_mutex_lock(&node->members->lock);
  bool is_ending = standing_of(node->members, PSLITE_SCHEDULER, 0)->departed;
  pthread_mutex_unlock(&node->members->lock);
  if (role == PSLITE_WORKER)
    is_ending = is_ending && transport_has_finished(node->server, rank);
  if (note(node->members, role, rank, incarnation, message,
           is_ending ? TELL_AS_DEPARTURE : TELL_APPLICATION))
    log_write(node->log, is_ending ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING, "%s", message);
  if (reason)
    control_report_cut(
        node->control,
        &(struct cut){.role = role, .rank = rank, .incarnation = incarnation, .reason = reason});
}

void members_doubt(pslite_node *node, int server, uint32_t incarnation, const struct doubt *doubt) {
  control_report_cut(node->control, &(struct cut){PSLITE_SERVER, server, incarnation, doubt->reason,
                                                  true, doubt->link_index, doubt->attempt});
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

pslite_status members_check(struct members *members, unsigned roles, struct error *error) {
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&members->lock);
  for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role <<= 1) {
    int count = roles & role ? pslite_count(members->node, role) : 0;
    for (int rank = 0; rank < count && status == PSLITE_OK; rank++) {
      const struct standing *standing = standing_of(members, role, rank);
      if (standing->lost && !standing->departed)
        status = FAIL(error, PSLITE_PEER_LOST, "%s",
                      standing->message ? standing->message : "a node was lost");
    }
  }
  pthread_mutex_unlock(&members->lock);
  return status;
}
