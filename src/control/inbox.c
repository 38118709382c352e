/* What a client does with each message from the scheduler. Every handler holds the lock, and
 * returns PSLITE_PROTOCOL, with no message, if the scheduler's has no place in the protocol. */
#include "control/client.h"

#include "base/text.h"
#include "net/local.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A node that fails to make a link at the start deadline has more to say than a timeout does. */
#define LINKING_GRACE SECOND

static void set_error(const char *peer_text) {
  char text[ERROR_CAPACITY];
  text_escape_lines(text, sizeof text, peer_text, strlen(peer_text));
  error_set(&thread_error, "%s", text);
}

static void on_dismissal(struct client *client, const Ctl__Dismissal *dismissal) {
  Ctl__Empty goodbye = CTL__EMPTY__INIT;
  (void)client_send(client, TO_SCHEDULER(GOODBYE, goodbye, &goodbye), &thread_error);
  pslite_status status = codec_status(dismissal->status);
  bool has_departed = dismissal->cause == CTL__DISMISSAL__CAUSE__DEPARTED;
  set_error(dismissal->text);
  if (dismissal->cause == CTL__DISMISSAL__CAUSE__FINISHED && client->phase == CLIENT_RUNNING)
    client->has_finished = true;
  else if (!status && !client->outcome.status)
    status =
        FAIL(&thread_error, PSLITE_PROTOCOL, "the scheduler dismissed this node without a reason");
  if (status && client->outcome.status == PSLITE_TIMED_OUT)
    failure_clear(&client->outcome);

  bool is_expelled = dismissal->cause == CTL__DISMISSAL__CAUSE__EXPELLED;
  if (has_departed && client->has_joined)
    client->roster.entries[0].member.departed = true;
  if (is_expelled || has_departed || dismissal->cause == CTL__DISMISSAL__CAUSE__ABANDONED)
    client_lose_scheduler(client, status, is_expelled);
  else
    client_end(client, status);
}

static pslite_status on_ping(struct client *client, const Ctl__Ping *ping, struct error *error) {
  Ctl__Ping answer = CTL__PING__INIT;
  answer.number = ping->number;
  return ping->number ? client_send(client, TO_SCHEDULER(PING, ping, &answer), error) : PSLITE_OK;
}

static struct packet *encode_report(const struct control_config *config) {
  struct control_report own = {0};
  if (config->events->report)
    config->events->report(config->context, &own);
  uint64_t counters[2][CODEC_COUNTER_COUNT];
  char *steps[LOG_STEP_COUNT];
  Ctl__Report report = CTL__REPORT__INIT;
  report.n_counters = report.n_earlier_counters = CODEC_COUNTER_COUNT;
  report.counters = memcpy(counters[0], CODEC_COUNTERS(&own.stats), sizeof counters[0]);
  report.earlier_counters =
      memcpy(counters[1], CODEC_COUNTERS(&own.earlier_stats), sizeof counters[1]);
  report.interval = own.interval;
  report.worker_idle = own.worker_idle;
  report.server_idle = own.server_idle;
  report.n_vans = report.n_van_peers = own.van_count;
  report.vans = (char **)own.vans;
  report.van_peers = own.van_peers;
  report.steps = steps;
  for (; report.n_steps < LOG_STEP_COUNT; report.n_steps++) {
    const char *step = log_step_message(config->log, (pslite_step)report.n_steps);
    steps[report.n_steps] = (char *)(step ? step : "");
  }
  return codec_encode(&report.base);
}

/* Looking must not harm the job, so a lack of memory only leaves the survey unanswered. */
static pslite_status on_survey(struct client *client, struct error *error) {
  pthread_mutex_unlock(&client->lock);
  struct packet *report = encode_report(&client->config);
  pthread_mutex_lock(&client->lock);
  if (report) {
    ProtobufCBinaryData bytes = {report->size, report->bytes};
    (void)client_send(client, TO_SCHEDULER(REPORT, report, bytes), error);
  }
  codec_free(report);
  return PSLITE_OK;
}

