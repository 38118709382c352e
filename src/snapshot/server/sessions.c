#include "snapshot/server/sessions.h"

#include "node/command_receiver.h"
#include "snapshot/server/steps.h"

/* A load that has filled empty sources lets their requests wait this long for its next step. The
 * step may be queued behind a callback that waits for one of those requests. */
#define HOLD_TIME (5 * SECOND)

struct sessions {
  struct node_part part;
  pslite_node *node;
  atomic_bool is_listening, is_stopping;
  struct wakeup wakeup; /* of the sessions' thread */
  pthread_mutex_t lock; /* guards the rest, and the last four fields of each session */
  struct executor *executor;
  struct list all;
};

struct session {
  struct work work;
  struct sessions *sessions;
  int worker;
  uint32_t incarnation;
  struct task task;
  atomic_bool is_ended;

  struct list entry;
  bool has_started;
  pslite_message *step; /* has arrived, and has not been begun */
  pslite_message *end;
};

static void answer(pslite_node *node, pslite_message *command, const struct work *work,
                   pslite_status status, const char *text) {
  struct answer_head head = {status, work ? atomic_load(&work->done) : 0,
                             work ? atomic_load(&work->total) : 0};
  size_t size = strlen(text);
  char *body = malloc(sizeof head + size + 1);
  if (body) {
    memcpy(body, &head, sizeof head);
    memcpy(body + sizeof head, text, size + 1);
  }
  status = body ? pslite_reply_command(command, body, sizeof head + size) : PSLITE_NO_MEMORY;
  free(body);
  if ((status == PSLITE_NO_MEMORY || status == PSLITE_LIMIT) &&
      pslite_reject_command(command, "a server had no room for its answer") == PSLITE_NO_MEMORY)
    control_resign(node->control, "it had no memory to answer a command");
}

static void answer_given_up(struct session *session, pslite_message *command) {
  if (command)
    answer(session->work.node, command, NULL, PSLITE_CANCELLED, "it has given up");
}

/* ---- The sessions' thread ---- */

static pslite_status check(struct work *work, struct error *error) {
  struct session *session = CONTAINER_OF(work, struct session, work);
  struct cluster *cluster = work->node->cluster;
  if (atomic_load(&session->sessions->is_stopping))
    return FAIL(error, PSLITE_FINISHED, "it is leaving the job");
  if (!work->must_go_on &&
      (atomic_load(&session->is_ended) ||
       cluster_is_gone(cluster, PSLITE_WORKER, session->worker, session->incarnation) ||
       cluster_is_gone(cluster, PSLITE_SCHEDULER, 0, 0)))
    return FAIL(error, PSLITE_CANCELLED, "it has given up, because the worker has or is lost");
  return PSLITE_OK;
}

/* Returns NULL if the session must end. */
static pslite_message *await_step(struct session *session, struct steps *steps) {
  struct sessions *sessions = session->sessions;
  struct error ignored;
  for (int64_t release_at = clock_now() + HOLD_TIME;;) {
    unsigned count = wakeup_count(&sessions->wakeup);
    if (check(&session->work, &ignored) != PSLITE_OK)
      return NULL;
    pthread_mutex_lock(&sessions->lock);
    pslite_message *step = session->step;
    session->step = NULL;
    pthread_mutex_unlock(&sessions->lock);
    if (step)
      return step;
    if (clock_now() > release_at)
      load_release(&steps->load, &session->work);
    wakeup_sleep(&sessions->wakeup, count, clock_now() + NODE_POLL_TIME);
  }
}

static pslite_status run_step(struct session *session, struct steps *steps,
                              pslite_message *command) {
  const char *path = (const char *)command->body + sizeof(struct step_head);
  struct error error;
  json_t *request = json_loads(path + strlen(path) + 1, 0, NULL), *result = NULL;
  pslite_status status =
      steps_run(steps, &session->work, (enum step)command->command, request, &result, &error);
  char *text = result && status == PSLITE_OK ? json_to_text(result, JSON_COMPACT) : NULL;
  if (result && status == PSLITE_OK && !text)
    status = FAIL(&error, PSLITE_NO_MEMORY, "out of memory");
  const char *body = text ? text : "";
  answer(session->work.node, command, &session->work, status, status ? error.text : body);
  free(text);
  json_decref(result);
  json_decref(request);
  session->work.must_go_on = false;
  return status;
}

/* After a failed step, the session stays until the worker ends it. The first owner thus removes the
 * files of a failed save before the worker reports the failure. */
static void run_session(struct task *task) {
  struct session *session = CONTAINER_OF(task, struct session, task);
  struct sessions *sessions = session->sessions;
  pthread_mutex_lock(&sessions->lock);
  session->has_started = true;
  pthread_mutex_unlock(&sessions->lock);
  struct steps steps = {0};
  pslite_status status = PSLITE_OK;
  for (pslite_message *command; (command = await_step(session, &steps));) {
    if (status == PSLITE_OK)
      status = run_step(session, &steps, command);
    else
      answer_given_up(session, command);
  }
  steps_end(&steps, &session->work);
  pthread_mutex_lock(&sessions->lock);
  list_remove(&session->entry);
  pthread_mutex_unlock(&sessions->lock);
  answer_given_up(session, session->step);
  if (session->end)
    answer(session->work.node, session->end, &session->work, PSLITE_OK, "");
  free(session);
}

