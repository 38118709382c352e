#include "node/command_receiver.h"

#include "node/command_body.h"
#include "node/reserved_apps.h"

#include <stdlib.h>

/* The records of this many answered commands are not reused yet. A second answer to one of them is
 * then reported as an error, instead of being taken for the answer to a later command. */
#define ANSWERED_TO_KEEP 1024

struct command_receiver {
  pslite_node *node;
  pthread_mutex_t lock; /* guards the rest; may be held while calling the control plane */
  bool is_finishing;
  struct list handlers;
  /* Each received_command is in one of these three lists. */
  struct list waiting; /* its application has no handler yet */
  struct list unanswered;
  struct list answered;
  size_t answered_count;
};

struct command_handler {
  struct list link;
  uint32_t app;
  void (*handle)(void *context, pslite_message *command);
  void *context;
};

struct received_command {
  pslite_message message;
  struct command_receiver *receiver;
  struct list link;
  struct task task;
  const struct command_handler *handler;
  uint64_t id;
  char *body; /* NULL once it is answered */
};

pslite_status command_receiver_create(pslite_node *node, struct command_receiver **result,
                                      struct error *error) {
  struct command_receiver *receiver = malloc(sizeof *receiver);
  if (!receiver)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the node's commands");
  *receiver = (struct command_receiver){.node = node, .lock = PTHREAD_MUTEX_INITIALIZER};
  list_init(&receiver->handlers);
  list_init(&receiver->waiting);
  list_init(&receiver->unanswered);
  list_init(&receiver->answered);
  *result = receiver;
  return PSLITE_OK;
}

/* ---- The static functions from here to add_handler need the lock. ---- */

static pslite_status send_answer(struct command_receiver *receiver, uint64_t id,
                                 pslite_status status, const void *body, size_t size,
                                 struct error *error) {
  const struct control_message reply = {
      .id = id, .status = status, .body = body, .body_size = size};
  return control_reply(receiver->node->control, &reply, error);
}

static void refuse(struct command_receiver *receiver, uint64_t id, pslite_status status) {
  const char *message = status == PSLITE_NO_MEMORY
                            ? "it has no memory for the command"
                            : "it called pslite_finish without calling pslite_serve_commands for "
                              "this application";
  struct error ignored = {0};
  if (send_answer(receiver, id, status, message, strlen(message), &ignored) == PSLITE_NO_MEMORY)
    control_resign(receiver->node->control, "it had no memory to answer a command");
}

static void mark_answered(struct received_command *received) {
  free(received->body);
  received->body = NULL;
  list_remove(&received->link);
  list_append(&received->receiver->answered, &received->link);
  received->receiver->answered_count++;
}

static struct received_command *make_received(struct command_receiver *receiver,
                                              const struct control_message *command) {
  char *body = malloc(command->body_size + 1);
  struct received_command *received = NULL;
  if (body && receiver->answered_count > ANSWERED_TO_KEEP) {
    receiver->answered_count--;
    received = CONTAINER_OF(list_pop(&receiver->answered), struct received_command, link);
  } else if (!body || !(received = malloc(sizeof *received))) {
    free(body);
    return NULL;
  }
  *received = (struct received_command){.message = command_body_copy(command, body),
                                        .receiver = receiver,
                                        .id = command->id,
                                        .body = body};
  list_append(&receiver->waiting, &received->link);
  return received;
}

