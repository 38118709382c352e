/* The client's phases, its deadlines, and its check that the scheduler is alive. */
#include "control/client/client.h"

#include "base/text.h"
#include "control/client/membership.h"
#include "control/client/rejoin.h"
#include "control/client/shards.h"
#include "net/local.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define LEAVING_TIMEOUT (2 * SECOND)
#define NOTICE_INTERVAL (5 * SECOND)

pslite_status client_init(struct client *client, const struct control_config *config,
                          struct error *error) {
  *client = (struct client){.config = *config,
                            .scheduler_port = config->settings->scheduler_port,
                            .commands = HASH_TABLE_OF(struct control_message),
                            .finish_deadline = NEVER,
                            .wake_descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
  list_init(&client->outbox);
  list_init(&client->early_cuts);
  list_init(&client->held_commands);
  heartbeat_start(&client->heartbeat, 0, config->settings->peer_timeout, 0);
  if (client->wake_descriptor < 0)
    return FAIL_ERRNO(error, errno, "could not make an eventfd for the control plane");
  return PSLITE_OK;
}

void client_destroy(struct client *client) {
  hash_table_clear(&client->commands);
  for (size_t roles = 0; roles < ROLE_SETS; roles++) {
    failure_clear(&client->barriers[roles].failure);
    codec_free(client->barriers[roles].packet);
  }
  failure_clear(&client->declaration.failure);
  codec_free(client->declaration.packet);
  codec_free_all(&client->held_commands);
  declarations_clear(&client->declarations);
  failure_clear(&client->outcome);
  codec_free_all(&client->outbox);
  codec_free_all(&client->early_cuts);
  codec_free(client->join);
  codec_free(client->plan);
  failure_clear(&client->drain.failure);
  codec_free(client->drain.packet);
  sodium_memzero(client->job.secret, sizeof client->job.secret);
  if (client->wake_descriptor >= 0)
    close(client->wake_descriptor);
  pthread_cond_destroy(&client->changed);
  pthread_mutex_destroy(&client->lock);
}

void client_wake(struct client *client) {
  eventfd_write(client->wake_descriptor, 1);
}

void client_queue(struct client *client, struct packet *packet) {
  if (list_empty(&client->outbox))
    client_wake(client);
  list_append(&client->outbox, &packet->link);
  client->heartbeat.sent_at = client->awake_time;
}

bool client_try_send(struct client *client, const ProtobufCMessage *message) {
  struct packet *packet = codec_encode(message);
  if (packet)
    client_queue(client, packet);
  return packet != NULL;
}

static pslite_status lack_memory(struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY, "no memory for a message to the scheduler");
}

pslite_status client_send(struct client *client, const ProtobufCMessage *message,
                          struct error *error) {
  return client_try_send(client, message) ? PSLITE_OK : lack_memory(error);
}

pslite_status client_ask(struct client *client, struct client_question *question,
                         const ProtobufCMessage *message, struct error *error) {
  codec_free(question->packet);
  question->packet = codec_encode(message);
  if (!question->packet || (client_has_session(client) && !client_try_send(client, message)))
    return lack_memory(error);
  question->state = QUESTION_WAITING;
  return PSLITE_OK;
}

pslite_status client_send_command(struct client *client, Ctl__Command *command, uint64_t own_id,
                                  struct error *error) {
  command->id = ++client->last_command_id;
  struct control_message record = {
      .id = own_id, .rank = command->rank, .app = command->app, .command = command->command};
  struct packet *packet = codec_encode(TO_SCHEDULER(COMMAND, command, command));
  if (!packet || !hash_table_put(&client->commands, command->id, &record)) {
    codec_free(packet);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a command");
  }
  if (client_has_session(client))
    client_queue(client, packet);
  else
    list_append(&client->held_commands, &packet->link);
  return PSLITE_OK;
}

pslite_status client_finish(struct client *client, struct error *error) {
  Ctl__Empty message = CTL__EMPTY__INIT;
  pslite_status status = client_has_session(client)
                             ? client_send(client, TO_SCHEDULER(FINISH, finish, &message), error)
                             : PSLITE_OK;
  client->is_finishing = !status;
  return status;
}

void client_notify(struct client *client, const ProtobufCMessage *message) {
  if (client->phase != CLIENT_LINKING &&
      (!client_is_in_running_job(client) || !client_has_session(client)))
    return;
  struct packet *packet = codec_encode(message);
  if (!packet)
    client_resign(client, "it had no memory for a report to the scheduler");
  else if (client->phase == CLIENT_LINKING)
    list_append(&client->early_cuts, &packet->link);
  else
    client_queue(client, packet);
}

void client_set_phase(struct client *client, enum client_phase phase) {
  if (phase <= client->phase)
    return;
  client->phase = phase;
  if (phase < CLIENT_LEAVING)
    client->last_active_phase = phase;
  if (phase == CLIENT_LEAVING)
    client->deadline = client->contact == CONTACT_SEEKING ? 0 : clock_now() + LEAVING_TIMEOUT;
  if (phase == CLIENT_RUNNING)
    for (struct packet *packet; (packet = codec_pop(&client->early_cuts));)
      client_queue(client, packet);
  pthread_cond_broadcast(&client->changed);
}

