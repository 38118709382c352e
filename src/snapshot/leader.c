#include "snapshot/leader.h"

#include "base/text.h"
#include "node/command_sender.h"

#include <sodium.h>

#define POLL_SECONDS 0.1

/* The outcome is settled before STEP_END, so a server that is slow to tidy up is not waited for. */
#define END_SECONDS 10.0

pslite_status leader_begin(struct leader *leader, struct error *error) {
  randombytes_buf(&leader->work.id, sizeof leader->work.id);
  leader->work.map = cluster_shard_map(leader->work.node->cluster);
  leader->work.epoch = leader->work.map->epoch;
  atomic_store(&leader->work.done, 0);
  atomic_store(&leader->work.total, 0);
  leader->server_count = (int)leader->work.map->server_count;
  leader->answers = calloc((size_t)leader->server_count, sizeof *leader->answers);
  if (!leader->answers)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pthread_mutex_init(&leader->lock, NULL);
  return PSLITE_OK;
}

static void note_answer(struct leader *leader, const pslite_message *reply) {
  struct answer_head head;
  if (reply->body_size < sizeof head || reply->rank >= leader->server_count) {
    failure_format(&leader->failure, PSLITE_PROTOCOL, "server %d gave a malformed answer",
                   reply->rank);
    return;
  }
  memcpy(&head, reply->body, sizeof head);
  const char *text = (const char *)reply->body + sizeof head;
  struct server_answer *answer = &leader->answers[reply->rank];
  uint64_t done = max_size(head.done, answer->done);
  uint64_t total = max_size(max_size(head.total, answer->total), done);
  atomic_fetch_add(&leader->work.total, total - answer->total);
  atomic_fetch_add(&leader->work.done, done - answer->done);
  answer->done = done;
  answer->total = total;
  if (head.status != PSLITE_OK) {
    char message[ERROR_CAPACITY];
    text_escape_lines(message, sizeof message, text, strlen(text));
    bool is_failure = head.status == STATUS_MOVED ||
                      (head.status > PSLITE_PENDING && head.status < PSLITE_STATUS_RESERVED);
    failure_format(&leader->failure, is_failure ? (pslite_status)head.status : PSLITE_PROTOCOL,
                   "server %d: %s", reply->rank, message);
  } else if (*text) {
    json_decref(answer->result);
    if (!(answer->result = json_loads(text, 0, NULL)))
      failure_record(&leader->failure, PSLITE_NO_MEMORY, "there is no memory for an answer");
  }
}

static void on_answer(void *context, const pslite_message *reply) {
  struct leader *leader = context;
  pthread_mutex_lock(&leader->lock);
  note_answer(leader, reply);
  pthread_mutex_unlock(&leader->lock);
}

/* Copies the message of a failed command, without the numbers that begin it. */
static pslite_status explain(pslite_status status, struct error *error) {
  if (status == PSLITE_OK || status == PSLITE_PENDING)
    return status;
  const char *message = pslite_last_error(), *cause = strstr(message, ": ");
  if (status == PSLITE_FINISHED && strstr(message, "pslite_serve_commands"))
    return FAIL(error, PSLITE_INVALID, "a server has finished without serving anything");
  return FAIL(error, status, "%s", cause ? cause + 2 : message);
}

static pslite_status send_step(struct leader *leader, enum step step, int rank,
                               const json_t *request, pslite_ticket **ticket, struct error *error) {
  const struct work *work = &leader->work;
  int worker = pslite_rank(work->node, PSLITE_WORKER);
  struct step_head head = {work->id,
                           cluster_member(work->node->cluster, PSLITE_WORKER, worker).incarnation,
                           work->epoch, (uint64_t)first_owner(work->map), work->subject};
  size_t start = sizeof head + strlen(work->path) + 1;
  size_t size = request ? json_dumpb(request, NULL, 0, JSON_COMPACT) : 0;
  char *body = size || !request ? malloc(start + size) : NULL;
  if (!body || (request && json_dumpb(request, body + start, size, JSON_COMPACT) != size)) {
    free(body);
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  }
  memcpy(body, &head, sizeof head);
  memcpy(body + sizeof head, work->path, start - sizeof head);
  pslite_command command = {.struct_size = sizeof command,
                            .roles = PSLITE_SERVER,
                            .rank = rank,
                            .app = SNAPSHOT_APP,
                            .command = step,
                            .body = body,
                            .body_size = start + size,
                            .replied = on_answer,
                            .context = leader};
  pslite_status status = command_send(work->node, &command, ticket, error);
  free(body);
  return status;
}

