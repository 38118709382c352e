/* A node's life, and the gate that every call passes. */
#include "core.h"

#include <math.h>
#include <stdlib.h>

_Thread_local bool in_handler;

/* A call that is blocked on this thread. Signal handlers run inside it. */
struct blocked {
  struct node *node;
  double deadline;
  struct blocked *outer;
};

static _Thread_local struct blocked *blocked;

/* ---- The gate ---- */

bool node_try_enter(struct node *node, enum stage latest) {
  if (node->generation != generation)
    return false;
  node->users++;
  if (node->stage <= (int)latest)
    return true;
  node->users--;
  return false;
}

void node_exit(struct node *node) {
  node->users--;
}

bool node_check_process(const struct node *node) {
  if (node->generation == generation)
    return true;
  raise_error(PSLITE_FORKED, "the node belongs to the process that this one was forked from. Use "
                             "it only there, or start a node of this process's own");
  return false;
}

bool node_enter(struct node *node, enum stage latest) {
  if (node_try_enter(node, latest))
    return true;
  if (node_check_process(node))
    raise_error(PSLITE_FINISHED, "this node has finished, or left the job");
  return false;
}

/* Without the GIL. Users notice within a slice. */
static void close_gate(void *context) {
  struct node *node = context;
  node->stage = STAGE_ENDED;
  while (node->users)
    nap();
}

/* Runs no signal handler: the interpreter does that once the call has returned. */
static bool is_ctrl_c_pending(void) {
  PyGILState_STATE state = PyGILState_Ensure();
  bool is_pending = PyOS_InterruptOccurred();
  if (is_pending)
    PyErr_SetInterrupt();
  PyGILState_Release(state);
  return is_pending;
}

/* Without the GIL. An exception from a signal handler stays set for the blocked call to raise. */
static int is_interrupted(void *context) {
  struct node *node = context;
  if (!blocked) /* a request that is held back */
    return node->stage == STAGE_ENDED || is_ctrl_c_pending();
  PyGILState_STATE state = PyGILState_Ensure();
  bool has_raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
  PyGILState_Release(state);
  return has_raised || node->must_leave || now() >= blocked->deadline;
}

static bool is_blocked_here(const struct node *node) {
  const struct blocked *call = blocked;
  while (call && call->node != node)
    call = call->outer;
  return call != NULL;
}

/* ---- Starting ---- */

static void dealloc(PyObject *object) {
  struct node *node = (struct node *)object;
  Py_XDECREF(node->services);
  Py_XDECREF(node->flying);
  Py_XDECREF(node->unseen);
  sem_destroy(&node->announcement);
  free_object(object);
}

static PyObject *new_node(PyObject *module, PyObject *nothing) {
  struct node *node = (struct node *)PyType_GenericAlloc(node_type, 0);
  if (!node)
    return NULL;
  sem_init(&node->announcement, 0, 0);
  node->generation = generation;
  node->stage = STAGE_ENDED;
  node->is_ending = node->has_ended = true;
  node->services = PyList_New(0);
  node->flying = PySet_New(NULL);
  node->unseen = PyDict_New();
  if (node->services && node->flying && node->unseen)
    return &node->base;
  Py_DECREF(&node->base);
  return NULL;
}

static pslite_status join(struct node *node, const char **settings) {
  pslite_options options = {.struct_size = sizeof options,
                            .settings = settings,
                            .context = node,
                            .interrupted = is_interrupted};
  struct blocked call = {node, INFINITY, blocked};
  blocked = &call;
  pslite_status status = pslite_start(&options, &node->handle);
  blocked = call.outer;
  if (status == PSLITE_OK && (status = pslite_at_end(node->handle, close_gate, node)) != PSLITE_OK)
    pslite_leave(node->handle, "it is out of memory");
  return status;
}

/* The node is made first, so that the package holds it whenever an exception comes. */
static PyObject *start(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *strings;
  if (!PyArg_ParseTuple(arguments, "O!O!", node_type, &node, &PyTuple_Type, &strings))
    return NULL;
  const char **settings = read_settings(strings);
  if (!settings)
    return NULL;
  pslite_status status;
  UNLOCKED(status = join(node, settings));
  free(settings);
  if (status == PSLITE_OK) {
    Py_INCREF(&node->base); /* the library's, until the end */
    node->is_ending = node->has_ended = false;
    node->stage = STAGE_RUNNING;
  }
  return PyErr_Occurred() ? NULL : check_status(status);
}

/* ---- Ending ---- */

static bool may_end(const struct node *node) {
  if (in_handler)
    raise_error(PSLITE_DEADLOCK, "a handler can't end a node, whose end waits for its handlers");
  return !in_handler && node_check_process(node);
}

/* Raises `status`, unless an exception is set already. */
static PyObject *after_end(struct node *node, pslite_status status) {
  PyObject *type, *value, *traceback;
  if (status != PSLITE_OK && !PyErr_Occurred())
    check_status(status);
  PyErr_Fetch(&type, &value, &traceback);
  node->has_ended = true;
  tickets_end(node);
  Py_CLEAR(node->services);
  Py_DECREF(&node->base);
  PyErr_Restore(type, value, traceback);
  return type ? NULL : Py_NewRef(Py_None);
}

