/* Tickets. The thread that completes a ticket has no GIL, so it only records the result and pushes
 * the ticket on a stack. A later call that holds the GIL releases the ticket's buffers. If the
 * ticket has a callback, a Python thread runs the callback and then releases the buffers. */
#include "core.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A callback refers to its ticket, so the garbage collector must see that cycle. It never collects
 * a ticket in flight, because the node holds a reference that the collector cannot see. */
static int traverse(PyObject *object, visitproc visit, void *arg) {
  Py_VISIT(((struct ticket *)object)->callback);
  return 0;
}

static void dealloc(PyObject *object) {
  struct ticket *ticket = (struct ticket *)object;
  PyObject_GC_UnTrack(object);
  if (ticket->handle && node_try_enter(ticket->node, STAGE_FINISHING)) {
    pslite_release(ticket->handle);
    node_exit(ticket->node);
  }
  Py_XDECREF(ticket->buffers);
  Py_XDECREF(ticket->callback);
  Py_XDECREF(ticket->store_reply);
  Py_DECREF(&ticket->node->base);
  free(ticket->message);
  free(ticket->fates);
  free(ticket->answer);
  free_object(object);
}

PyObject *ticket_new(struct node *node, PyObject *buffers, PyObject *callback) {
  struct ticket *ticket = (struct ticket *)PyType_GenericAlloc(ticket_type, 0);
  if (!ticket)
    return NULL;
  ticket->node = (struct node *)Py_NewRef(&node->base);
  ticket->buffers = Py_NewRef(buffers);
  ticket->has_callback = callback != Py_None;
  ticket->callback = ticket->has_callback ? Py_NewRef(callback) : NULL;
  return &ticket->base;
}

static PyObject *new_ticket(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *buffers, *callback;
  if (!PyArg_ParseTuple(arguments, "O!OO", node_type, &node, &buffers, &callback))
    return NULL;
  return ticket_new(node, buffers, callback);
}

/* ---- Issuing ---- */

static void release_references(struct ticket *ticket) {
  Py_CLEAR(ticket->buffers);
  Py_CLEAR(ticket->callback);
  Py_CLEAR(ticket->store_reply);
}

bool ticket_begin(struct ticket *ticket, enum stage latest) {
  struct node *node = ticket->node;
  tickets_release_completed(node);
  if (node_enter(node, latest)) {
    if (PySet_Add(node->in_flight, &ticket->base) == 0) {
      node->pending_callbacks += ticket->has_callback;
      return true;
    }
    node_exit(node);
  }
  release_references(ticket);
  return false;
}

PyObject *ticket_issued(struct ticket *ticket, pslite_status status) {
  struct node *node = ticket->node;
  node_exit(node);
  if (status == PSLITE_OK)
    Py_RETURN_NONE;
  node->pending_callbacks -= ticket->has_callback;
  PySet_Discard(node->in_flight, &ticket->base);
  check_status(status);
  release_references(ticket);
  return NULL;
}

/* ---- Completing ---- */

/* Marks the ticket as done, and pushes it on one of the node's stacks. It needs no GIL. Another
 * thread may free the ticket as soon as it is on the stack. */
static void publish(struct ticket *ticket) {
  struct node *node = ticket->node;
  bool has_callback = ticket->has_callback;
  _Atomic(struct ticket *) *stack =
      has_callback ? &node->completed_with_callback : &node->completed;
  ticket->is_done = true;
  ticket->next = *stack;
  while (!atomic_compare_exchange_weak(stack, &ticket->next, ticket))
    continue;
  if (has_callback)
    sem_post(&node->callback_wakeup);
}

/* Copies an answer that the library allocated, because the library frees it with the node. */
static bool copy_answer(struct ticket *ticket, pslite_ticket *handle) {
  const void *values;
  const uint64_t *lengths;
  size_t size, lengths_size = ticket->answer_key_count * sizeof *lengths;
  if (pslite_get_pulled(handle, &values, &size, &lengths) != PSLITE_OK)
    return false;
  char *answer = malloc(lengths_size + size);
  if (!answer)
    return false;
  memcpy(answer, lengths, lengths_size);
  if (size)
    memcpy(answer + lengths_size, values, size);
  ticket->answer = answer;
  ticket->answer_size = lengths_size + size;
  return true;
}

static void record_failure(struct ticket *ticket, pslite_status status, const char *message) {
  ticket->status = status;
  ticket->message = strdup(message);
}

/* Copies the fates, because the program may raise the failure after the node has ended. */
static void copy_fates(struct ticket *ticket, pslite_ticket *handle) {
  ticket->fate_count = pslite_count(ticket->node->handle, PSLITE_SERVER);
  ticket->fates = calloc((size_t)ticket->fate_count, sizeof *ticket->fates);
  for (int server = 0; ticket->fates && server < ticket->fate_count; server++)
    if (pslite_get_fate(handle, server, &ticket->fates[server]) != PSLITE_OK)
      ticket->fates[server] = PSLITE_FATE_UNKNOWN;
}

