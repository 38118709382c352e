/* Tickets. The thread that completes one only notes the outcome and puts it on a stack. The next
 * call that has the GIL lets go of its buffers, and a thread of Python's runs its callback. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

/* A callback refers to its ticket. One in flight is out of the collector's reach, in its node. */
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
  Py_DECREF(&ticket->node->base);
  free(ticket->message);
  free(ticket->answer);
  free_object(object);
}

static PyObject *new_ticket(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *buffers, *callback;
  if (!PyArg_ParseTuple(arguments, "O!OO", node_type, &node, &buffers, &callback))
    return NULL;
  struct ticket *ticket = (struct ticket *)PyType_GenericAlloc(ticket_type, 0);
  if (!ticket)
    return NULL;
  ticket->node = (struct node *)Py_NewRef(&node->base);
  ticket->buffers = Py_NewRef(buffers);
  ticket->has_callback = callback != Py_None;
  ticket->callback = ticket->has_callback ? Py_NewRef(callback) : NULL;
  return &ticket->base;
}

/* ---- Issuing ---- */

static void let_go(struct ticket *ticket) {
  Py_CLEAR(ticket->buffers);
  Py_CLEAR(ticket->callback);
}

bool ticket_begin(struct ticket *ticket, enum stage latest) {
  struct node *node = ticket->node;
  tickets_reap(node);
  if (node_enter(node, latest)) {
    if (PySet_Add(node->flying, &ticket->base) == 0) {
      node->owed_callbacks += ticket->has_callback;
      return true;
    }
    node_exit(node);
  }
  let_go(ticket);
  return false;
}

PyObject *ticket_issued(struct ticket *ticket, pslite_status status) {
  struct node *node = ticket->node;
  node_exit(node);
  if (status == PSLITE_OK)
    Py_RETURN_NONE;
  node->owed_callbacks -= ticket->has_callback;
  PySet_Discard(node->flying, &ticket->base);
  check_status(status);
  let_go(ticket);
  return NULL;
}

/* ---- Completing ---- */

/* Without the GIL. The ticket may be freed as soon as it is on the stack. */
static void conclude(struct ticket *ticket, pslite_status status, const char *message) {
  struct node *node = ticket->node;
  bool has_callback = ticket->has_callback;
  _Atomic(struct ticket *) *stack = has_callback ? &node->announced : &node->completed;
  ticket->status = status;
  ticket->message = status == PSLITE_OK ? NULL : strdup(message);
  ticket->is_done = true;
  ticket->next = *stack;
  while (!atomic_compare_exchange_weak(stack, &ticket->next, ticket))
    continue;
  if (has_callback)
    sem_post(&node->announcement);
}