static PyObject *await_end(struct node *node) {
  while (!node->has_ended && PyErr_CheckSignals() == 0)
    UNLOCKED(nap());
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *leave(PyObject *module, PyObject *arguments) {
  struct node *node;
  const char *reason;
  if (!PyArg_ParseTuple(arguments, "O!y", node_type, &node, &reason) || !may_end(node))
    return NULL;
  node->must_leave = true;
  if (is_blocked_here(node))
    Py_RETURN_NONE; /* from a signal handler: the call beneath it will see to the rest */
  if (node->is_ending)
    return await_end(node);
  node->is_ending = true;
  pslite_status status;
  UNLOCKED(close_gate(node); status = pslite_leave(node->handle, *reason ? reason : NULL));
  return after_end(node, status);
}

/* Waits for what may still issue requests. False if interrupted. */
static bool wind_down(struct node *node) {
  bool goes_on = true;
  while (goes_on && node->owed_callbacks)
    UNLOCKED(nap(); goes_on = !is_interrupted(node));
  node->stage = STAGE_FINISHING;
  while (goes_on && node->users)
    UNLOCKED(nap(); goes_on = !is_interrupted(node));
  return goes_on;
}

static pslite_status finish_by(struct node *node, double departure) {
  return isinf(departure) ? pslite_finish(node->handle)
                          : pslite_finish_within(node->handle, fmax(0, departure - now()));
}

static PyObject *finish(PyObject *module, PyObject *arguments) {
  struct node *node;
  double deadline, departure;
  if (!PyArg_ParseTuple(arguments, "O!O&O&", node_type, &node, to_deadline, &deadline, to_deadline,
                        &departure) ||
      !may_end(node))
    return NULL;
  if (is_blocked_here(node))
    return raise_error(PSLITE_DEADLOCK, "a signal handler can't finish a node while its thread is "
                                        "in a barrier or a finish. Call leave()");
  if (node->is_ending)
    return await_end(node);
  node->is_ending = true;
  struct blocked call = {node, deadline, blocked};
  blocked = &call;
  pslite_status status = PSLITE_CANCELLED;
  if (wind_down(node)) {
    UNLOCKED(status = finish_by(node, departure));
  } else {
    node->must_leave = true;
    UNLOCKED(close_gate(node); pslite_leave(node->handle, "it was interrupted"));
  }
  blocked = call.outer;
  if (status == PSLITE_CANCELLED && !PyErr_Occurred()) {
    if (now() >= deadline)
      raise_error(PSLITE_TIMED_OUT, "the job did not finish in time, and this node has left it");
    else
      raise_error(status, "finish was interrupted, and this node has left the job");
  }
  return after_end(node, status);
}

static PyObject *has_ended(PyObject *module, PyObject *arguments) {
  struct node *node;
  return PyArg_ParseTuple(arguments, "O!", node_type, &node) ? PyBool_FromLong(node->has_ended)
                                                             : NULL;
}

/* ---- Meanwhile ---- */

static PyObject *barrier(PyObject *module, PyObject *arguments) {
  struct node *node;
  unsigned roles;
  if (!PyArg_ParseTuple(arguments, "O!I", node_type, &node, &roles) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  struct blocked call = {node, INFINITY, blocked};
  blocked = &call;
  pslite_status status;
  UNLOCKED(status = pslite_barrier(node->handle, roles));
  blocked = call.outer;
  node_exit(node);
  return PyErr_Occurred() ? NULL : check_status(status);
}

static PyObject *place(PyObject *module, PyObject *arguments) {
  struct node *node;
  unsigned role;
  if (!PyArg_ParseTuple(arguments, "O!I", node_type, &node, &role) ||
      !node_enter(node, STAGE_FINISHING))
    return NULL;
  int rank = pslite_rank(node->handle, role), count = pslite_count(node->handle, role);
  node_exit(node);
  return Py_BuildValue("ii", rank, count);
}

static PyObject *peer(PyObject *module, PyObject *arguments) {
  struct node *node;
  unsigned role;
  int rank;
  if (!PyArg_ParseTuple(arguments, "O!Ii", node_type, &node, &role, &rank) ||
      !node_enter(node, STAGE_FINISHING))
    return NULL;
  pslite_peer_info info = {.struct_size = sizeof info};
  pslite_status status = pslite_get_peer(node->handle, role, rank, &info);
  node_exit(node);
  if (status != PSLITE_OK)
    return check_status(status);
  const char *state = info.state == PSLITE_PEER_STATE_ALIVE  ? "alive"
                      : info.state == PSLITE_PEER_STATE_LOST ? "lost"
                                                             : "finished";
  return Py_BuildValue("szsI", info.address, info.van, state, info.incarnation);
}

#define STAT(name) #name, (unsigned long long)stats.name

static PyObject *get_stats(PyObject *module, PyObject *arguments) {
  struct node *node;
  if (!PyArg_ParseTuple(arguments, "O!", node_type, &node) || !node_enter(node, STAGE_FINISHING))
    return NULL;
  pslite_stats stats = {.struct_size = sizeof stats};
  pslite_status status;
  UNLOCKED(status = pslite_get_stats(node->handle, &stats));
  node_exit(node);
  if (status != PSLITE_OK)
    return check_status(status);
  return Py_BuildValue("{sKsKsKsKsKsKsKsK}", STAT(pinned_bytes), STAT(pinned_regions),
                       STAT(held_bytes), STAT(registrations), STAT(requests), STAT(sent_bytes),
                       STAT(received_bytes), STAT(copied_bytes));
}

PyMethodDef node_functions[] = {
    {"new_node", new_node, METH_NOARGS, NULL},    {"start", start, METH_VARARGS, NULL},
    {"leave", leave, METH_VARARGS, NULL},         {"finish", finish, METH_VARARGS, NULL},
    {"has_ended", has_ended, METH_VARARGS, NULL}, {"barrier", barrier, METH_VARARGS, NULL},
    {"place", place, METH_VARARGS, NULL},         {"peer", peer, METH_VARARGS, NULL},
    {"stats", get_stats, METH_VARARGS, NULL},     {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {0}};

PyType_Spec node_spec = {"pslite._core.Node", sizeof(struct node), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
