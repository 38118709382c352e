/* Handles each message from the scheduler. The handlers run with the client's lock held, and return
 * PSLITE_PROTOCOL for a message that is malformed or not allowed in the current phase. */
#include "control/client/client.h"

#include "base/text.h"
#include "control/client/membership.h"
#include "control/client/rejoin.h"
#include "control/client/shards.h"
#include "net/local.h"

#include <stdio.h>
#include <string.h>

/* The start deadline is extended by this much once the links are being made. A link that fails at
 * the deadline gives a more useful message than the timeout does. */
#define LINKING_GRACE SECOND

static pslite_status refuse_message(struct error *error) {
  return FAIL(error, PSLITE_PROTOCOL, "the scheduler's message is malformed or out of order");
}

static void on_dismissal(struct client *client, const Ctl__Dismissal *dismissal) {
  Ctl__Empty goodbye = CTL__EMPTY__INIT;
  (void)client_try_send(client, TO_SCHEDULER(GOODBYE, goodbye, &goodbye));
  pslite_status status = codec_status(dismissal->status);
  struct error error = {0};
  text_escape_lines(error.text, sizeof error.text, dismissal->text, strlen(dismissal->text));
  Ctl__Dismissal__Cause cause = dismissal->cause;
  if (cause == CTL__DISMISSAL__CAUSE__DRAINED && client_is_in_running_job(client)) {
    client->own_drain = DRAIN_COMPLETE;
    membership_on_drained(client);
    client_end(client, CLIENT_FINISHED, PSLITE_OK, "");
    return;
  }
  if (!client_has_session(client) && cause != CTL__DISMISSAL__CAUSE__EXPELLED) {
    error_set(&error, "The one that is there now did not take the job up: %s", error.text);
    rejoin_give_up(client, error.text);
    return;
  }
  bool has_finished = cause == CTL__DISMISSAL__CAUSE__FINISHED && client_is_in_running_job(client);
  if (!has_finished && !status && !client->outcome.status)
    status = FAIL(&error, PSLITE_PROTOCOL, "the scheduler dismissed this node without a reason");
  if (status && client->outcome.status == PSLITE_TIMED_OUT)
    failure_clear(&client->outcome);

  if (cause == CTL__DISMISSAL__CAUSE__DEPARTED && client_has_joined(client))
    client->has_scheduler_departed = true;
  if (has_finished && client->config.settings->is_guest)
    membership_on_job_end(client, status ? error.text : NULL);
  if (cause == CTL__DISMISSAL__CAUSE__EXPELLED)
    client_lose(client, EVERY_ROLE, status, error.text);
  else if (cause == CTL__DISMISSAL__CAUSE__DEPARTED || cause == CTL__DISMISSAL__CAUSE__ABANDONED)
    client_lose(client, PSLITE_SCHEDULER, status, error.text);
  else
    client_end(client, has_finished ? CLIENT_FINISHED : CLIENT_ENDED, status, error.text);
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

/* A status query must not harm the job, so without memory the survey just stays unanswered. */
static pslite_status on_survey(struct client *client) {
  pthread_mutex_unlock(&client->lock);
  struct packet *report = encode_report(&client->config);
  pthread_mutex_lock(&client->lock);
  if (report) {
    ProtobufCBinaryData bytes = {report->size, report->bytes};
    (void)client_try_send(client, TO_SCHEDULER(REPORT, report, bytes));
  }
  codec_free(report);
  return PSLITE_OK;
}

static void become_admitted(struct client *client, int64_t scheduler_timeout) {
  if (client->phase != CLIENT_JOINING)
    return;
  client_set_phase(client, CLIENT_ADMITTED);
  heartbeat_start(&client->heartbeat, client->awake_time, client->config.settings->peer_timeout,
                  scheduler_timeout);
}

static pslite_status on_progress(struct client *client, const Ctl__Progress *progress) {
  become_admitted(client, progress->peer_timeout);
  text_escape(client->progress, sizeof client->progress, progress->text, strlen(progress->text));
  return PSLITE_OK;
}

static pslite_status adopt_counts(struct client *client, uint32_t server_count,
                                  uint32_t worker_count, bool encrypt, struct error *error) {
  if (server_count > MAX_RANKS || worker_count > MAX_RANKS)
    return refuse_message(error);
  pthread_mutex_unlock(&client->lock);
  pslite_status status = client->config.events->counted(client->config.context, (int)server_count,
                                                        (int)worker_count, encrypt, error);
  pthread_mutex_lock(&client->lock);
  return status;
}

static pslite_status become_guest(struct client *client, const Ctl__Welcome *welcome,
                                  struct error *error) {
  if (client->job.self.incarnation || welcome->index >= MAX_RANKS || !welcome->guest_number ||
      welcome->guest_number > INT32_MAX)
    return refuse_message(error);
  client->job.self.guest_slot = (int)welcome->index;
  client->job.self.incarnation = welcome->guest_number;
  return adopt_counts(client, welcome->server_count, welcome->worker_count, welcome->encrypt,
                      error);
}

/* A server with PSLITE_JOIN can now listen, and asks to join again, with its addresses. */
static pslite_status on_counts(struct client *client, const Ctl__Counts *counts,
                               struct error *error) {
  const struct control_config *config = &client->config;
  if (client->phase != CLIENT_JOINING || !config->settings->joins ||
      config->settings->server_count || !counts->server_count)
    return refuse_message(error);
  pslite_status status =
      adopt_counts(client, counts->server_count, counts->worker_count, counts->encrypt, error);
  if (status || client->phase != CLIENT_JOINING)
    return status;
  status = client_prepare_join(
      client, config->events->addresses ? config->events->addresses(config->context) : "", NULL,
      error);
  struct packet *join = status ? NULL : codec_share(client->join);
  if (join)
    client_queue(client, join);
  return status || join ? status : FAIL(error, PSLITE_NO_MEMORY, "no memory to join the job");
}

static pslite_status on_welcome(struct client *client, const Ctl__Welcome *welcome,
                                struct error *error) {
  if (client_has_joined(client) || welcome->secret.len != JOB_SECRET_SIZE)
    return refuse_message(error);
  become_admitted(client, welcome->peer_timeout);
  if (welcome->peer_timeout > 0)
    client->heartbeat.shorter_timeout =
        clock_earlier(client->heartbeat.shorter_timeout, welcome->peer_timeout);
  client->index = welcome->index;
  client->is_late = welcome->is_running;
  rejoin_on_welcome(client, welcome);
  /* A connection that ends on loopback comes from the scheduler's own host or through a tunnel, so
   * its address says nothing about how to reach that host. */
  if (text_is_word(welcome->reached_at, HOST_CAPACITY) && !net_is_loopback(welcome->reached_at))
    (void)snprintf(client->reached_at, HOST_CAPACITY, "%s", welcome->reached_at);
  memcpy(client->job.secret, welcome->secret.data, JOB_SECRET_SIZE);
  return client->config.settings->is_guest ? become_guest(client, welcome, error) : PSLITE_OK;
}

static pslite_status on_roster(struct client *client, const Ctl__Roster *message,
                               struct error *error) {
  if (client->contact == CONTACT_REJOINING)
    return membership_catch_up(client, message, error);
  if (client->phase != CLIENT_ADMITTED || client->outcome.status)
    return refuse_message(error);
  pslite_status status = membership_on_roster(client, message, error);
  if (status)
    return status;
  client_set_phase(client, client->job.self.incarnation || client->is_late ? CLIENT_REPLACING
                                                                           : CLIENT_LINKING);
  if (client->deadline < NEVER - LINKING_GRACE)
    client->deadline += LINKING_GRACE;
  *client->progress = '\0';
  text_append(client->progress, sizeof client->progress,
              "every node has joined, and the links are being made");
  return PSLITE_OK;
}

static pslite_status on_started(struct client *client, struct error *error) {
  if (client->phase != CLIENT_LINKING)
    return refuse_message(error);
  client_set_phase(client, CLIENT_RUNNING);
  return PSLITE_OK;
}

static pslite_status on_barrier(struct client *client, const Ctl__Barrier *answer,
                                struct error *error) {
  if (answer->roles >= ROLE_SETS || client->barriers[answer->roles].state != QUESTION_WAITING)
    return refuse_message(error);
  struct client_question *barrier = &client->barriers[answer->roles];
  barrier->state = QUESTION_ANSWERED;
  client->passes[answer->roles] += !answer->status;
  if (answer->restart_count)
    atomic_store(&client->restart_count, answer->restart_count);
  if (answer->status) {
    char message[ERROR_CAPACITY];
    text_escape_lines(message, sizeof message, answer->text, strlen(answer->text));
    failure_record(&barrier->failure, codec_status(answer->status), message);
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

static pslite_status on_command(struct client *client, const Ctl__Command *message,
                                struct error *error) {
  if (message->role == PSLITE_GUEST || !membership_has_rank(client, message->role, message->rank) ||
      message->body.len > PSLITE_MAX_COMMAND_SIZE)
    return refuse_message(error);
  struct control_message command = read_command(message);
  pthread_mutex_unlock(&client->lock);
  client->config.events->command(client->config.context, &command);
  pthread_mutex_lock(&client->lock);
  return PSLITE_OK;
}

static pslite_status on_reply(struct client *client, const Ctl__Command *message,
                              struct error *error) {
  const struct control_message *command = hash_table_find(&client->commands, message->id);
  if (!command || message->body.len > PSLITE_MAX_COMMAND_SIZE ||
      (message->role && !membership_has_rank(client, message->role, message->rank)))
    return refuse_message(error);
  struct control_message reply = read_command(message);
  reply.id = command->id;
  if (message->last)
    hash_table_remove(&client->commands, message->id);
  pthread_mutex_unlock(&client->lock);
  client->config.events->reply(client->config.context, &reply, message->last);
  pthread_mutex_lock(&client->lock);
  return PSLITE_OK;
}

static pslite_status on_cut(struct client *client, const Ctl__Cut *message, struct error *error) {
  unsigned own_role = message->role == PSLITE_SERVER && !message->is_between_servers
                          ? PSLITE_WORKER
                          : PSLITE_SERVER;
  if (message->role == PSLITE_SCHEDULER || !(client->config.settings->roles & own_role) ||
      !membership_has_rank(client, message->role, message->rank))
    return refuse_message(error);
  char reason[MAX_REASON_SIZE];
  text_escape_lines(reason, sizeof reason, message->text, strlen(message->text));
  struct cut cut = {
      message->role,     message->rank,       message->incarnation, reason,
      message->is_doubt, message->link_index, message->attempt,     message->is_between_servers};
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
    return refuse_message(error);
  question->state = QUESTION_ANSWERED;
  /* The node keeps it for a restarted scheduler. A guest's answer may be its own declaration. */
  if (*first->placement && !*first->refusal && !client->config.settings->is_guest &&
      strcmp(first->placement, CUSTOM_PLACEMENT) != 0)
    (void)declarations_add(&client->declarations, first->app, first->worker_rank, first->placement);
  struct error cause = {0};
  text_escape_lines(cause.text, sizeof cause.text, first->refusal, strlen(first->refusal));
  if (!*first->placement)
    failure_record(&question->failure, PSLITE_LIMIT,
                   "the scheduler has no room to note another application");
  else if (*first->refusal ||
           declarations_compare(client->placement, first->worker_rank, first->placement, &cause))
    failure_record(&question->failure, PSLITE_INVALID, cause.text);
  else if (strcmp(client->placement, MOVABLE_PLACEMENT) != 0)
    (void)snprintf(client->fixed_placement, PLACEMENT_CAPACITY, "%s", client->placement);
  pthread_cond_broadcast(&client->changed);
  return PSLITE_OK;
}

/* If there is no room to store the declaration, the node asks the scheduler when it needs it. */
static pslite_status on_declared(struct client *client, const Ctl__Declaration *first,
                                 struct error *error) {
  if (!text_is_word(first->placement, PLACEMENT_CAPACITY))
    return refuse_message(error);
  (void)declarations_add(&client->declarations, first->app, first->worker_rank, first->placement);
  return PSLITE_OK;
}

static pslite_status handle_while_running(struct client *client, const Ctl__ToNode *message,
                                          struct error *error) {
  switch (message->kind_case) {
  case CTL__TO_NODE__KIND_BARRIER:
    return on_barrier(client, message->barrier, error);
  case CTL__TO_NODE__KIND_COMMAND:
    return on_command(client, message->command, error);
  case CTL__TO_NODE__KIND_REPLY:
    return on_reply(client, message->reply, error);
  case CTL__TO_NODE__KIND_LOST:
    return membership_on_loss(client, message->lost, error);
  case CTL__TO_NODE__KIND_REPLACED:
    return membership_on_replacement(client, message->replaced, error);
  case CTL__TO_NODE__KIND_FINISHED:
    return membership_on_finishers(client, message->finished, error);
  case CTL__TO_NODE__KIND_GUEST:
    return membership_on_guest(client, message->guest, error);
  case CTL__TO_NODE__KIND_RECALL:
    return rejoin_on_recall(client, error);
  case CTL__TO_NODE__KIND_RESUMPTION:
    return rejoin_on_resumption(client, message->resumption, error);
  case CTL__TO_NODE__KIND_CUT:
    return on_cut(client, message->cut, error);
  case CTL__TO_NODE__KIND_DECLARATION:
    return on_declaration(client, message->declaration, error);
  case CTL__TO_NODE__KIND_MAP:
    return shards_on_map(client, message->map, error);
  case CTL__TO_NODE__KIND_DRAINED:
    return shards_on_drained(client, message->drained, error);
  case CTL__TO_NODE__KIND_DRAINING:
    shards_on_draining(client, message->draining);
    return PSLITE_OK;
  default:
    return refuse_message(error);
  }
}

static pslite_status handle(struct client *client, const Ctl__ToNode *message,
                            struct error *error) {
  client->heartbeat.heard_at = client->awake_time;
  if (message && message->kind_case == CTL__TO_NODE__KIND_DISMISSAL) {
    on_dismissal(client, message->dismissal);
    return PSLITE_OK;
  }
  if (client->phase == CLIENT_LEAVING)
    return PSLITE_OK;
  switch (message ? message->kind_case : CTL__TO_NODE__KIND__NOT_SET) {
  case CTL__TO_NODE__KIND__NOT_SET:
    return refuse_message(error);
  case CTL__TO_NODE__KIND_PING:
    return on_ping(client, message->ping, error);
  case CTL__TO_NODE__KIND_DECLARED:
    return on_declared(client, message->declared, error);
  case CTL__TO_NODE__KIND_SURVEY:
    return on_survey(client);
  case CTL__TO_NODE__KIND_PROGRESS:
    return on_progress(client, message->progress);
  case CTL__TO_NODE__KIND_WELCOME:
    return on_welcome(client, message->welcome, error);
  case CTL__TO_NODE__KIND_ROSTER:
    return on_roster(client, message->roster, error);
  case CTL__TO_NODE__KIND_STARTED:
    return on_started(client, error);
  case CTL__TO_NODE__KIND_COUNTS:
    return on_counts(client, message->counts, error);
  case CTL__TO_NODE__KIND_PLAN:
    return shards_on_plan(client, message, error);
  default:
    return client_is_in_running_job(client) ? handle_while_running(client, message, error)
                                            : refuse_message(error);
  }
}

bool client_on_message(struct client *client, const void *bytes, size_t size) {
  struct decoding decoding;
  const Ctl__ToNode *message = codec_read_to_node(&decoding, bytes, size);
  pthread_mutex_lock(&client->lock);
  struct error error = {0};
  pslite_status status =
      client->phase >= CLIENT_ENDED ? PSLITE_OK : handle(client, message, &error);
  if (status && decoding.lacked_memory)
    status =
        FAIL(&error, PSLITE_NO_MEMORY, "this node had no memory to read the scheduler's message");
  bool is_scheduler = status != PSLITE_PROTOCOL || client->phase != CLIENT_JOINING;
  if (status == PSLITE_PROTOCOL)
    error_set(&error, "the scheduler at %s was lost: it broke the control protocol (message %d)",
              client_scheduler_address(client).text, message ? (int)message->kind_case : 0);
  if (status && is_scheduler)
    client_lose(client, PSLITE_SCHEDULER, status, error.text);
  pthread_mutex_unlock(&client->lock);
  codec_release(&decoding);
  return is_scheduler;
}