static void take_seat(struct client *client, int64_t scheduler_timeout) {
  if (client->phase != CLIENT_KNOCKING)
    return;
  client->phase = CLIENT_SEATED;
  pulse_start(&client->pulse, client->awake, client->config.settings->peer_timeout,
              scheduler_timeout);
}

static pslite_status on_progress(struct client *client, const Ctl__Progress *progress) {
  take_seat(client, progress->peer_timeout);
  text_escape(client->progress, sizeof client->progress, progress->text, strlen(progress->text));
  return PSLITE_OK;
}

static pslite_status on_welcome(struct client *client, const Ctl__Welcome *welcome) {
  if (client->has_joined || welcome->secret.len != JOB_SECRET_SIZE)
    return PSLITE_PROTOCOL;
  take_seat(client, welcome->peer_timeout);
  if (welcome->peer_timeout > 0)
    client->pulse.shorter_timeout =
        clock_earlier(client->pulse.shorter_timeout, welcome->peer_timeout);
  client->index = welcome->index;
  /* A connection that ends on loopback comes from the scheduler's own host, or through a tunnel. */
  if (text_is_word(welcome->reached_at, HOST_CAPACITY) && !net_is_loopback(welcome->reached_at))
    (void)snprintf(client->roster.reached_at, HOST_CAPACITY, "%s", welcome->reached_at);
  memcpy(client->job.secret, welcome->secret.data, JOB_SECRET_SIZE);
  return PSLITE_OK;
}

static pslite_status on_roster(struct client *client, const Ctl__Roster *message,
                               struct error *error) {
  if (client->phase != CLIENT_SEATED || client->outcome.status)
    return PSLITE_PROTOCOL;
  struct roster *roster = &client->roster;
  pslite_status status = roster_read(roster, message, client->config.settings, error);
  if (status)
    return status;
  if (client->index >= roster->count ||
      roster->entries[client->index].member.roles != client->config.settings->roles)
    return PSLITE_PROTOCOL;
  client->job.self = roster->entries[client->index].member;
  *client->job_result = &client->job;
  client->has_joined = true;
  client->phase = client->job.self.incarnation ? CLIENT_RUNNING : CLIENT_LINKING;
  if (client->deadline < NEVER - LINKING_GRACE)
    client->deadline += LINKING_GRACE;
  *client->progress = '\0';
  text_append(client->progress, sizeof client->progress,
              "every node has joined, and the links are being made");
  pthread_cond_broadcast(&client->changed);
  return PSLITE_OK;
}

static pslite_status on_started(struct client *client) {
  if (client->phase != CLIENT_LINKING)
    return PSLITE_PROTOCOL;
  client->phase = CLIENT_RUNNING;
  client->has_started = true;
  for (struct packet *packet; (packet = codec_pop(&client->early_cuts));)
    client_queue(client, packet);
  pthread_cond_broadcast(&client->changed);
  return PSLITE_OK;
}

static pslite_status on_barrier(struct client *client, const Ctl__Barrier *answer,
                                struct error *error) {
  if (answer->roles >= ROLE_SETS || client->barriers[answer->roles].state != QUESTION_WAITING)
    return PSLITE_PROTOCOL;
  struct client_question *barrier = &client->barriers[answer->roles];
  barrier->state = QUESTION_ANSWERED;
  if (answer->status) {
    set_error(answer->text);
    failure_record(&barrier->failure, codec_status(answer->status), error->text);
  }
  pthread_cond_broadcast(&client->changed);
  return PSLITE_OK;
}

static struct control_message read_command(const Ctl__Command *command) {
  return (struct control_message){.id = command->id,
                                  .role = command->role,
                                  .rank = command->rank,
                                  .app = command->app,
                                  .command = command->command,
                                  .status = codec_status(command->status),
                                  .body = command->body.len ? (const char *)command->body.data : "",
                                  .body_size = command->body.len};
}

static pslite_status on_command(struct client *client, const Ctl__Command *message) {
  if (!roster_find(&client->roster, message->role, message->rank) ||
      message->body.len > PSLITE_MAX_COMMAND_SIZE)
    return PSLITE_PROTOCOL;
  struct control_message command = read_command(message);
  pthread_mutex_unlock(&client->lock);
  client->config.events->command(client->config.context, &command);
  pthread_mutex_lock(&client->lock);
  return PSLITE_OK;
}