/* ---- The callback thread. The caller of the next three functions holds the lock. ---- */

static pslite_status start_session(struct sessions *sessions, pslite_message *command,
                                   const struct step_head *head, struct error *error) {
  if (atomic_load(&sessions->is_stopping))
    return FAIL(error, PSLITE_FINISHED, "it is leaving the job");
  bool is_first_owner = head->first_owner == (uint64_t)pslite_rank(sessions->node, PSLITE_SERVER);
  if (!step_is_first((enum step)command->command, is_first_owner))
    return FAIL(error, PSLITE_PEER_LOST, "it has been replaced meanwhile, or has given up");
  pslite_status status =
      sessions->executor ? PSLITE_OK : executor_create("pslite-shards", &sessions->executor, error);
  if (status != PSLITE_OK)
    return status;
  struct session *session = malloc(sizeof *session);
  if (!session)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  *session = (struct session){.work = {.node = sessions->node,
                                       .id = head->id,
                                       .subject = head->subject,
                                       .epoch = head->epoch,
                                       .check = check},
                              .sessions = sessions,
                              .worker = command->rank,
                              .incarnation = (uint32_t)head->incarnation,
                              .task.run = run_session,
                              .step = command};
  (void)snprintf(session->work.path, sizeof session->work.path, "%s",
                 (const char *)command->body + sizeof *head);
  list_append(&sessions->all, &session->entry);
  executor_post(sessions->executor, &session->task);
  return PSLITE_OK;
}

static struct session *find_session(struct sessions *sessions, uint64_t id) {
  LIST_EACH (entry, &sessions->all)
    if (CONTAINER_OF(entry, struct session, entry)->work.id == id)
      return CONTAINER_OF(entry, struct session, entry);
  return NULL;
}

static pslite_status deliver(struct sessions *sessions, pslite_message *command,
                             const struct step_head *head, struct error *error) {
  struct session *session = find_session(sessions, head->id);
  bool ends = command->command == STEP_END;
  if (session && ends)
    atomic_store(&session->is_ended, true);
  if (session && ends && session->has_started && !session->end)
    session->end = command;
  else if (ends || command->command == STEP_PROGRESS)
    answer(sessions->node, command, session ? &session->work : NULL, PSLITE_OK, "");
  else if (!session)
    return start_session(sessions, command, head, error);
  else if (session->step)
    return FAIL(error, PSLITE_PROTOCOL, "it got two steps at once");
  else
    session->step = command;
  return PSLITE_OK;
}

static bool read_head(const pslite_node *node, const pslite_message *command,
                      struct step_head *head) {
  if (command->role != PSLITE_WORKER || command->rank >= pslite_count(node, PSLITE_WORKER) ||
      command->body_size <= sizeof *head)
    return false;
  memcpy(head, command->body, sizeof *head);
  size_t path_size = strlen((const char *)command->body + sizeof *head);
  return path_size < min_size(command->body_size - sizeof *head, PATH_MAX) &&
         memchr(head->subject.table, 0, sizeof head->subject.table);
}

static void handle(void *context, pslite_message *command) {
  struct sessions *sessions = context;
  struct step_head head;
  struct error error;
  pthread_mutex_lock(&sessions->lock);
  pslite_status status = read_head(sessions->node, command, &head)
                             ? deliver(sessions, command, &head, &error)
                             : FAIL(&error, PSLITE_PROTOCOL, "it got a malformed command");
  pthread_mutex_unlock(&sessions->lock);
  wakeup_all(&sessions->wakeup);
  if (status != PSLITE_OK)
    answer(sessions->node, command, NULL, status, error.text);
}

/* ---- The node ---- */

static void stop(struct node_part *part) {
  struct sessions *sessions = CONTAINER_OF(part, struct sessions, part);
  pthread_mutex_lock(&sessions->lock);
  atomic_store(&sessions->is_stopping, true);
  pthread_mutex_unlock(&sessions->lock);
  wakeup_all(&sessions->wakeup);
  executor_stop(sessions->executor);
}

static void destroy(struct node_part *part) {
  struct sessions *sessions = CONTAINER_OF(part, struct sessions, part);
  executor_destroy(sessions->executor);
  pthread_mutex_destroy(&sessions->lock);
  free(sessions);
}

pslite_status sessions_listen(pslite_node *node, struct error *error) {
  struct sessions *sessions;
  if (!node_find_part(node, destroy)) {
    if (!(sessions = malloc(sizeof *sessions)))
      return FAIL(error, PSLITE_NO_MEMORY, "pslite_serve: out of memory");
    *sessions = (struct sessions){.part = {.stop = stop, .destroy = destroy},
                                  .node = node,
                                  .lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&sessions->all);
    node_adopt(node, &sessions->part);
  }
  sessions = CONTAINER_OF(node_find_part(node, destroy), struct sessions, part);
  if (atomic_exchange(&sessions->is_listening, true) ||
      command_receiver_serve(node->command_receiver, SNAPSHOT_APP, handle, sessions, error) ==
          PSLITE_OK)
    return PSLITE_OK;
  atomic_store(&sessions->is_listening, false);
  return FAIL(error, PSLITE_NO_MEMORY, "pslite_serve: out of memory");
}
