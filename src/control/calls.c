/* The calls of control.h that act on the client. A blocking call queues a message for the control
 * thread, and then waits without a deadline. That thread keeps the deadlines, and ends every wait.
 */
#include "control/control.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "control/client/shards.h"
#include "pslite/version.h"

#include <stdio.h>
#include <string.h>

#define FIRST_NOTICE (3 * SECOND)
/* How long a node that cannot run tries to reach the scheduler, in order to report its failure. */
#define FAILURE_TIMEOUT (3 * SECOND)

static struct client *lock_client(struct control *control) {
  struct client *client = control_client(control);
  pthread_mutex_lock(&client->lock);
  return client;
}

static pslite_status unlock_client(struct client *client, pslite_status status) {
  pthread_mutex_unlock(&client->lock);
  return status;
}

/* Waits until the client changes. Returns false if it has ended, and so will not change again. */
static bool await_change(struct client *client) {
  if (client->phase >= CLIENT_ENDED || client->is_stopped)
    return false;
  if (!interruptible_wait(&client->changed, &client->lock))
    client_stop(client, CTL__LEAVE__CAUSE__LEFT, "it was interrupted");
  return true;
}

/* Returns the failure of a call that came in a phase that does not allow it. */
static pslite_status explain_phase(const struct client *client, struct error *error) {
  if (client->is_stopped || client->phase == CLIENT_FINISHED)
    return FAIL(error, PSLITE_FINISHED, "this node has %s the job",
                client->phase == CLIENT_FINISHED ? "finished" : "left");
  if (client->outcome.status)
    return failure_report(&client->outcome, error);
  return FAIL(error, PSLITE_INVALID, "the control plane was called out of order");
}

static pslite_status check_running(const struct client *client, struct error *error) {
  return client_is_in_running_job(client) ? PSLITE_OK : explain_phase(client, error);
}

static pslite_status start_joining(struct client *client, const char *addresses,
                                   const char *failure, struct error *error) {
  if (client->phase != CLIENT_IDLE)
    return explain_phase(client, error);
  pslite_status status = client_prepare_join(client, addresses, failure, error);
  if (status)
    return status;
  client_set_phase(client, CLIENT_JOINING);
  client->deadline = client->config.start_deadline;
  client->notice_at = client->config.is_embedded ? NEVER : clock_now() + FIRST_NOTICE;
  if (failure) {
    failure_record(&client->outcome, PSLITE_REFUSED, failure);
    client->deadline = clock_earlier(client->deadline, clock_now() + FAILURE_TIMEOUT);
    client->notice_at = NEVER;
  }
  client_wake(client);
  return PSLITE_OK;
}

pslite_status control_join(struct control *control, const char *addresses, const char *failure,
                           const struct control_job **job, struct error *error) {
  struct client *client = lock_client(control);
  pslite_status status = start_joining(client, addresses, failure, error);
  if (status)
    return unlock_client(client, status);
  client->job_result = job;
  while (!client_has_joined(client) && await_change(client))
    continue;
  return unlock_client(client,
                       client_has_joined(client) ? PSLITE_OK : explain_phase(client, error));
}

pslite_status control_ready(struct control *control, const char *failure, struct error *error) {
  struct client *client = lock_client(control);
  if (failure) {
    failure_record(&client->outcome, PSLITE_REFUSED, failure);
    client_leave(client, CTL__LEAVE__CAUSE__FAILED, failure);
    return unlock_client(client, FAIL(error, PSLITE_REFUSED, "%s", failure));
  }
  pslite_status status = client_has_joined(client) ? PSLITE_OK : explain_phase(client, error);
  if (client_is_in_running_job(client)) {
    client_set_phase(client, CLIENT_RUNNING);
  } else if (client->phase == CLIENT_LINKING) {
    Ctl__Empty ready = CTL__EMPTY__INIT;
    status = client_send(client, TO_SCHEDULER(READY, ready, &ready), error);
  }
  while (!status && !client_has_started(client))
    if (!await_change(client))
      status = explain_phase(client, error);
  return unlock_client(client, status);
}

pslite_status control_start_failure(struct control *control, struct error *error) {
  struct client *client = lock_client(control);
  bool has_failed =
      !client_has_started(client) && (client->phase >= CLIENT_ENDED || client->is_stopped);
  return unlock_client(client, has_failed ? explain_phase(client, error) : PSLITE_OK);
}