static pslite_status on_reply(struct client *client, const Ctl__Command *message) {
  struct control_message *command = handles_find(&client->commands, message->id);
  if (!command || message->body.len > PSLITE_MAX_COMMAND_SIZE ||
      (message->role && !roster_find(&client->roster, message->role, message->rank)))
    return PSLITE_PROTOCOL;
  struct control_message reply = read_command(message);
  reply.id = command->id;
  if (message->last) {
    handles_remove(&client->commands, message->id);
    free(command);
  }
  pthread_mutex_unlock(&client->lock);
  client->config.events->reply(client->config.context, &reply, message->last);
  pthread_mutex_lock(&client->lock);
  return PSLITE_OK;
}

static bool is_another_node(const struct client *client, uint32_t index) {
  return index && index < client->roster.count && index != client->index;
}

static pslite_status on_lost(struct client *client, const Ctl__Change *change) {
  if (!is_another_node(client, change->index))
    return PSLITE_PROTOCOL;
  char message[ERROR_CAPACITY];
  text_escape_lines(message, sizeof message, change->text, strlen(change->text));
  struct member *member = &client->roster.entries[change->index].member;
  member->departed = change->departed;
  member->finished |= change->departed && member->worker_rank >= 0;
  client_lose_member(client, change->index, message);
  return PSLITE_OK;
}

static pslite_status on_finished(struct client *client, const Ctl__Finishers *finishers) {
  for (size_t i = 0; i < finishers->n_indexes; i++) {
    uint32_t index = finishers->indexes[i];
    if (index >= client->roster.count || client->roster.entries[index].member.worker_rank < 0)
      return PSLITE_PROTOCOL;
    struct member *member = &client->roster.entries[index].member;
    member->finished = true;
    pthread_mutex_unlock(&client->lock);
    if (client->config.events->finished)
      client->config.events->finished(client->config.context, member);
    pthread_mutex_lock(&client->lock);
  }
  return PSLITE_OK;
}

static pslite_status on_cut(struct client *client, const Ctl__Cut *message) {
  unsigned own_role = message->role == PSLITE_SERVER ? PSLITE_WORKER : PSLITE_SERVER;
  if (message->role == PSLITE_SCHEDULER || !(client->config.settings->roles & own_role) ||
      !roster_find(&client->roster, message->role, message->rank))
    return PSLITE_PROTOCOL;
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, message->text, strlen(message->text));
  struct cut cut = {message->role,     message->rank,       message->incarnation, reason,
                    message->is_doubt, message->link_index, message->attempt};
  pthread_mutex_unlock(&client->lock);
  if (client->config.events->cut)
    client->config.events->cut(client->config.context, &cut);
  pthread_mutex_lock(&client->lock);
  return PSLITE_OK;
}

static pslite_status on_declaration(struct client *client, const Ctl__Declaration *first,
                                    struct error *error) {
  struct client_question *question = &client->declaration;
  if (question->state != QUESTION_WAITING || !text_is_word(first->placement, SETTING_TEXT_CAPACITY))
    return PSLITE_PROTOCOL;
  question->state = QUESTION_ANSWERED;
  if (!*first->placement)
    failure_record(
        &question->failure,
        FAIL(error, PSLITE_LIMIT, "the scheduler has no room to note another application"),
        error->text);
  else if (declarations_compare(client->placement, first->worker_rank, first->placement, error))
    failure_record(&question->failure, PSLITE_INVALID, error->text);
  pthread_cond_broadcast(&client->changed);
  return PSLITE_OK;
}

/* With no room to note it, the node asks the scheduler when it needs to know. */
static pslite_status on_declared(struct client *client, const Ctl__Declaration *first) {
  if (!text_is_word(first->placement, PLACEMENT_CAPACITY))
    return PSLITE_PROTOCOL;
  (void)declarations_add(&client->declarations, first->app, first->worker_rank, first->placement);
  return PSLITE_OK;
}

