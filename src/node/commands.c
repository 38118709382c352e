/* Everything that the application sees of a command happens on the callback thread, in the order in
 * which the control thread posted it. */
#include "node/commands.h"

#include "base/interrupt.h"
#include "base/sized.h"
#include "base/text.h"
#include "node/node.h"
#include "node/ticket.h"
#include "pslite/command.h"

#include <stdlib.h>
#include <string.h>

#define ALL_ROLES (PSLITE_SCHEDULER | PSLITE_SERVER | PSLITE_WORKER)
/* The records of this many answered commands are left alone, so that a second answer is an error of
 * that call rather than the answer to another command. */
#define ANSWERED_TO_KEEP 1024

struct commands {
  pslite_node *node;
  pthread_mutex_t lock; /* of the rest; may be held while calling control */
  pthread_cond_t idle;
  bool is_finishing;
  struct list sent;
  size_t incomplete;
  struct failure unwatched;
  struct list handlers;
  struct list waiting; /* received commands with no handler yet */
  struct list unanswered;
  struct list answered;
  size_t answered_count;
};

/* The control plane holds a reference to it until the last reply. */
struct sent_command {
  pslite_ticket ticket;
  struct commands *commands;
  struct list link;
  pslite_command request; /* without its body */
  bool is_watched;
  bool has_last_reply; /* the control thread's, until it has stopped */
  bool is_complete;    /* the callback thread's */
  atomic_bool is_cancelled;
  atomic_int fault; /* a status: why replies are missing */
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

struct command_handler {
  struct list link;
  uint32_t app;
  void (*handle)(void *context, pslite_message *command);
  void *context;
};

struct received_command {
  pslite_message message;
  struct commands *commands;
  struct list link;
  struct task task;
  const struct command_handler *handler;
  uint64_t id;
  char *body; /* NULL once it is answered */
};

pslite_status commands_create(pslite_node *node, struct commands **result, struct error *error) {
  struct commands *commands = malloc(sizeof *commands);
  if (!commands)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the node's commands");
  *commands = (struct commands){
      .node = node, .lock = PTHREAD_MUTEX_INITIALIZER, .idle = PTHREAD_COND_INITIALIZER};
  list_init(&commands->sent);
  list_init(&commands->handlers);
  list_init(&commands->waiting);
  list_init(&commands->unanswered);
  list_init(&commands->answered);
  *result = commands;
  return PSLITE_OK;
}

/* `body` has room for a zero after the copy. */
static pslite_message copy_message(const struct control_message *from, char *body) {
  memcpy(body, from->body, from->body_size);
  body[from->body_size] = '\0';
  return (pslite_message){from->role, from->rank, from->app, from->command, body, from->body_size};
}

static pslite_status check_body(const char *call, const void *body, size_t size,
                                struct error *error) {
  if (!body && size)
    return FAIL(error, PSLITE_INVALID, "%s: the body is NULL, but its size is %zu", call, size);
  if (size > PSLITE_MAX_COMMAND_SIZE)
    return FAIL(error, PSLITE_LIMIT,
                "%s: the body has %zu bytes, and the limit is %s.\n  Push larger values instead.",
                call, size, size_text(PSLITE_MAX_COMMAND_SIZE).text);
  return PSLITE_OK;
}

/* Sending. */

static void record_failure(struct sent_command *sent, pslite_status status, const char *cause) {
  error_set(&thread_error, "command %d of application %u failed: %s", sent->request.command,
            sent->request.app, cause);
  failure_record(&sent->ticket.failure, status, pslite_last_error());
}

/* The caller holds a reference. */
static void complete(struct sent_command *sent) {
  struct commands *commands = sent->commands;
  sent->is_complete = true;
  ticket_complete(&sent->ticket);
  pthread_mutex_lock(&commands->lock);
  if (!sent->is_watched && sent->ticket.failure.status)
    failure_record(&commands->unwatched, failure_report(&sent->ticket.failure, &thread_error),
                   pslite_last_error());
  if (--commands->incomplete == 0)
    pthread_cond_broadcast(&commands->idle);
  pthread_mutex_unlock(&commands->lock);
}

static void run_end(struct task *task) {
  struct sent_command *sent = CONTAINER_OF(task, struct sent_command, end);
  pslite_status fault = atomic_load(&sent->fault);
  if (!sent->is_complete) {
    if (fault)
      record_failure(sent, fault,
                     fault == PSLITE_NO_MEMORY ? "there was no memory for a reply"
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
    atomic_store(&sent->fault, PSLITE_NO_MEMORY);
    return;
  }
  reply->task.run = run_reply;
  reply->sent = sent;
  reply->status = message->status;
  reply->message = copy_message(message, reply->body);
  executor_post(sent->commands->node->executor, &reply->task);
}

void commands_on_reply(struct commands *commands, const struct control_message *reply, bool last) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the id is our own, and never crosses the wire
  struct sent_command *sent = (struct sent_command *)(uintptr_t)reply->id;
  if (reply->status || (reply->role && sent->request.replied))
    post_reply(sent, reply);
  if (last) {
    sent->has_last_reply = true;
    executor_post(commands->node->executor, &sent->end);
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
  struct commands *commands = sent->commands;
  pthread_mutex_lock(&commands->lock);
  free_sent(sent);
  pthread_mutex_unlock(&commands->lock);
}

static const struct ticket_kind command_kind = {.cancel = cancel_sent, .destroy = destroy_sent};

static pslite_status check_addressees(const pslite_node *node, unsigned roles, int rank,
                                      struct error *error) {
  if (!roles || (roles & ~(unsigned)ALL_ROLES))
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
  sent->commands = node->commands;
  sent->request = *request;
  sent->request.body = NULL;
  sent->is_watched = has_handle || request->callback;
  sent->end.run = run_end;
  sent->cancel.run = run_cancel;
  return sent;
}

static pslite_status launch(struct sent_command *sent, const void *body, struct error *error) {
  struct commands *commands = sent->commands;
  const struct control_message message = {.id = (uintptr_t)sent,
                                          .role = sent->request.roles,
                                          .rank = sent->request.rank,
                                          .app = sent->request.app,
                                          .command = sent->request.command,
                                          .body = body,
                                          .body_size = sent->request.body_size};
  pthread_mutex_lock(&commands->lock);
  pslite_status status = control_send(commands->node->control, &message, error);
  if (!status) {
    list_append(&commands->sent, &sent->link);
    commands->incomplete++;
  }
  pthread_mutex_unlock(&commands->lock);
  return status;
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
      (status = check_addressees(node, request.roles, request.rank, &thread_error)) ||
      (status = check_body(__func__, request.body, request.body_size, &thread_error)))
    return status;
  struct sent_command *sent = make_sent(node, &request, ticket != NULL);
  if (!sent)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_send_command: no memory for the command");
  if (ticket)
    *ticket = &sent->ticket;
  status = launch(sent, request.body, &thread_error);
  if (!status)
    return PSLITE_OK;
  if (ticket)
    *ticket = NULL;
  free(sent);
  return FAIL(&thread_error, status, "command %d of application %u was not sent: %s",
              request.command, request.app, pslite_last_error());
}

/* Receiving. The static functions down to `answer` need the lock. */

static pslite_status send_answer(struct commands *commands, uint64_t id, pslite_status status,
                                 const void *body, size_t size, struct error *error) {
  const struct control_message reply = {
      .id = id, .status = status, .body = body, .body_size = size};
  return control_reply(commands->node->control, &reply, error);
}

static void turn_away(struct commands *commands, uint64_t id, pslite_status status) {
  const char *message = status == PSLITE_NO_MEMORY
                            ? "it has no memory for the command"
                            : "it called pslite_finish without calling pslite_serve_commands for "
                              "this application";
  if (send_answer(commands, id, status, message, strlen(message), &thread_error) ==
      PSLITE_NO_MEMORY)
    control_resign(commands->node->control, "it had no memory to answer a command");
}

static void retire(struct received_command *received) {
  free(received->body);
  received->body = NULL;
  list_remove(&received->link);
  list_append(&received->commands->answered, &received->link);
  received->commands->answered_count++;
}

static struct received_command *make_received(struct commands *commands,
                                              const struct control_message *command) {
  char *body = malloc(command->body_size + 1);
  struct received_command *received = NULL;
  if (body && commands->answered_count > ANSWERED_TO_KEEP) {
    commands->answered_count--;
    received = CONTAINER_OF(list_pop(&commands->answered), struct received_command, link);
  } else if (!body || !(received = malloc(sizeof *received))) {
    free(body);
    return NULL;
  }
  *received = (struct received_command){.message = copy_message(command, body),
                                        .commands = commands,
                                        .id = command->id,
                                        .body = body};
  list_append(&commands->waiting, &received->link);
  return received;
}

static const struct command_handler *find_handler(struct commands *commands, uint32_t app) {
  LIST_EACH (entry, &commands->handlers) {
    const struct command_handler *handler = CONTAINER_OF(entry, struct command_handler, link);
    if (handler->app == app)
      return handler;
  }
  return NULL;
}

static void run_handler(struct task *task) {
  struct received_command *received = CONTAINER_OF(task, struct received_command, task);
  received->handler->handle(received->handler->context, &received->message);
}

static void dispatch(struct received_command *received, const struct command_handler *handler) {
  received->handler = handler;
  received->task.run = run_handler;
  list_remove(&received->link);
  list_append(&received->commands->unanswered, &received->link);
  executor_post(received->commands->node->executor, &received->task);
}

static pslite_status add_handler(struct commands *commands, const struct command_handler *wanted,
                                 struct error *error) {
  if (find_handler(commands, wanted->app))
    return FAIL(error, PSLITE_INVALID,
                "pslite_serve_commands: application %u has a handler already", wanted->app);
  struct command_handler *handler = malloc(sizeof *handler);
  if (!handler)
    return FAIL(error, PSLITE_NO_MEMORY, "pslite_serve_commands: no memory for the handler");
  *handler = *wanted;
  list_append(&commands->handlers, &handler->link);
  LIST_EACH (entry, &commands->waiting) {
    struct received_command *received = CONTAINER_OF(entry, struct received_command, link);
    if (received->message.app == handler->app)
      dispatch(received, handler);
  }
  return PSLITE_OK;
}

/* A command that could not be answered for want of memory can be answered again. */
static pslite_status answer(const char *call, pslite_message *command, pslite_status outcome,
                            const void *body, size_t size, struct error *error) {
  if (!command)
    return FAIL(error, PSLITE_INVALID, "%s: the command is NULL", call);
  struct received_command *received = CONTAINER_OF(command, struct received_command, message);
  struct commands *commands = received->commands;
  pslite_status status = node_check(commands->node, call, error);
  if (status || (status = check_body(call, body, size, error)))
    return status;
  pthread_mutex_lock(&commands->lock);
  if (!received->body)
    status = FAIL(error, PSLITE_INVALID, "%s: the command has been answered already", call);
  else if ((status = send_answer(commands, received->id, outcome, body, size, error)) !=
           PSLITE_NO_MEMORY)
    retire(received);
  pthread_mutex_unlock(&commands->lock);
  return status;
}

void commands_on_command(struct commands *commands, const struct control_message *command) {
  pthread_mutex_lock(&commands->lock);
  const struct command_handler *handler = find_handler(commands, command->app);
  struct received_command *received = NULL;
  if (!handler && commands->is_finishing)
    turn_away(commands, command->id, PSLITE_FINISHED);
  else if (!(received = make_received(commands, command)))
    turn_away(commands, command->id, PSLITE_NO_MEMORY);
  else if (handler)
    dispatch(received, handler);
  pthread_mutex_unlock(&commands->lock);
}

pslite_status pslite_serve_commands(pslite_node *node, uint32_t app,
                                    void (*handle)(void *context, pslite_message *command),
                                    void *context) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status)
    return status;
  if (!handle)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_serve_commands: the handler is NULL");
  pthread_mutex_lock(&node->commands->lock);
  status = add_handler(node->commands,
                       &(struct command_handler){.app = app, .handle = handle, .context = context},
                       &thread_error);
  pthread_mutex_unlock(&node->commands->lock);
  return status;
}

