#include "node/command_sender.h"

#include "base/sized.h"
#include "node/command_body.h"
#include "node/reserved_apps.h"
#include "node/ticket.h"

#include <stdlib.h>

struct command_sender {
  pslite_node *node;
  pthread_mutex_t lock; /* guards the rest; may be held while calling the control plane */
  pthread_cond_t idle;  /* is signalled when `incomplete` reaches 0 */
  struct list sent;     /* every sent_command that is not freed yet */
  size_t incomplete;
  struct failure unwatched; /* the first failure of a command without a ticket or a callback */
};

/* A command that this node has sent. The control plane holds a reference to its ticket until the
 * last reply. */
struct sent_command {
  pslite_ticket ticket;
  struct command_sender *sender;
  struct list link;
  pslite_command request; /* without its body */
  bool is_watched;
  bool has_last_reply; /* written by the control thread, until that has stopped */
  bool is_complete;    /* only the callback thread touches it */
  atomic_bool is_cancelled;
  atomic_int missing_reason; /* a pslite_status that says why replies are missing */
  struct task end;
  struct task cancel;
};

struct command_reply {
  struct task task;
  struct sent_command *sent;
  pslite_status status;
  pslite_message message;
  char body[];
};

pslite_status command_sender_create(pslite_node *node, struct command_sender **result,
                                    struct error *error) {
  struct command_sender *sender = malloc(sizeof *sender);
  if (!sender)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the node's commands");
  *sender = (struct command_sender){
      .node = node, .lock = PTHREAD_MUTEX_INITIALIZER, .idle = PTHREAD_COND_INITIALIZER};
  list_init(&sender->sent);
  *result = sender;
  return PSLITE_OK;
}

static void record_failure(struct sent_command *sent, pslite_status status, const char *cause) {
  failure_format(&sent->ticket.failure, status, "command %d of application %u failed: %s",
                 sent->request.command, sent->request.app, cause);
}

/* Runs on the callback thread. The caller holds a reference to the ticket. */
static void complete(struct sent_command *sent) {
  struct command_sender *sender = sent->sender;
  sent->is_complete = true;
  ticket_complete(&sent->ticket);
  pthread_mutex_lock(&sender->lock);
  if (!sent->is_watched && sent->ticket.failure.status)
    failure_record(&sender->unwatched, sent->ticket.failure.status,
                   failure_message(&sent->ticket.failure));
  if (--sender->incomplete == 0)
    pthread_cond_broadcast(&sender->idle);
  pthread_mutex_unlock(&sender->lock);
}

static void run_end(struct task *task) {
  struct sent_command *sent = CONTAINER_OF(task, struct sent_command, end);
  pslite_status missing_reason = atomic_load(&sent->missing_reason);
  if (!sent->is_complete) {
    if (missing_reason)
      record_failure(sent, missing_reason,
                     missing_reason == PSLITE_NO_MEMORY
                         ? "there was no memory for a reply"
                         : "this node left the job before it was answered");
    complete(sent);
  }
  ticket_drop(&sent->ticket);
}

static void run_cancel(struct task *task) {
  struct sent_command *sent = CONTAINER_OF(task, struct sent_command, cancel);
  if (!sent->is_complete) {
    record_failure(sent, PSLITE_CANCELLED, "it was cancelled, and may have been handled");
    complete(sent);
  }
  ticket_drop(&sent->ticket);
}

static void run_reply(struct task *task) {
  struct command_reply *reply = CONTAINER_OF(task, struct command_reply, task);
  struct sent_command *sent = reply->sent;
  if (!sent->is_complete && reply->status) {
    char cause[ERROR_CAPACITY];
    text_escape_lines(cause, sizeof cause, reply->body, reply->message.body_size);
    record_failure(sent, reply->status, cause);
  } else if (!sent->is_complete) {
    sent->request.replied(sent->request.context, &reply->message);
  }
  free(reply);
}

static void post_reply(struct sent_command *sent, const struct control_message *message) {
  struct command_reply *reply = malloc(sizeof *reply + message->body_size + 1);
  if (!reply) {
    atomic_store(&sent->missing_reason, PSLITE_NO_MEMORY);
    return;
  }
  reply->task.run = run_reply;
  reply->sent = sent;
  reply->status = message->status;
  reply->message = command_body_copy(message, reply->body);
  executor_post(sent->sender->node->executor, &reply->task);
}

void command_sender_on_reply(struct command_sender *sender, const struct control_message *reply,
                             bool last) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the id is our own, and never crosses the wire
  struct sent_command *sent = (struct sent_command *)(uintptr_t)reply->id;
  if (reply->status || (reply->role && sent->request.replied))
    post_reply(sent, reply);
  if (last) {
    sent->has_last_reply = true;
    executor_post(sender->node->executor, &sent->end);
  }
}

static void cancel_sent(pslite_ticket *ticket) {
  struct sent_command *sent = CONTAINER_OF(ticket, struct sent_command, ticket);
  if (ticket_has_ended(ticket) || atomic_exchange(&sent->is_cancelled, true))
    return;
  ticket_hold(ticket);
  executor_post(ticket->node->executor, &sent->cancel);
}

static void free_sent(struct sent_command *sent) {
  list_remove(&sent->link);
  failure_clear(&sent->ticket.failure);
  free(sent);
}