enum client_phase client_take_outbox(struct client *client, struct list *packets) {
  list_init(packets);
  pthread_mutex_lock(&client->lock);
  list_move_all(packets, &client->outbox);
  enum client_phase phase = client->phase;
  pthread_mutex_unlock(&client->lock);
  return phase;
}

bool client_wants_session(struct client *client) {
  pthread_mutex_lock(&client->lock);
  bool wants = client->phase == CLIENT_JOINING ||
               (client->contact == CONTACT_SEEKING && client_is_in_running_job(client));
  pthread_mutex_unlock(&client->lock);
  return wants;
}

bool client_is_done(struct client *client) {
  pthread_mutex_lock(&client->lock);
  bool is_done = client->is_stopped && client->phase >= CLIENT_ENDED && list_empty(&client->outbox);
  pthread_mutex_unlock(&client->lock);
  return is_done;
}

int64_t client_shorter_timeout(struct client *client) {
  pthread_mutex_lock(&client->lock);
  int64_t timeout = client->heartbeat.shorter_timeout;
  pthread_mutex_unlock(&client->lock);
  return timeout;
}

void client_leave(struct client *client, Ctl__Leave__Cause cause, const char *reason) {
  if (client->phase >= CLIENT_LEAVING)
    return;
  char text[MAX_REASON_SIZE];
  (void)snprintf(text, sizeof text, "%s", reason);
  Ctl__Leave leave = CTL__LEAVE__INIT;
  leave.cause = cause;
  leave.reason = text;
  leave.start_timeout = client->config.settings->start_timeout;
  bool is_told =
      client->is_connected && client_try_send(client, TO_SCHEDULER(LEAVE, leave, &leave));
  client_set_phase(client, is_told || client_has_joined(client) ? CLIENT_LEAVING : CLIENT_ENDED);
}

void client_stop(struct client *client, Ctl__Leave__Cause cause, const char *reason) {
  if (client->is_stopped)
    return;
  client->is_stopped = true;
  client_leave(client, cause, reason);
  pthread_cond_broadcast(&client->changed);
  client_wake(client);
}

void client_fail_commands(struct client *client, pslite_status status, const char *message) {
  struct hash_table commands = client->commands;
  client->commands = HASH_TABLE_OF(struct control_message);
  pthread_mutex_unlock(&client->lock);
  size_t position = 0;
  for (struct control_message *reply; (reply = hash_table_next(&commands, &position, NULL));) {
    reply->role = 0;
    reply->status = status;
    reply->body = message;
    reply->body_size = strlen(message);
    client->config.events->reply(client->config.context, reply, true);
  }
  hash_table_clear(&commands);
  pthread_mutex_lock(&client->lock);
}

void client_end(struct client *client, enum client_phase phase, pslite_status status,
                const char *message) {
  failure_record(&client->outcome, status, message);
  client_set_phase(client, phase);
  if (client->phase == CLIENT_ENDED && !client->is_stopped && client->outcome.status)
    shards_fail_own_drain(client, failure_message(&client->outcome));
  if (client->is_stopped || !client->commands.count)
    return;
  struct error error = {0};
  status = client->phase == CLIENT_FINISHED
               ? FAIL(&error, PSLITE_FINISHED, "the job finished before it was answered")
               : failure_report(&client->outcome, &error);
  client_fail_commands(client, status, error.text);
}

/* The cluster is written first, so that a call that fails because of the loss finds it there. */
void client_lose(struct client *client, unsigned roles, pslite_status status, const char *message) {
  if (client_has_joined(client) && client->phase < CLIENT_LEAVING)
    membership_lose_all(client, roles, false, message);
  client_end(client, CLIENT_ENDED, status, message);
}

void client_resign(struct client *client, const char *reason) {
  atomic_store(&client->resignation, reason);
  client_wake(client);
}

void client_check_resignation(struct client *client) {
  const char *reason = atomic_exchange(&client->resignation, NULL);
  if (!reason)
    return;
  char message[ERROR_CAPACITY];
  (void)snprintf(message, sizeof message, "this node has left the job: %s", reason);
  pthread_mutex_lock(&client->lock);
  if (client_has_joined(client) && !client->is_stopped && client->phase != CLIENT_FINISHED)
    membership_lose_all(client, EVERY_ROLE, true, message);
  if (client->phase < CLIENT_LEAVING)
    failure_record(&client->outcome, PSLITE_PEER_LOST, message);
  client_leave(client, CTL__LEAVE__CAUSE__LEFT, reason);
  pthread_mutex_unlock(&client->lock);
}

void client_fail(struct client *client, pslite_status status, const char *message) {
  pthread_mutex_lock(&client->lock);
  if (client_has_session(client))
    client_lose(client, PSLITE_SCHEDULER, status, message);
  else
    rejoin_give_up(client, message);
  pthread_mutex_unlock(&client->lock);
}

struct address_text client_scheduler_address(const struct client *client) {
  return net_join(client->config.hosts->scheduler, client->scheduler_port);
}