static pslite_status on_replaced(struct client *client, const Ctl__Change *change,
                                 struct error *error) {
  if (!is_another_node(client, change->index))
    return PSLITE_PROTOCOL;
  pslite_status status = roster_replace(&client->roster, change->index, change->member, error);
  if (status)
    return status;
  pthread_mutex_unlock(&client->lock);
  client->config.events->replaced(client->config.context,
                                  &client->roster.entries[change->index].member);
  pthread_mutex_lock(&client->lock);
  return PSLITE_OK;
}

static pslite_status hear_while_running(struct client *client, const Ctl__ToNode *message,
                                        struct error *error) {
  switch (message->kind_case) {
  case CTL__TO_NODE__KIND_BARRIER:
    return on_barrier(client, message->barrier, error);
  case CTL__TO_NODE__KIND_COMMAND:
    return on_command(client, message->command);
  case CTL__TO_NODE__KIND_REPLY:
    return on_reply(client, message->reply);
  case CTL__TO_NODE__KIND_LOST:
    return on_lost(client, message->lost);
  case CTL__TO_NODE__KIND_REPLACED:
    return on_replaced(client, message->replaced, error);
  case CTL__TO_NODE__KIND_FINISHED:
    return on_finished(client, message->finished);
  case CTL__TO_NODE__KIND_CUT:
    return on_cut(client, message->cut);
  case CTL__TO_NODE__KIND_DECLARATION:
    return on_declaration(client, message->declaration, error);
  default:
    return PSLITE_PROTOCOL;
  }
}

static pslite_status hear(struct client *client, const Ctl__ToNode *message, struct error *error) {
  client->pulse.heard_at = client->awake;
  if (message && message->kind_case == CTL__TO_NODE__KIND_DISMISSAL) {
    on_dismissal(client, message->dismissal);
    return PSLITE_OK;
  }
  if (client->phase == CLIENT_LEAVING)
    return PSLITE_OK;
  switch (message ? message->kind_case : CTL__TO_NODE__KIND__NOT_SET) {
  case CTL__TO_NODE__KIND__NOT_SET:
    return PSLITE_PROTOCOL;
  case CTL__TO_NODE__KIND_PING:
    return on_ping(client, message->ping, error);
  case CTL__TO_NODE__KIND_DECLARED:
    return on_declared(client, message->declared);
  case CTL__TO_NODE__KIND_SURVEY:
    return on_survey(client, error);
  case CTL__TO_NODE__KIND_PROGRESS:
    return on_progress(client, message->progress);
  case CTL__TO_NODE__KIND_WELCOME:
    return on_welcome(client, message->welcome);
  case CTL__TO_NODE__KIND_ROSTER:
    return on_roster(client, message->roster, error);
  case CTL__TO_NODE__KIND_STARTED:
    return on_started(client);
  default:
    return client->phase == CLIENT_RUNNING ? hear_while_running(client, message, error)
                                           : PSLITE_PROTOCOL;
  }
}

bool client_on_message(struct client *client, const void *bytes, size_t size) {
  struct decoding decoding;
  const Ctl__ToNode *message = codec_read_to_node(&decoding, bytes, size);
  pthread_mutex_lock(&client->lock);
  pslite_status status =
      client->phase == CLIENT_ENDED ? PSLITE_OK : hear(client, message, &thread_error);
  if (status && decoding.lacked_memory)
    status = FAIL(&thread_error, PSLITE_NO_MEMORY,
                  "this node had no memory to read the scheduler's message");
  bool is_scheduler = status != PSLITE_PROTOCOL || client->phase != CLIENT_KNOCKING;
  if (status && is_scheduler) {
    if (status == PSLITE_PROTOCOL)
      error_set(&thread_error,
                "the scheduler at %s was lost: it broke the control protocol (message %d)",
                client_scheduler_address(client).text, message ? (int)message->kind_case : 0);
    client_lose_scheduler(client, status, false);
  }
  pthread_mutex_unlock(&client->lock);
  codec_release(&decoding);
  return is_scheduler;
}
