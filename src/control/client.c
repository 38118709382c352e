/* The client's phases, deadlines and liveness. */
#include "control/client.h"

#include "base/text.h"
#include "net/local.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define LEAVING_PATIENCE (2 * SECOND)
#define NOTICE_INTERVAL (5 * SECOND)

pslite_status client_init(struct client *client, const struct control_config *config,
                          struct error *error) {
  *client = (struct client){.config = *config,
                            .scheduler_port = config->settings->scheduler_port,
                            .finish_deadline = NEVER,
                            .wake_descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
  list_init(&client->outbox);
  list_init(&client->early_cuts);
  pulse_start(&client->pulse, 0, config->settings->peer_timeout, 0);
  if (client->wake_descriptor < 0)
    return FAIL_ERRNO(error, errno, "could not make an eventfd for the control plane");
  return PSLITE_OK;
}

void client_destroy(struct client *client) {
  for (uint64_t handle = 0; (handle = handles_next(&client->commands, handle));)
    free(handles_find(&client->commands, handle));
  handles_clear(&client->commands);
  for (size_t roles = 0; roles < ROLE_SETS; roles++)
    failure_clear(&client->barriers[roles].failure);
  failure_clear(&client->declaration.failure);
  declarations_clear(&client->declarations);
  failure_clear(&client->outcome);
  roster_clear(&client->roster);
  codec_free_all(&client->outbox);
  codec_free_all(&client->early_cuts);
  codec_free(client->join);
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
  client->pulse.sent_at = client->awake;
}

pslite_status client_send(struct client *client, const ProtobufCMessage *message,
                          struct error *error) {
  struct packet *packet = codec_encode(message);
  if (!packet)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a message to the scheduler");
  client_queue(client, packet);
  return PSLITE_OK;
}

enum client_phase client_take_outbox(struct client *client, struct list *packets) {
  list_init(packets);
  pthread_mutex_lock(&client->lock);
  list_move_all(packets, &client->outbox);
  enum client_phase phase = client->phase;
  pthread_mutex_unlock(&client->lock);
  return phase;
}

bool client_is_done(struct client *client) {
  pthread_mutex_lock(&client->lock);
  bool is_done = client->is_stopped && client->phase == CLIENT_ENDED && list_empty(&client->outbox);
  pthread_mutex_unlock(&client->lock);
  return is_done;
}

int64_t client_shorter_timeout(struct client *client) {
  pthread_mutex_lock(&client->lock);
  int64_t timeout = client->pulse.shorter_timeout;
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
  bool is_told = client->is_connected &&
                 !client_send(client, TO_SCHEDULER(LEAVE, leave, &leave), &thread_error);
  client->phase = is_told || client->has_joined ? CLIENT_LEAVING : CLIENT_ENDED;
  client->deadline = clock_now() + LEAVING_PATIENCE;
  pthread_cond_broadcast(&client->changed);
}

static void fail_commands(struct client *client) {
  char message[ERROR_CAPACITY];
  pslite_status status = failure_report(&client->outcome, &thread_error);
  if (client->has_finished)
    status = FAIL(&thread_error, PSLITE_FINISHED, "the job finished before it was answered");
  (void)snprintf(message, sizeof message, "%s", pslite_last_error());
  for (uint64_t handle = 0; (handle = handles_next(&client->commands, handle));) {
    struct control_message *command = handles_find(&client->commands, handle);
    handles_remove(&client->commands, handle);
    command->role = 0;
    command->status = status;
    command->body = message;
    command->body_size = strlen(message);
    pthread_mutex_unlock(&client->lock);
    client->config.events->reply(client->config.context, command, true);
    pthread_mutex_lock(&client->lock);
    free(command);
  }
}

void client_end(struct client *client, pslite_status status) {
  if (status)
    failure_record(&client->outcome, status, pslite_last_error());
  client->phase = CLIENT_ENDED;
  pthread_cond_broadcast(&client->changed);
  if (!client->is_stopped)
    fail_commands(client);
}

void client_lose_member(struct client *client, uint32_t index, const char *message) {
  struct member *member = &client->roster.entries[index].member;
  if (member->lost)
    return;
  member->lost = true;
  pthread_mutex_unlock(&client->lock);
  client->config.events->lost(client->config.context, member, message);
  pthread_mutex_lock(&client->lock);
}

/* The events come before the end, so that a call that fails for the loss finds it known. */
void client_lose_scheduler(struct client *client, pslite_status status, bool and_everyone) {
  if (client->has_joined && client->phase < CLIENT_LEAVING) {
    char message[ERROR_CAPACITY];
    (void)snprintf(message, sizeof message, "%s", pslite_last_error());
    for (uint32_t index = 0; index < (and_everyone ? client->roster.count : 1); index++)
      if (index != client->index)
        client_lose_member(client, index, message);
    error_set(&thread_error, "%s", message);
  }
  client_end(client, status);
}

void client_heed_resignation(struct client *client) {
  const char *reason = atomic_exchange(&client->resignation, NULL);
  if (!reason)
    return;
  char message[ERROR_CAPACITY];
  (void)snprintf(message, sizeof message, "this node has left the job: %s", reason);
  pthread_mutex_lock(&client->lock);
  for (uint32_t index = 0; client->has_joined && index < client->roster.count; index++)
    if (!client->is_stopped && !client->has_finished)
      client_lose_member(client, index, message);
  if (client->phase < CLIENT_LEAVING)
    failure_record(&client->outcome, FAIL(&thread_error, PSLITE_PEER_LOST, "%s", message),
                   pslite_last_error());
  client_leave(client, CTL__LEAVE__CAUSE__LEFT, reason);
  pthread_mutex_unlock(&client->lock);
}

void client_fail(struct client *client, pslite_status status) {
  pthread_mutex_lock(&client->lock);
  client_lose_scheduler(client, status, false);
  pthread_mutex_unlock(&client->lock);
}

struct address_text client_scheduler_address(const struct client *client) {
  return net_join(client->config.hosts->scheduler, client->scheduler_port);
}

static void set_progress(struct client *client, const char *state) {
  (void)snprintf(client->progress, sizeof client->progress, "the scheduler at %s %s",
                 client_scheduler_address(client).text, state);
}

void client_on_absence(struct client *client, const char *reason) {
  pthread_mutex_lock(&client->lock);
  client->scheduler_port = client->config.settings->scheduler_port;
  if (client->phase == CLIENT_KNOCKING)
    set_progress(client, reason);
  pthread_mutex_unlock(&client->lock);
}

void client_on_connected(struct client *client, int port) {
  pthread_mutex_lock(&client->lock);
  if (client->phase == CLIENT_KNOCKING && !client->is_connected) {
    struct packet *join = codec_share(client->join);
    client->is_connected = true;
    client->scheduler_port = port;
    set_progress(client, "has not given this node a place yet");
    if (join)
      client_queue(client, join);
    else
      client_end(client, FAIL(&thread_error, PSLITE_NO_MEMORY,
                              "no memory to ask the scheduler for a place"));
  }
  pthread_mutex_unlock(&client->lock);
}

void client_on_closed(struct client *client) {
  pthread_mutex_lock(&client->lock);
  client->is_connected = false;
  if (client->phase == CLIENT_KNOCKING) {
    set_progress(client, "does not answer as one; another program may have its port");
  } else if (client->phase != CLIENT_ENDED) {
    error_set(&thread_error,
              "the scheduler at %s was lost: its connection closed.\n"
              "  Its process has probably exited or been killed: see its own output.",
              client_scheduler_address(client).text);
    client_lose_scheduler(client, PSLITE_PEER_LOST, false);
  }
  pthread_mutex_unlock(&client->lock);
}

/* The scheduler's answer, if it comes in time, has the latest counts and replaces this message. */
static void time_out(struct client *client) {
  const char *advice = client->phase == CLIENT_KNOCKING
                           ? "Check that it runs, and DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT"
                           : "See the output of the missing nodes";
  error_set(&thread_error,
            "the job did not start within %s: %s.\n  %s, or raise PSLITE_START_TIMEOUT.",
            duration_text(client->config.settings->start_timeout).text, client->progress, advice);
  failure_record(&client->outcome, PSLITE_TIMED_OUT, pslite_last_error());
  client_leave(client, CTL__LEAVE__CAUSE__TIMED_OUT, "");
}

static void watch_start(struct client *client, int64_t now) {
  if (!*client->progress)
    set_progress(client, "does not answer");
  if (now >= client->deadline) {
    time_out(client);
  } else if (now >= client->notice_at) {
    client->notice_at = now + NOTICE_INTERVAL;
    log_write(client->config.log, PSLITE_LOG_WARNING, "waiting for the job to start: %s",
              client->progress);
  }
}

static void watch_scheduler(struct client *client) {
  int64_t timeout = client->config.settings->peer_timeout;
  if (pulse_has_stopped(&client->pulse, client->awake, timeout)) {
    /* If it wakes, it learns that the fault was its own. */
    Ctl__Leave leave = CTL__LEAVE__INIT;
    leave.reason = (char *)"the scheduler had been silent for longer than PSLITE_PEER_TIMEOUT";
    (void)client_send(client, TO_SCHEDULER(LEAVE, leave, &leave), &thread_error);
    error_set(&thread_error,
              "the scheduler at %s was lost: nothing was heard from it for %s.\n"
              "  It was frozen, or this node is cut off. If such pauses are normal, raise "
              "PSLITE_PEER_TIMEOUT.%s",
              client_scheduler_address(client).text, duration_text(timeout).text,
              net_advise_on_mtu(client->config.hosts->scheduler).text);
    client_lose_scheduler(client, PSLITE_PEER_LOST, false);
  } else if (pulse_needs_ping(&client->pulse, client->awake)) {
    Ctl__Ping ping = CTL__PING__INIT;
    (void)client_send(client, TO_SCHEDULER(PING, ping, &ping), &thread_error);
  }
}

void client_on_tick(struct client *client, int64_t now, int64_t awake) {
  pthread_mutex_lock(&client->lock);
  client->awake = awake;
  if (client->phase >= CLIENT_KNOCKING && client->phase <= CLIENT_LINKING)
    watch_start(client, now);
  if (client->phase >= CLIENT_SEATED && client->phase <= CLIENT_RUNNING &&
      client->config.settings->roles != PSLITE_SCHEDULER)
    watch_scheduler(client);
  if (client->phase == CLIENT_LEAVING && now >= client->deadline)
    client_end(client, PSLITE_OK);
  if (now >= client->finish_deadline)
    pthread_cond_broadcast(&client->changed);
  pthread_mutex_unlock(&client->lock);
}