void ticket_completed(void *context, pslite_ticket *handle, pslite_status status) {
  struct ticket *ticket = context;
  if (status != PSLITE_OK)
    record_failure(ticket, status, pslite_last_error());
  else if (ticket->answer_key_count && !copy_answer(ticket, handle))
    record_failure(ticket, PSLITE_NO_MEMORY, "no memory for a pull's answer");
  else if (ticket->has_lost_reply)
    record_failure(ticket, PSLITE_NO_MEMORY, "no memory for a command's reply");
  if (ticket->status != PSLITE_OK && ticket->has_fates)
    copy_fates(ticket, handle);
  publish(ticket);
}

/* Takes a new ticket that stands for no request, and has the Python thread run its callback. */
static PyObject *queue_callback(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  if (!PyArg_ParseTuple(arguments, "O!", ticket_type, &ticket) ||
      PySet_Add(ticket->node->in_flight, &ticket->base) < 0)
    return NULL;
  ticket->node->pending_callbacks += ticket->has_callback;
  publish(ticket);
  Py_RETURN_NONE;
}

static void run_callback(struct ticket *ticket) {
  PyObject *result = PyObject_CallNoArgs(ticket->callback);
  if (!result)
    PyErr_WriteUnraisable(ticket->callback);
  Py_XDECREF(result);
}

/* Empties a stack. In the order of completion, it runs each ticket's callback and releases its
 * buffers. */
static void process_completed(struct node *node, _Atomic(struct ticket *) *stack) {
  struct ticket *first = NULL;
  for (struct ticket *ticket = atomic_exchange(stack, NULL), *next; ticket; ticket = next) {
    next = ticket->next;
    ticket->next = first;
    first = ticket;
  }
  for (struct ticket *ticket = first, *next; ticket; ticket = next) {
    next = ticket->next;
    if (ticket->has_callback)
      run_callback(ticket);
    ticket->is_reported |= ticket->is_fetch && ticket->status == PSLITE_FINISHED;
    if (ticket->status != PSLITE_OK && !ticket->is_reported &&
        PyDict_SetItem(node->unreported, &ticket->base, Py_None) < 0)
      PyErr_WriteUnraisable(&ticket->base);
    node->pending_callbacks -= ticket->has_callback;
    release_references(ticket);
    PySet_Discard(node->in_flight, &ticket->base);
  }
}

void tickets_release_completed(struct node *node) {
  if (node->completed && node->fork_count == fork_count)
    process_completed(node, &node->completed);
}

void tickets_end(struct node *node) {
  PyObject *tickets = PySequence_List(node->in_flight);
  if (!tickets)
    PyErr_WriteUnraisable(&node->base);
  for (Py_ssize_t i = 0; tickets && i < PyList_Size(tickets); i++) {
    struct ticket *ticket = (struct ticket *)PyList_GetItem(tickets, i);
    if (!ticket->is_done) {
      record_failure(ticket, PSLITE_FINISHED, "the node ended while the request was in flight");
      publish(ticket);
    }
  }
  Py_XDECREF(tickets);
  tickets_release_completed(node);
  sem_post(&node->callback_wakeup);
}

/* The main function of the Python thread that runs callbacks. It returns when the node has ended
 * and the last callback has run. */
static PyObject *run_callbacks(PyObject *module, PyObject *arguments) {
  struct node *node;
  if (!PyArg_ParseTuple(arguments, "O!", node_type, &node))
    return NULL;
  while (node->fork_count == fork_count && (!node->has_ended || node->pending_callbacks)) {
    WITHOUT_GIL(sem_wait(&node->callback_wakeup));
    process_completed(node, &node->completed_with_callback);
  }
  Py_RETURN_NONE;
}

/* ---- Waiting, and reading the result ---- */

/* The caller has entered the node. Returns false with an exception set if the library refuses the
 * wait. */
static bool wait_and_exit_node(struct ticket *ticket, double seconds) {
  pslite_status status;
  WITHOUT_GIL(status = pslite_wait(ticket->handle, seconds));
  node_exit(ticket->node);
  return ticket->is_done || status == PSLITE_PENDING || check_status(status);
}

/* Waits for at most SIGNAL_CHECK_INTERVAL. On failure it returns false with an exception set. */
static bool wait_one_interval(struct ticket *ticket, double deadline) {
  if (node_try_enter(ticket->node, STAGE_RUNNING))
    return wait_and_exit_node(ticket, next_wait_time(deadline));
  /* finish() waits for all active calls, so from now on a waiter sleeps outside the node. A handler
   * first makes a very short wait, which the library refuses if the handler itself blocks it. */
  if (in_handler && node_try_enter(ticket->node, STAGE_FINISHING) &&
      !wait_and_exit_node(ticket, fmin(1e-6, next_wait_time(deadline))))
    return false;
  WITHOUT_GIL(sleep_briefly());
  return node_check_process(ticket->node);
}

/* Returns None after a success that has no answer to collect, which saves a call of `outcome`.
 * Otherwise it returns whether the ticket has completed. */