/* The library's copy would end with the node. */
static bool copy_answer(struct ticket *ticket, pslite_ticket *handle) {
  const void *values;
  const uint64_t *lengths;
  size_t size, lengths_size = ticket->sized_keys * sizeof *lengths;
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

void ticket_completed(void *context, pslite_ticket *handle, pslite_status status) {
  struct ticket *ticket = context;
  if (status == PSLITE_OK && ticket->sized_keys && !copy_answer(ticket, handle))
    conclude(ticket, PSLITE_NO_MEMORY, "no memory for a pull's answer");
  else
    conclude(ticket, status, status == PSLITE_OK ? NULL : pslite_last_error());
}

static void call_back(struct ticket *ticket) {
  PyObject *result = PyObject_CallNoArgs(ticket->callback);
  if (!result)
    PyErr_WriteUnraisable(ticket->callback);
  Py_XDECREF(result);
}

/* Empties a stack, in the order of completion. */
static void settle(struct node *node, _Atomic(struct ticket *) *stack) {
  struct ticket *first = NULL;
  for (struct ticket *ticket = atomic_exchange(stack, NULL), *next; ticket; ticket = next) {
    next = ticket->next;
    ticket->next = first;
    first = ticket;
  }
  for (struct ticket *ticket = first, *next; ticket; ticket = next) {
    next = ticket->next;
    if (ticket->has_callback)
      call_back(ticket);
    if (ticket->status != PSLITE_OK && !ticket->is_seen &&
        PyDict_SetItem(node->unseen, &ticket->base, Py_None) < 0)
      PyErr_WriteUnraisable(&ticket->base);
    node->owed_callbacks -= ticket->has_callback;
    let_go(ticket);
    PySet_Discard(node->flying, &ticket->base);
  }
}

void tickets_reap(struct node *node) {
  if (node->completed && node->generation == generation)
    settle(node, &node->completed);
}

void tickets_end(struct node *node) {
  PyObject *tickets = PySequence_List(node->flying);
  if (!tickets)
    PyErr_WriteUnraisable(&node->base);
  for (Py_ssize_t i = 0; tickets && i < PyList_Size(tickets); i++) {
    struct ticket *ticket = (struct ticket *)PyList_GetItem(tickets, i);
    if (!ticket->is_done)
      conclude(ticket, PSLITE_FINISHED, "the node ended while the request was in flight");
  }
  Py_XDECREF(tickets);
  tickets_reap(node);
  sem_post(&node->announcement);
}

/* The body of the thread that runs callbacks. Returns after the node's last. */
static PyObject *run_callbacks(PyObject *module, PyObject *arguments) {
  struct node *node;
  if (!PyArg_ParseTuple(arguments, "O!", node_type, &node))
    return NULL;
  while (node->generation == generation && (!node->has_ended || node->owed_callbacks)) {
    UNLOCKED(sem_wait(&node->announcement));
    settle(node, &node->announced);
  }
  Py_RETURN_NONE;
}

/* ---- Asking ---- */

/* Waits for a slice. Once the node takes no more calls, its end completes the ticket. */
static bool wait_a_little(struct ticket *ticket, double deadline) {
  if (!node_try_enter(ticket->node, STAGE_RUNNING)) {
    UNLOCKED(nap());
    return node_check_process(ticket->node);
  }
  pslite_status status;
  UNLOCKED(status = pslite_wait(ticket->handle, slice_until(deadline)));
  node_exit(ticket->node);
  return ticket->is_done || status == PSLITE_PENDING || check_status(status);
}

static PyObject *await_ticket(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  double deadline;
  if (!PyArg_ParseTuple(arguments, "O!O&", ticket_type, &ticket, to_deadline, &deadline))
    return NULL;
  while (!ticket->is_done) {
    if (!wait_a_little(ticket, deadline) || PyErr_CheckSignals() < 0)
      return NULL;
    if (!ticket->is_done && now() >= deadline)
      Py_RETURN_FALSE;
  }
  Py_CLEAR(ticket->buffers);
  tickets_reap(ticket->node);
  Py_RETURN_TRUE;
}

static PyObject *raise_failure(struct ticket *ticket) {
  pslite_status status = ticket->status;
  ticket->is_seen = true;
  if (PyDict_GetItem(ticket->node->unseen, &ticket->base))
    PyDict_DelItem(ticket->node->unseen, &ticket->base);
  return raise_error(status, ticket->message ? ticket->message : pslite_status_name(status));
}

/* Of a ticket that is done: raises its failure, or gives away the answer that the library sized. */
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

/* Raises the first failure that nobody has seen, of one issuer or with 0 of any, and forgets the
 * rest of them. */
static PyObject *raise_unseen(PyObject *module, PyObject *arguments) {
  struct node *node;
  void *issuer;
  if (!PyArg_ParseTuple(arguments, "O!O&", node_type, &node, to_pointer, &issuer))
    return NULL;
  tickets_reap(node);
  PyObject *tickets = PyDict_Keys(node->unseen);
  if (!tickets)
    return NULL;
  struct ticket *first = NULL;
  for (Py_ssize_t i = PyList_Size(tickets); i-- > 0;) {
    struct ticket *ticket = (struct ticket *)PyList_GetItem(tickets, i);
    if (!issuer || ticket->issuer == issuer) {
      PyDict_DelItem(node->unseen, &ticket->base);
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
  ticket->is_seen = true;
  if (ticket->is_done)
    Py_RETURN_NONE;
  if (!node_enter(ticket->node, STAGE_FINISHING))
    return NULL;
  pslite_status status;
  UNLOCKED(status = pslite_cancel(ticket->handle));
  node_exit(ticket->node);
  return check_status(status);
}

PyMethodDef ticket_functions[] = {{"new_ticket", new_ticket, METH_VARARGS, NULL},
                                  {"run_callbacks", run_callbacks, METH_VARARGS, NULL},
                                  {"wait", await_ticket, METH_VARARGS, NULL},
                                  {"outcome", outcome, METH_VARARGS, NULL},
                                  {"raise_unseen", raise_unseen, METH_VARARGS, NULL},
                                  {"cancel", cancel, METH_VARARGS, NULL},
                                  {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_tp_traverse, traverse}, {0}};

PyType_Spec ticket_spec = {
    "pslite._core.Ticket", sizeof(struct ticket), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