pslite_status pslite_reply_command(pslite_message *command, const void *body, size_t body_size) {
  return answer(__func__, command, PSLITE_OK, body, body_size, &thread_error);
}

pslite_status pslite_reject_command(pslite_message *command, const char *message) {
  if (!message)
    message = "rejected, with no reason given";
  return answer(__func__, command, PSLITE_REJECTED, message, strnlen(message, ERROR_CAPACITY),
                &thread_error);
}

/* Ending. */

pslite_status commands_finish(struct commands *commands, struct error *error) {
  pthread_mutex_lock(&commands->lock);
  commands->is_finishing = true;
  LIST_EACH (entry, &commands->waiting) {
    struct received_command *received = CONTAINER_OF(entry, struct received_command, link);
    turn_away(commands, received->id, PSLITE_FINISHED);
    retire(received);
  }
  while (commands->incomplete && interruptible_wait(&commands->idle, &commands->lock))
    continue;
  pslite_status status = failure_report(&commands->unwatched, error);
  pthread_mutex_unlock(&commands->lock);
  return status;
}

void commands_stop(struct commands *commands) {
  pthread_mutex_lock(&commands->lock);
  LIST_EACH (entry, &commands->sent) {
    struct sent_command *sent = CONTAINER_OF(entry, struct sent_command, link);
    if (sent->has_last_reply)
      continue;
    sent->has_last_reply = true;
    atomic_store(&sent->fault, PSLITE_FINISHED);
    executor_post(commands->node->executor, &sent->end);
  }
  pthread_mutex_unlock(&commands->lock);
}

void commands_destroy(struct commands *commands) {
  if (!commands)
    return;
  LIST_EACH (entry, &commands->sent)
    free_sent(CONTAINER_OF(entry, struct sent_command, link));
  LIST_EACH (entry, &commands->handlers)
    free(CONTAINER_OF(entry, struct command_handler, link));
  list_move_all(&commands->answered, &commands->waiting);
  list_move_all(&commands->answered, &commands->unanswered);
  LIST_EACH (entry, &commands->answered) {
    struct received_command *received = CONTAINER_OF(entry, struct received_command, link);
    free(received->body);
    free(received);
  }
  failure_clear(&commands->unwatched);
  pthread_cond_destroy(&commands->idle);
  pthread_mutex_destroy(&commands->lock);
  free(commands);
}