static PyObject *await_ticket(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  double deadline;
  if (!PyArg_ParseTuple(arguments, "O!O&", ticket_type, &ticket, to_deadline, &deadline))
    return NULL;
  while (!ticket->is_done) {
    if (!wait_one_interval(ticket, deadline) || PyErr_CheckSignals() < 0)
      return NULL;
    if (!ticket->is_done && now() >= deadline)
      Py_RETURN_FALSE;
  }
  Py_CLEAR(ticket->buffers);
  tickets_release_completed(ticket->node);
  return Py_NewRef(ticket->status == PSLITE_OK && !ticket->answer_key_count ? Py_None : Py_True);
}

static const char *fate_name(pslite_fate fate) {
  if (fate == PSLITE_FATE_NOT_HANDLED)
    return "not_handled";
  return fate == PSLITE_FATE_HANDLED ? "handled" : "unknown";
}

/* Sets `error.fates` to a tuple with the name of the fate at each server. */
static bool attach_fates(PyObject *error, const struct ticket *ticket) {
  int count = ticket->fate_count ? ticket->fate_count : ticket->node->server_count;
  PyObject *fates = PyTuple_New(count);
  for (int server = 0; fates && server < count; server++) {
    pslite_fate fate = ticket->fates ? ticket->fates[server] : PSLITE_FATE_UNKNOWN;
    PyObject *name = PyUnicode_InternFromString(fate_name(fate));
    if (!name || PyTuple_SetItem(fates, server, name) < 0)
      Py_CLEAR(fates);
  }
  bool is_set = fates && PyObject_SetAttrString(error, "fates", fates) == 0;
  Py_XDECREF(fates);
  return is_set;
}

static PyObject *raise_failure(struct ticket *ticket) {
  pslite_status status = ticket->status;
  ticket->is_reported = true;
  if (PyDict_GetItem(ticket->node->unreported, &ticket->base))
    PyDict_DelItem(ticket->node->unreported, &ticket->base);
  PyObject *error =
      new_error(status, ticket->message ? ticket->message : pslite_status_name(status));
  if (error && (!ticket->has_fates || attach_fates(error, ticket)))
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_XDECREF(error);
  return NULL;
}

/* Raises the failure of a completed ticket. After a success, the first call returns the answer that
 * the library allocated, if there is one. Otherwise it returns None. */
static PyObject *outcome(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  if (!PyArg_ParseTuple(arguments, "O!", ticket_type, &ticket))
    return NULL;
  if (ticket->status != PSLITE_OK)
    return raise_failure(ticket);
  void *answer = ticket->answer;
  ticket->answer = NULL;
  return answer ? block_new(NULL, answer, ticket->answer_size) : Py_NewRef(Py_None);
}

/* Raises the first failure that has not been raised yet, and discards the others. It looks only at
 * the requests of `issuer`, or at all requests if `issuer` is 0. */
static PyObject *raise_unreported(PyObject *module, PyObject *arguments) {
  struct node *node;
  void *issuer;
  if (!PyArg_ParseTuple(arguments, "O!O&", node_type, &node, to_pointer, &issuer))
    return NULL;
  tickets_release_completed(node);
  PyObject *tickets = PyDict_Keys(node->unreported);
  if (!tickets)
    return NULL;
  struct ticket *first = NULL;
  for (Py_ssize_t i = PyList_Size(tickets); i-- > 0;) {
    struct ticket *ticket = (struct ticket *)PyList_GetItem(tickets, i);
    if (!issuer || ticket->issuer == issuer) {
      PyDict_DelItem(node->unreported, &ticket->base);
      first = ticket;
    }
  }
  PyObject *result = first ? raise_failure(first) : Py_NewRef(Py_None);
  Py_DECREF(tickets);
  return result;
}

static PyObject *cancel(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  if (!PyArg_ParseTuple(arguments, "O!", ticket_type, &ticket))
    return NULL;
  ticket->is_reported = true;
  if (ticket->is_done)
    Py_RETURN_NONE;
  if (!node_enter(ticket->node, STAGE_FINISHING))
    return NULL;
  pslite_status status;
  WITHOUT_GIL(status = pslite_cancel(ticket->handle));
  node_exit(ticket->node);
  return check_status(status);
}

PyMethodDef ticket_functions[] = {{"new_ticket", new_ticket, METH_VARARGS, NULL},
                                  {"queue_callback", queue_callback, METH_VARARGS, NULL},
                                  {"run_callbacks", run_callbacks, METH_VARARGS, NULL},
                                  {"wait", await_ticket, METH_VARARGS, NULL},
                                  {"outcome", outcome, METH_VARARGS, NULL},
                                  {"raise_unreported", raise_unreported, METH_VARARGS, NULL},
                                  {"cancel", cancel, METH_VARARGS, NULL},
                                  {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_traverse, traverse}, {0}};

PyType_Spec ticket_spec = {
    "pslite._core.Ticket", sizeof(struct ticket), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
