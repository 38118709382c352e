/* Sends commands, and runs command handlers that are written in Python. */
#include "core.h"

/* ---- Sending ---- */

/* The library calls this for each reply, on the thread that later completes the ticket. */
static void on_reply(void *context, const pslite_message *reply) {
  struct ticket *ticket = context;
  PyGILState_STATE state = handler_begin();
  PyObject *result = PyObject_CallFunction(ticket->store_reply, "Iiy#", reply->role, reply->rank,
                                           reply->body, (Py_ssize_t)reply->body_size);
  if (!result) {
    ticket->has_lost_reply = true;
    PyErr_WriteUnraisable(ticket->store_reply);
  }
  Py_XDECREF(result);
  handler_end(state);
}

static PyObject *send_command(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  PyObject *store_reply, *result = NULL;
  Py_buffer body;
  pslite_command command = {
      .struct_size = sizeof command, .replied = on_reply, .callback = ticket_completed};
  if (!PyArg_ParseTuple(arguments, "O!IiIiy*O", ticket_type, &ticket, &command.roles, &command.rank,
                        &command.app, &command.command, &body, &store_reply))
    return NULL;
  /* A server spends most of its life in finish(), and its handlers may still send commands. */
  if (ticket_begin(ticket, in_handler ? STAGE_FINISHING : STAGE_RUNNING)) {
    command.body = body.buf;
    command.body_size = (size_t)body.len;
    command.context = ticket;
    ticket->store_reply = Py_NewRef(store_reply);
    pslite_status status;
    WITHOUT_GIL(status = pslite_send_command(ticket->node->handle, &command, &ticket->handle));
    result = ticket_issued(ticket, status);
  }
  PyBuffer_Release(&body);
  return result;
}

/* ---- Handling ---- */

struct command {
  PyObject base;
  struct node *node;
  /* The handle is NULL once the command has been answered. */
  pslite_message *handle;
};

/* Rejects the command, unless it has been answered or its node has ended. Returns whether the
 * command was unanswered. */
static bool reject_if_unanswered(struct command *command, const char *message) {
  pslite_message *handle = command->handle;
  command->handle = NULL;
  if (handle && node_try_enter(command->node, STAGE_FINISHING)) {
    WITHOUT_GIL(pslite_reject_command(handle, message));
    node_exit(command->node);
  }
  return handle != NULL;
}

static void dealloc(PyObject *object) {
  struct command *command = (struct command *)object;
  reject_if_unanswered(command,
                       "the handler dropped the command without calling reply() or reject()");
  Py_DECREF(&command->node->base);
  free_object(object);
}

static void call_handler(void *context, pslite_message *handle) {
  PyObject *function = context_handler(context), *result = NULL;
  tickets_release_completed(context_node(context));
  struct command *command = (struct command *)PyType_GenericAlloc(command_type, 0);
  if (command) {
    command->node = (struct node *)Py_NewRef(&context_node(context)->base);
    command->handle = handle;
    result = PyObject_CallFunction(function, "OIiiy#", command, handle->role, handle->rank,
                                   handle->command, handle->body, (Py_ssize_t)handle->body_size);
  } else {
    pslite_reject_command(handle, "the node is out of memory");
  }
  if (!result)
    PyErr_WriteUnraisable(function);
  Py_XDECREF(result);
  Py_XDECREF((PyObject *)command);
}

static void handle_command(void *context, pslite_message *handle) {
  PyGILState_STATE state = handler_begin();
  if (context_node(context)->stage != STAGE_ENDED)
    call_handler(context, handle);
  handler_end(state);
}

static PyObject *serve_commands(PyObject *module, PyObject *arguments) {
  struct node *node;
  uint32_t app;
  PyObject *function;
  if (!PyArg_ParseTuple(arguments, "O!IO", node_type, &node, &app, &function) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  void *context = context_new(node, function, Py_None);
  pslite_status status = PSLITE_OK;
  if (context)
    WITHOUT_GIL(status = pslite_serve_commands(node->handle, app, handle_command, context));
  node_exit(node);
  return context ? check_status(status) : NULL;
}

static PyObject *send_reply(struct command *command, const Py_buffer *body) {
  pslite_message *handle = command->handle;
  if (!handle)
    return raise_error(PSLITE_INVALID, "the command has been answered already");
  if (!node_enter(command->node, STAGE_FINISHING))
    return NULL;
  /* Clear the handle before releasing the GIL, so that another thread cannot answer too. */
  command->handle = NULL;
  pslite_status status;
  WITHOUT_GIL(status = pslite_reply_command(handle, body->buf, (size_t)body->len));
  /* After these failures nothing was sent, so the command still needs an answer. */
  if (status == PSLITE_LIMIT || status == PSLITE_NO_MEMORY)
    command->handle = handle;
  node_exit(command->node);
  return check_status(status);
}

static PyObject *reply_command(PyObject *module, PyObject *arguments) {
  struct command *command;
  Py_buffer body;
  if (!PyArg_ParseTuple(arguments, "O!y*", command_type, &command, &body))
    return NULL;
  PyObject *result = send_reply(command, &body);
  PyBuffer_Release(&body);
  return result;
}

static PyObject *reject_command(PyObject *module, PyObject *arguments) {
  struct command *command;
  const char *message;
  if (!PyArg_ParseTuple(arguments, "O!y", command_type, &command, &message) ||
      !node_check_process(command->node))
    return NULL;
  return PyBool_FromLong(reject_if_unanswered(command, message));
}

PyMethodDef command_functions[] = {{"send_command", send_command, METH_VARARGS, NULL},
                                   {"serve_commands", serve_commands, METH_VARARGS, NULL},
                                   {"reply_command", reply_command, METH_VARARGS, NULL},
                                   {"reject_command", reject_command, METH_VARARGS, NULL},
                                   {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {0}};

PyType_Spec command_spec = {"pslite._core.Command", sizeof(struct command), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