static void await_turn(struct client *client, const struct client_question *question) {
  while (question->state != QUESTION_FREE && await_change(client))
    continue;
}

/* Sends the question and waits for its answer. The caller has called await_turn. */
static pslite_status ask(struct client *client, struct client_question *question,
                         const ProtobufCMessage *message, struct error *error) {
  pslite_status status = check_running(client, error);
  if (!status)
    status = client_ask(client, question, message, error);
  if (status)
    return status;
  while (question->state == QUESTION_WAITING && await_change(client))
    continue;
  status = question->state == QUESTION_ANSWERED ? failure_report(&question->failure, error)
                                                : explain_phase(client, error);
  failure_clear(&question->failure);
  question->state = QUESTION_FREE;
  pthread_cond_broadcast(&client->changed);
  return status;
}

pslite_status control_barrier(struct control *control, unsigned roles, bool asks_restart,
                              struct error *error) {
  if (roles >= ROLE_SETS || !(roles & control_client(control)->config.settings->roles))
    return FAIL(error, PSLITE_INVALID,
                "the roles of a barrier (%u) must be role bits, and include one of "
                "this node's",
                roles);
  struct client *client = lock_client(control);
  int server_rank = client->job.self.server_rank;
  if (client_is_in_running_job(client) && server_rank >= 0 &&
      cluster_member(client->config.cluster, PSLITE_SERVER, server_rank).is_added)
    return unlock_client(client, PSLITE_OK);
  Ctl__Barrier arrival = CTL__BARRIER__INIT;
  arrival.roles = roles;
  arrival.asks_restart = asks_restart;
  await_turn(client, &client->barriers[roles]);
  pslite_status status =
      unlock_client(client, ask(client, &client->barriers[roles],
                                TO_SCHEDULER(BARRIER, barrier, &arrival), error));
  return status ? FAIL(error, status, "the barrier failed: %s", error->text) : PSLITE_OK;
}

uint32_t control_restart_count(struct control *control) {
  return atomic_load(&control_client(control)->restart_count);
}

static pslite_status declare(struct client *client, uint32_t app, const char *placement,
                             struct error *error) {
  bool is_custom = strcmp(placement, CUSTOM_PLACEMENT) == 0;
  if (is_custom && *client->fixed_placement)
    return PSLITE_OK;
  const struct declaration *first =
      is_custom ? NULL : declarations_find(&client->declarations, app);
  if (first)
    return declarations_compare(placement, first->worker_rank, first->placement, error);
  Ctl__Declaration message = CTL__DECLARATION__INIT;
  message.app = app;
  message.placement = (char *)placement;
  await_turn(client, &client->declaration);
  client->placement = placement;
  struct error cause = {0};
  pslite_status status =
      ask(client, &client->declaration, TO_SCHEDULER(DECLARATION, declaration, &message), &cause);
  if (client_is_in_running_job(client) || status == PSLITE_INVALID)
    return status ? FAIL(error, status, "%s", cause.text) : PSLITE_OK;
  /* The scheduler is gone. Pushes and pulls work without it, so the node checks only against its
   * own declarations. */
  int rank = client->job.self.worker_rank;
  first = is_custom ? NULL : declarations_add(&client->declarations, app, rank, placement);
  return first ? declarations_compare(placement, first->worker_rank, first->placement, error)
               : PSLITE_OK;
}

pslite_status control_declare(struct control *control, uint32_t app, const char *placement,
                              struct error *error) {
  struct client *client = lock_client(control);
  return unlock_client(client, declare(client, app, placement, error));
}

void control_report_cut(struct control *control, const struct cut *cut) {
  char reason[MAX_REASON_SIZE];
  (void)snprintf(reason, sizeof reason, "%s", cut->reason);
  Ctl__Cut message = CTL__CUT__INIT;
  message.role = cut->role;
  message.rank = cut->rank;
  message.incarnation = cut->incarnation;
  message.text = reason;
  message.is_doubt = cut->is_doubt;
  message.link_index = cut->link_index;
  message.attempt = cut->attempt;
  message.is_between_servers = cut->is_between_servers;
  struct client *client = lock_client(control);
  struct cluster *cluster = client->config.cluster;
  message.awaits_verdict = cut->role == PSLITE_SERVER && cut->rank >= 0 &&
                           cut->rank < cluster_count(cluster, PSLITE_SERVER) &&
                           cluster_member(cluster, PSLITE_SERVER, cut->rank).awaits_verdict;
  if (client->phase == CLIENT_LINKING ||
      (client_is_in_running_job(client) && client->contact != CONTACT_SEEKING)) {
    struct packet *packet = codec_encode(TO_SCHEDULER(CUT, cut, &message));
    if (!packet)
      client_resign(client, "it had no memory to report a broken link");
    else if (client->phase == CLIENT_LINKING)
      list_append(&client->early_cuts, &packet->link);
    else
      client_queue(client, packet);
  }
  pthread_mutex_unlock(&client->lock);
}