/* No answer of the command reaches the leader after this. */
static void dismiss(pslite_ticket **ticket) {
  if (!*ticket)
    return;
  (void)pslite_cancel(*ticket);
  (void)pslite_wait(*ticket, PSLITE_FOREVER);
  pslite_release(*ticket);
  *ticket = NULL;
}

/* Asks for the servers' progress, which also finds a lost server while the others are busy. */
static pslite_status poll_servers(struct leader *leader, struct error *error) {
  for (int rank = 0; rank < leader->server_count; rank++) {
    struct server_answer *server = &leader->answers[rank];
    pslite_status status = server->poll ? explain(pslite_test(server->poll), error) : PSLITE_OK;
    if (status == PSLITE_OK && server->has_session) {
      dismiss(&server->poll);
      status = send_step(leader, STEP_PROGRESS, rank, NULL, &server->poll, error);
    }
    if (status != PSLITE_OK && status != PSLITE_PENDING)
      return status;
  }
  return PSLITE_OK;
}

static pslite_status report_answers(struct leader *leader, struct error *error) {
  pthread_mutex_lock(&leader->lock);
  pslite_status status = failure_report(&leader->failure, error);
  pthread_mutex_unlock(&leader->lock);
  return status;
}

static pslite_status check_cancel(const struct leader *leader, struct error *error) {
  return atomic_load(&leader->is_cancelled) ? FAIL(error, PSLITE_CANCELLED, "it was cancelled")
                                            : PSLITE_OK;
}

static pslite_status await_answer(struct leader *leader, pslite_ticket *ticket, bool must_go_on,
                                  struct error *error) {
  pslite_status status;
  while ((status = explain(pslite_wait(ticket, POLL_SECONDS), error)) == PSLITE_PENDING) {
    progress_tell(&leader->report);
    if (((status = poll_servers(leader, error)) != PSLITE_OK ||
         (status = report_answers(leader, error)) != PSLITE_OK ||
         (status = check_cancel(leader, error)) != PSLITE_OK) &&
        !must_go_on)
      return status;
  }
  return status;
}

static pslite_status await_step(struct leader *leader, bool must_go_on, struct error *error) {
  pslite_status status = PSLITE_OK;
  struct error ignored;
  for (int rank = 0; rank < leader->server_count; rank++) {
    pslite_ticket *ticket = leader->answers[rank].step;
    if (ticket && status == PSLITE_OK)
      status = await_answer(leader, ticket, must_go_on, error);
    else if (ticket && must_go_on)
      (void)await_answer(leader, ticket, true, &ignored);
  }
  return status == PSLITE_OK ? report_answers(leader, error) : status;
}

pslite_status leader_run(struct leader *leader, enum step step, const json_t *request,
                         struct error *error) {
  const struct shard_map *map = leader->work.map;
  bool asks_one = step == STEP_OPEN_SAVE || step == STEP_COMMIT || step == STEP_OPEN_LOAD;
  pslite_status status = check_cancel(leader, error);
  if (status != PSLITE_OK)
    return status;
  for (int rank = 0; rank < leader->server_count && status == PSLITE_OK; rank++) {
    if (asks_one ? rank != first_owner(map) : !is_owner(map, rank))
      continue;
    leader->answers[rank].has_session = true;
    status = send_step(leader, step, rank, request, &leader->answers[rank].step, error);
  }
  if (status == PSLITE_OK)
    status = await_step(leader, step == STEP_COMMIT || step == STEP_REPLACE, error);
  for (int rank = 0; rank < leader->server_count; rank++)
    dismiss(&leader->answers[rank].step);
  if (status == PSLITE_OK)
    progress_tell(&leader->report);
  else if (step == STEP_REPLACE)
    error_set(error, "%s\n  Some servers may hold the snapshot's values now. Load it again",
              error->text);
  return status;
}

void leader_end(struct leader *leader) {
  struct error ignored;
  for (int rank = 0; rank < leader->server_count; rank++) {
    struct server_answer *server = &leader->answers[rank];
    dismiss(&server->poll);
    if (server->has_session &&
        send_step(leader, STEP_END, rank, NULL, &server->step, &ignored) == PSLITE_NO_MEMORY)
      control_resign(leader->work.node->control, "it had no memory to end a save or a load");
  }
  int64_t deadline =
      clock_after(atomic_load(&leader->is_cancelled) ? END_SECONDS / 10 : END_SECONDS);
  for (int rank = 0; rank < leader->server_count; rank++) {
    struct server_answer *server = &leader->answers[rank];
    int64_t left = deadline - clock_now();
    if (server->step && left > 0)
      (void)pslite_wait(server->step, (double)left / SECOND);
    dismiss(&server->step);
    json_decref(server->result);
  }
  free(leader->answers);
  failure_clear(&leader->failure);
  pthread_mutex_destroy(&leader->lock);
}