static void destroy_sent(pslite_ticket *ticket) {
  struct sent_command *sent = CONTAINER_OF(ticket, struct sent_command, ticket);
  struct command_sender *sender = sent->sender;
  pthread_mutex_lock(&sender->lock);
  free_sent(sent);
  pthread_mutex_unlock(&sender->lock);
}

static const struct ticket_kind command_kind = {.cancel = cancel_sent, .destroy = destroy_sent};

static pslite_status check_receivers(const pslite_node *node, unsigned roles, int rank,
                                     struct error *error) {
  if (node_refuse_guest(node, "commands", error))
    return FAIL(error, PSLITE_INVALID, "pslite_send_command: %s", error->text);
  if (!roles || (roles & ~(unsigned)EVERY_ROLE))
    return FAIL(error, PSLITE_INVALID,
                "pslite_send_command: the roles are %u; use PSLITE_SCHEDULER, PSLITE_SERVER and "
                "PSLITE_WORKER",
                roles);
  if (rank == PSLITE_EVERY_RANK)
    return PSLITE_OK;
  if (roles & (roles - 1))
    return FAIL(error, PSLITE_INVALID,
                "pslite_send_command: several roles need PSLITE_EVERY_RANK, not rank %d", rank);
  int count = pslite_count(node, roles);
  if (rank < 0 || rank >= count)
    return FAIL(error, PSLITE_INVALID, "pslite_send_command: there is no %s %d; the job has %d",
                role_name(roles), rank, count);
  return PSLITE_OK;
}

static struct sent_command *make_sent(pslite_node *node, const pslite_command *request,
                                      bool has_handle) {
  struct sent_command *sent = calloc(1, sizeof *sent);
  if (!sent)
    return NULL;
  ticket_init(&sent->ticket, &command_kind, node, has_handle);
  ticket_hold(&sent->ticket);
  sent->ticket.on_callback_thread = true;
  sent->ticket.callback = request->callback;
  sent->ticket.context = request->context;
  sent->sender = node->command_sender;
  sent->request = *request;
  sent->request.body = NULL;
  sent->is_watched = has_handle || request->callback;
  sent->end.run = run_end;
  sent->cancel.run = run_cancel;
  return sent;
}

static pslite_status send_to_scheduler(struct sent_command *sent, const void *body,
                                       struct error *error) {
  struct command_sender *sender = sent->sender;
  const struct control_message message = {.id = (uintptr_t)sent,
                                          .role = sent->request.roles,
                                          .rank = sent->request.rank,
                                          .app = sent->request.app,
                                          .command = sent->request.command,
                                          .body = body,
                                          .body_size = sent->request.body_size};
  pthread_mutex_lock(&sender->lock);
  pslite_status status = control_send(sender->node->control, &message, error);
  if (!status) {
    list_append(&sender->sent, &sent->link);
    sender->incomplete++;
  }
  pthread_mutex_unlock(&sender->lock);
  return status;
}

pslite_status command_send(pslite_node *node, const pslite_command *command, pslite_ticket **ticket,
                           struct error *error) {
  pslite_status status;
  if ((status = check_receivers(node, command->roles, command->rank, error)) ||
      (status =
           command_body_check("pslite_send_command", command->body, command->body_size, error)))
    return status;
  struct sent_command *sent = make_sent(node, command, ticket != NULL);
  if (!sent)
    return FAIL(error, PSLITE_NO_MEMORY, "pslite_send_command: no memory for the command");
  if (ticket)
    *ticket = &sent->ticket;
  status = send_to_scheduler(sent, command->body, error);
  if (!status)
    return PSLITE_OK;
  if (ticket)
    *ticket = NULL;
  free(sent);
  return FAIL(error, status, "command %d of application %u was not sent: %s", command->command,
              command->app, error->text);
}

pslite_status pslite_send_command(pslite_node *node, const pslite_command *command,
                                  pslite_ticket **ticket) {
  pslite_command request;
  if (ticket)
    *ticket = NULL;
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status)
    return status;
  if (!command)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_send_command: the command is NULL");
  if ((status = sized_read(&request, sizeof request, command, "pslite_command", &thread_error)) ||
      (status = reserved_apps_check_commands(request.app, __func__, &thread_error)))
    return status;
  return command_send(node, &request, ticket, &thread_error);
}

pslite_status command_sender_finish(struct command_sender *sender, struct error *error) {
  pthread_mutex_lock(&sender->lock);
  while (sender->incomplete && interruptible_wait(&sender->idle, &sender->lock))
    continue;
  pslite_status status = failure_report(&sender->unwatched, error);
  pthread_mutex_unlock(&sender->lock);
  return status;
}

void command_sender_stop(struct command_sender *sender) {
  pthread_mutex_lock(&sender->lock);
  LIST_EACH (entry, &sender->sent) {
    struct sent_command *sent = CONTAINER_OF(entry, struct sent_command, link);
    if (sent->has_last_reply)
      continue;
    sent->has_last_reply = true;
    atomic_store(&sent->missing_reason, PSLITE_FINISHED);
    executor_post(sender->node->executor, &sent->end);
  }
  pthread_mutex_unlock(&sender->lock);
}

void command_sender_destroy(struct command_sender *sender) {
  if (!sender)
    return;
  LIST_EACH (entry, &sender->sent)
    free_sent(CONTAINER_OF(entry, struct sent_command, link));
  failure_clear(&sender->unwatched);
  pthread_cond_destroy(&sender->idle);
  pthread_mutex_destroy(&sender->lock);
  free(sender);
}