void control_report_shards(struct control *control, const struct shard_report *report) {
  struct client *client = lock_client(control);
  shards_report(client, report);
  pthread_mutex_unlock(&client->lock);
}

void control_report_epoch(struct control *control, uint64_t epoch) {
  struct client *client = lock_client(control);
  shards_report_epoch(client, epoch);
  pthread_mutex_unlock(&client->lock);
}

pslite_status control_drain(struct control *control, int rank, struct error *error) {
  struct client *client = lock_client(control);
  await_turn(client, &client->drain);
  Ctl__Drain request = shards_write_drain(client, rank, true);
  struct error cause = {0};
  pslite_status status = ask(client, &client->drain, TO_SCHEDULER(DRAIN, drain, &request), &cause);
  if (client->own_drain == DRAIN_COMPLETE && rank == client->job.self.server_rank)
    status = PSLITE_OK;
  return unlock_client(client, status ? FAIL(error, status, "%s", cause.text) : PSLITE_OK);
}

pslite_status control_begin_drain(struct control *control, struct drain_listener listener,
                                  struct error *error) {
  struct client *client = lock_client(control);
  if (client->own_drain == DRAIN_COMPLETE)
    return unlock_client(client, PSLITE_OK);
  pslite_status status = check_running(client, error);
  if (!status)
    shards_begin_own_drain(client, listener);
  return unlock_client(client, status);
}

bool control_is_drained(struct control *control) {
  struct client *client = lock_client(control);
  bool is_drained = client->own_drain == DRAIN_COMPLETE;
  pthread_mutex_unlock(&client->lock);
  return is_drained;
}

static Ctl__Command write_command(const struct control_message *message) {
  Ctl__Command command = CTL__COMMAND__INIT;
  command.id = message->id;
  command.role = message->role;
  command.rank = message->rank;
  command.app = message->app;
  command.command = message->command;
  command.status = message->status;
  command.body = (ProtobufCBinaryData){message->body_size, (uint8_t *)message->body};
  return command;
}

pslite_status control_send(struct control *control, const struct control_message *command,
                           struct error *error) {
  Ctl__Command message = write_command(command);
  struct client *client = lock_client(control);
  pslite_status status = check_running(client, error);
  if (!status)
    status = client_send_command(client, &message, command->id, error);
  return unlock_client(client, status);
}

/* A command that came through a scheduler that has died has already failed at its sender. */
pslite_status control_reply(struct control *control, const struct control_message *reply,
                            struct error *error) {
  Ctl__Command message = write_command(reply);
  struct client *client = lock_client(control);
  pslite_status status = check_running(client, error);
  if (!status && client_has_session(client))
    status = client_send(client, TO_SCHEDULER(REPLY, reply, &message), error);
  return unlock_client(client, status);
}

static pslite_status finish(struct client *client, int64_t deadline, struct error *error) {
  pslite_status status = check_running(client, error);
  if (!status)
    status = client_finish(client, error);
  if (status)
    return status;
  client->finish_deadline = deadline;
  while (clock_now() < deadline && await_change(client))
    continue;
  if (client_is_in_running_job(client) && !client->is_stopped)
    return FAIL(error, PSLITE_PENDING, "the other nodes have not all finished");
  return client->phase == CLIENT_FINISHED ? failure_report(&client->outcome, error)
                                          : explain_phase(client, error);
}

pslite_status control_finish(struct control *control, int64_t deadline, struct error *error) {
  struct client *client = lock_client(control);
  pslite_status status =
      client->own_drain == DRAIN_COMPLETE ? PSLITE_OK : finish(client, deadline, error);
  return unlock_client(client, client->has_scheduler_departed ? PSLITE_OK : status);
}