static void set_progress(struct client *client, const char *state) {
  (void)snprintf(client->progress, sizeof client->progress, "the scheduler at %s %s",
                 client_scheduler_address(client).text, state);
}

void client_on_connect_failed(struct client *client, const char *reason) {
  pthread_mutex_lock(&client->lock);
  client->scheduler_port = client->config.settings->scheduler_port;
  if (client->phase == CLIENT_JOINING)
    set_progress(client, reason);
  pthread_mutex_unlock(&client->lock);
}

void client_on_connected(struct client *client, int port) {
  pthread_mutex_lock(&client->lock);
  if (client->phase == CLIENT_JOINING && !client->is_connected) {
    struct packet *join = codec_share(client->join);
    client->is_connected = true;
    client->scheduler_port = port;
    set_progress(client, "has not given this node a place yet");
    if (join)
      client_queue(client, join);
    else
      client_end(client, CLIENT_ENDED, PSLITE_NO_MEMORY,
                 "no memory to ask the scheduler for a place");
  } else if (client->contact == CONTACT_SEEKING && client_is_in_running_job(client)) {
    rejoin_on_connected(client);
  }
  pthread_mutex_unlock(&client->lock);
}

void client_on_closed(struct client *client) {
  pthread_mutex_lock(&client->lock);
  client->is_connected = false;
  if (client->phase == CLIENT_JOINING) {
    set_progress(client, "does not answer as one; another program may have its port");
  } else if (client->phase < CLIENT_ENDED && !rejoin_on_closed(client)) {
    struct error error = {0};
    error_set(&error,
              "the scheduler at %s was lost: its connection closed.\n"
              "  Its process has probably exited or been killed: see its own output.",
              client_scheduler_address(client).text);
    client_lose(client, PSLITE_SCHEDULER, PSLITE_PEER_LOST, error.text);
  }
  pthread_mutex_unlock(&client->lock);
}

/* If the scheduler answers in time, its message replaces this one, because it has the latest
 * counts. */
static void time_out_start(struct client *client) {
  const char *advice = client->phase == CLIENT_JOINING
                           ? "Check that it runs, and DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT"
                           : "See the output of the missing nodes";
  failure_format(&client->outcome, PSLITE_TIMED_OUT,
                 "the job did not start within %s: %s.\n  %s, or raise PSLITE_START_TIMEOUT.",
                 duration_text(client->config.settings->start_timeout).text, client->progress,
                 advice);
  client_leave(client, CTL__LEAVE__CAUSE__TIMED_OUT, "");
}

static void check_start(struct client *client, int64_t now) {
  if (!*client->progress)
    set_progress(client, "does not answer");
  if (now >= client->deadline) {
    time_out_start(client);
  } else if (now >= client->notice_at) {
    client->notice_at = now + NOTICE_INTERVAL;
    log_write(client->config.log, PSLITE_LOG_WARNING, "waiting for the job to start: %s",
              client->progress);
  }
}

static void check_heartbeat(struct client *client) {
  int64_t timeout = client->config.settings->peer_timeout;
  bool is_silent = heartbeat_has_timed_out(&client->heartbeat, client->awake_time, timeout);
  if (!rejoin_on_tick(client, is_silent) && is_silent) {
    /* A scheduler that was only frozen reads this later, and so does not blame this node. */
    Ctl__Leave leave = CTL__LEAVE__INIT;
    leave.reason = (char *)"the scheduler had been silent for longer than PSLITE_PEER_TIMEOUT";
    (void)client_try_send(client, TO_SCHEDULER(LEAVE, leave, &leave));
    struct error error = {0};
    error_set(
        &error,
        "the scheduler at %s was lost: nothing was heard from it for %s.\n"
        "  It was frozen, or this node is cut off. If such pauses are normal, raise "
        "PSLITE_PEER_TIMEOUT.%s",
        client_scheduler_address(client).text,
        duration_text(timeout > client->restart_timeout ? timeout : client->restart_timeout).text,
        net_advise_on_mtu(client->config.hosts->scheduler).text);
    client_lose(client, PSLITE_SCHEDULER, PSLITE_PEER_LOST, error.text);
  } else if (client->contact != CONTACT_SEEKING &&
             heartbeat_needs_ping(&client->heartbeat, client->awake_time)) {
    Ctl__Ping ping = CTL__PING__INIT;
    (void)client_try_send(client, TO_SCHEDULER(PING, ping, &ping));
  }
}

void client_on_tick(struct client *client, int64_t now, int64_t awake_time) {
  pthread_mutex_lock(&client->lock);
  client->awake_time = awake_time;
  if (client->phase >= CLIENT_JOINING && client->phase <= CLIENT_LINKING)
    check_start(client, now);
  if (client->phase >= CLIENT_ADMITTED && client->phase <= CLIENT_RUNNING &&
      client->config.settings->roles != PSLITE_SCHEDULER)
    check_heartbeat(client);
  if (client->phase == CLIENT_LEAVING && now >= client->deadline)
    client_end(client, CLIENT_ENDED, PSLITE_OK, "");
  if (now >= client->finish_deadline)
    pthread_cond_broadcast(&client->changed);
  pthread_mutex_unlock(&client->lock);
}