static const struct command_handler *find_handler(struct command_receiver *receiver, uint32_t app) {
  LIST_EACH (entry, &receiver->handlers) {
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
  list_append(&received->receiver->unanswered, &received->link);
  executor_post(received->receiver->node->executor, &received->task);
}

static pslite_status add_handler(struct command_receiver *receiver,
                                 const struct command_handler *wanted, struct error *error) {
  if (find_handler(receiver, wanted->app))
    return FAIL(error, PSLITE_INVALID,
                "pslite_serve_commands: application %u has a handler already", wanted->app);
  struct command_handler *handler = malloc(sizeof *handler);
  if (!handler)
    return FAIL(error, PSLITE_NO_MEMORY, "pslite_serve_commands: no memory for the handler");
  *handler = *wanted;
  list_append(&receiver->handlers, &handler->link);
  LIST_EACH (entry, &receiver->waiting) {
    struct received_command *received = CONTAINER_OF(entry, struct received_command, link);
    if (received->message.app == handler->app)
      dispatch(received, handler);
  }
  return PSLITE_OK;
}

/* If there is no memory for the answer, the command stays unanswered, so the call can be
 * repeated. */
static pslite_status answer(const char *call, pslite_message *command, pslite_status outcome,
                            const void *body, size_t size, struct error *error) {
  if (!command)
    return FAIL(error, PSLITE_INVALID, "%s: the command is NULL", call);
  struct received_command *received = CONTAINER_OF(command, struct received_command, message);
  struct command_receiver *receiver = received->receiver;
  pslite_status status = node_check(receiver->node, call, error);
  if (status || (status = command_body_check(call, body, size, error)))
    return status;
  pthread_mutex_lock(&receiver->lock);
  if (!received->body)
    status = FAIL(error, PSLITE_INVALID, "%s: the command has been answered already", call);
  else if ((status = send_answer(receiver, received->id, outcome, body, size, error)) !=
           PSLITE_NO_MEMORY)
    mark_answered(received);
  pthread_mutex_unlock(&receiver->lock);
  return status;
}

void command_receiver_on_command(struct command_receiver *receiver,
                                 const struct control_message *command) {
  pthread_mutex_lock(&receiver->lock);
  const struct command_handler *handler = find_handler(receiver, command->app);
  struct received_command *received = NULL;
  if (!handler && receiver->is_finishing)
    refuse(receiver, command->id, PSLITE_FINISHED);
  else if (!(received = make_received(receiver, command)))
    refuse(receiver, command->id, PSLITE_NO_MEMORY);
  else if (handler)
    dispatch(received, handler);
  pthread_mutex_unlock(&receiver->lock);
}

pslite_status command_receiver_serve(struct command_receiver *receiver, uint32_t app,
                                     void (*handle)(void *context, pslite_message *command),
                                     void *context, struct error *error) {
  pthread_mutex_lock(&receiver->lock);
  pslite_status status = add_handler(
      receiver, &(struct command_handler){.app = app, .handle = handle, .context = context}, error);
  pthread_mutex_unlock(&receiver->lock);
  return status;
}

pslite_status pslite_serve_commands(pslite_node *node, uint32_t app,
                                    void (*handle)(void *context, pslite_message *command),
                                    void *context) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status)
    return status;
  if (!handle)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_serve_commands: the handler is NULL");
  status = reserved_apps_check_commands(app, __func__, &thread_error);
  return status
             ? status
             : command_receiver_serve(node->command_receiver, app, handle, context, &thread_error);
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

void command_receiver_finish(struct command_receiver *receiver) {
  pthread_mutex_lock(&receiver->lock);
  receiver->is_finishing = true;
  LIST_EACH (entry, &receiver->waiting) {
    struct received_command *received = CONTAINER_OF(entry, struct received_command, link);
    refuse(receiver, received->id, PSLITE_FINISHED);
    mark_answered(received);
  }
  pthread_mutex_unlock(&receiver->lock);
}

void command_receiver_destroy(struct command_receiver *receiver) {
  if (!receiver)
    return;
  LIST_EACH (entry, &receiver->handlers)
    free(CONTAINER_OF(entry, struct command_handler, link));
  list_move_all(&receiver->answered, &receiver->waiting);
  list_move_all(&receiver->answered, &receiver->unanswered);
  LIST_EACH (entry, &receiver->answered) {
    struct received_command *received = CONTAINER_OF(entry, struct received_command, link);
    free(received->body);
    free(received);
  }
  pthread_mutex_destroy(&receiver->lock);
  free(receiver);
}
