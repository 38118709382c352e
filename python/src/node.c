/* Starts and ends a node, and keeps other calls away from a node that has ended. */
#include "core.h"

#include <pslite/compose.h>

#include <math.h>
#include <stdlib.h>

/* A start, barrier or finish that is blocked on this thread. Python's signal handlers run inside
 * such a call and may make another, so the calls form a stack. */
struct blocked_call {
  struct node *node;
  double deadline;
  struct blocked_call *outer;
};

static _Thread_local struct blocked_call *innermost_call;

/* ---- Keeping the node alive during a call ---- */

bool node_try_enter(struct node *node, enum stage latest) {
  if (node->fork_count != fork_count)
    return false;
  node->active_calls++;
  if (node->stage <= (int)latest)
    return true;
  node->active_calls--;
  return false;
}

void node_exit(struct node *node) {
  node->active_calls--;
}

bool node_check_process(const struct node *node) {
  if (node->fork_count == fork_count)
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

/* Refuses new calls, and waits for the active ones to return. A call that waits returns within
 * SIGNAL_CHECK_INTERVAL. Call it without the GIL. */
static void refuse_calls(void *context) {
  struct node *node = context;
  node->stage = STAGE_ENDED;
  for (; node->active_calls; sleep_briefly())
    if (node->must_leave && node->uninterruptible_calls)
      pslite_resign(node->handle, "it was interrupted");
}

/* Checks for Ctrl-C without running its signal handler. The interpreter runs the handler after the
 * current call has returned. */
static bool is_ctrl_c_pending(void) {
  PyGILState_STATE state = PyGILState_Ensure();
  bool is_pending = PyOS_InterruptOccurred();
  if (is_pending)
    PyErr_SetInterrupt();
  PyGILState_Release(state);
  return is_pending;
}

/* The callback `interrupted` of pslite_options. It is called without the GIL. If a signal handler
 * raises an exception, the exception stays set, and the blocked call raises it. */
static int is_interrupted(void *context) {
  struct node *node = context;
  /* Outside a blocked call, the caller is a push or a pull that the library is holding back. */
  if (!innermost_call)
    return node->stage == STAGE_ENDED || is_ctrl_c_pending();
  PyGILState_STATE state = PyGILState_Ensure();
  bool has_raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
  PyGILState_Release(state);
  return has_raised || node->must_leave || now() >= innermost_call->deadline;
}

static bool is_blocked_here(const struct node *node) {
  const struct blocked_call *call = innermost_call;
  while (call && call->node != node)
    call = call->outer;
  return call != NULL;
}

/* ---- Starting ---- */

static void dealloc(PyObject *object) {
  struct node *node = (struct node *)object;
  Py_XDECREF(node->callback_contexts);
  Py_XDECREF(node->peer_watchers);
  Py_XDECREF(node->in_flight);
  Py_XDECREF(node->unreported);
  sem_destroy(&node->callback_wakeup);
  free_object(object);
}

static PyObject *new_node(PyObject *module, PyObject *nothing) {
  struct node *node = (struct node *)PyType_GenericAlloc(node_type, 0);
  if (!node)
    return NULL;
  sem_init(&node->callback_wakeup, 0, 0);
  node->fork_count = fork_count;
  node->stage = STAGE_ENDED;
  node->is_ending = node->has_ended = true;
  node->callback_contexts = PyList_New(0);
  node->peer_watchers = PyList_New(0);
  node->in_flight = PySet_New(NULL);
  node->unreported = PyDict_New();
  if (node->callback_contexts && node->peer_watchers && node->in_flight && node->unreported)
    return &node->base;
  Py_DECREF(&node->base);
  return NULL;
}

static pslite_status join(struct node *node, const char **settings, bool is_guest) {
  pslite_options options = {.struct_size = sizeof options,
                            .settings = settings,
                            .peer_changed = peers_notify_node,
                            .context = node,
                            .interrupted = is_interrupted};
  struct blocked_call call = {node, INFINITY, innermost_call};
  innermost_call = &call;
  pslite_status status =
      is_guest ? pslite_connect(&options, &node->handle) : pslite_start(&options, &node->handle);
  innermost_call = call.outer;
  if (status == PSLITE_OK &&
      (status = pslite_at_end(node->handle, refuse_calls, node)) != PSLITE_OK)
    pslite_leave(node->handle, "it is out of memory");
  return status;
}

/* Joins the job. The package creates the node object beforehand with new_node, so that it can still
 * make the node leave if a KeyboardInterrupt comes just after this call. */
static PyObject *start(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *strings;
  int is_guest;
  if (!PyArg_ParseTuple(arguments, "O!O!p", node_type, &node, &PyTuple_Type, &strings, &is_guest))
    return NULL;
  const char **settings = read_settings(strings);
  if (!settings)
    return NULL;
  pslite_status status;
  WITHOUT_GIL(status = join(node, settings, is_guest));
  free(settings);
  if (status == PSLITE_OK) {
    /* The library uses the node as a context, so keep it alive until after_end. */
    Py_INCREF(&node->base);
    node->is_ending = node->has_ended = false;
    node->server_count = pslite_count(node->handle, PSLITE_SERVER);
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

/* Cleans up after the library has freed the node. Raises `status`, unless an exception is already
 * set. */
static PyObject *after_end(struct node *node, pslite_status status) {
  PyObject *type, *value, *traceback;
  if (status != PSLITE_OK && !PyErr_Occurred())
    check_status(status);
  PyErr_Fetch(&type, &value, &traceback);
  node->has_ended = true;
  tickets_end(node);
  Py_CLEAR(node->callback_contexts);
  Py_CLEAR(node->peer_watchers);
  Py_DECREF(&node->base);
  PyErr_Restore(type, value, traceback);
  return type ? NULL : Py_NewRef(Py_None);
}

static PyObject *await_end(struct node *node) {
  while (!node->has_ended && PyErr_CheckSignals() == 0)
    WITHOUT_GIL(sleep_briefly());
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *leave(PyObject *module, PyObject *arguments) {
  struct node *node;
  const char *reason;
  if (!PyArg_ParseTuple(arguments, "O!y", node_type, &node, &reason) || !may_end(node))
    return NULL;
  node->must_leave = true;
  if (is_blocked_here(node))
    /* The caller is a signal handler. The blocked call that it interrupted will leave the job. */
    Py_RETURN_NONE;
  if (node->is_ending)
    return await_end(node);
  node->is_ending = true;
  pslite_status status;
  WITHOUT_GIL(refuse_calls(node); status = pslite_leave(node->handle, *reason ? reason : NULL));
  return after_end(node, status);
}

/* Waits for the callbacks and calls that may still issue requests, and moves the node to
 * STAGE_FINISHING. Returns false if the wait was interrupted. */
static bool wait_for_callbacks_and_calls(struct node *node) {
  bool may_continue = true;
  while (may_continue && node->pending_callbacks)
    WITHOUT_GIL(sleep_briefly(); may_continue = !is_interrupted(node));
  node->stage = STAGE_FINISHING;
  while (may_continue && node->active_calls)
    WITHOUT_GIL(sleep_briefly(); may_continue = !is_interrupted(node));
  return may_continue;
}

static pslite_status finish_or_depart(struct node *node, double departure) {
  return isinf(departure) ? pslite_finish(node->handle)
                          : pslite_finish_within(node->handle, fmax(0, departure - now()));
}

/* Takes two timeouts. After the first, the node leaves the job as a lost node. After the second, it
 * stops waiting for the other nodes and departs as a finished node. */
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
  struct blocked_call call = {node, deadline, innermost_call};
  innermost_call = &call;
  pslite_status status = PSLITE_CANCELLED;
  if (wait_for_callbacks_and_calls(node)) {
    WITHOUT_GIL(status = finish_or_depart(node, departure));
  } else {
    node->must_leave = true;
    WITHOUT_GIL(refuse_calls(node); pslite_leave(node->handle, "it was interrupted"));
  }
  innermost_call = call.outer;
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

/* ---- Calls on a running node ---- */

static PyObject *barrier(PyObject *module, PyObject *arguments) {
  struct node *node;
  unsigned roles;
  if (!PyArg_ParseTuple(arguments, "O!I", node_type, &node, &roles) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  struct blocked_call call = {node, INFINITY, innermost_call};
  innermost_call = &call;
  pslite_status status;
  WITHOUT_GIL(status = pslite_barrier(node->handle, roles));
  innermost_call = call.outer;
  node_exit(node);
  return PyErr_Occurred() ? NULL : check_status(status);
}

/* A server may call it while it finishes, from another thread or from a signal handler. */
static PyObject *drain(PyObject *module, PyObject *arguments) {
  struct node *node;
  int rank;
  if (!PyArg_ParseTuple(arguments, "O!i", node_type, &node, &rank) ||
      !node_enter(node, STAGE_FINISHING))
    return NULL;
  struct blocked_call call = {node, INFINITY, innermost_call};
  innermost_call = &call;
  pslite_status status;
  WITHOUT_GIL(status = pslite_drain(node->handle, rank));
  innermost_call = call.outer;
  node_exit(node);
  return PyErr_Occurred() ? NULL : check_status(status);
}

static PyObject *rank_and_count(PyObject *module, PyObject *arguments) {
  struct node *node;
  unsigned role;
  if (!PyArg_ParseTuple(arguments, "O!I", node_type, &node, &role) ||
      !node_enter(node, STAGE_FINISHING))
    return NULL;
  int rank = pslite_rank(node->handle, role), count = pslite_count(node->handle, role);
  node_exit(node);
  return Py_BuildValue("ii", rank, count);
}

static bool add_counter(PyObject *counters, const char *name, uint64_t count) {
  PyObject *value = PyLong_FromUnsignedLongLong(count);
  bool is_added = value && PyDict_SetItemString(counters, name, value) == 0;
  Py_XDECREF(value);
  return is_added;
}

#define COUNTER(name)                                                                              \
  { #name, stats.name }

static PyObject *get_stats(PyObject *module, PyObject *arguments) {
  struct node *node;
  if (!PyArg_ParseTuple(arguments, "O!", node_type, &node) || !node_enter(node, STAGE_FINISHING))
    return NULL;
  pslite_stats stats = {.struct_size = sizeof stats};
  pslite_status status;
  WITHOUT_GIL(status = pslite_get_stats(node->handle, &stats));
  node_exit(node);
  if (status != PSLITE_OK)
    return check_status(status);
  const struct {
    const char *name;
    uint64_t count;
  } fields[] = {COUNTER(pinned_bytes),        COUNTER(pinned_regions),     COUNTER(held_bytes),
                COUNTER(registrations),       COUNTER(requests),           COUNTER(sent_bytes),
                COUNTER(received_bytes),      COUNTER(copied_bytes),       COUNTER(work_requests),
                COUNTER(doorbells),           COUNTER(completions),        COUNTER(served_requests),
                COUNTER(served_bytes),        COUNTER(requests_in_flight), COUNTER(requests_open),
                COUNTER(requests_in_handler), COUNTER(pool_bytes),         COUNTER(pool_size)};
  PyObject *counters = PyDict_New();
  for (size_t i = 0; counters && i < sizeof fields / sizeof *fields; i++)
    if (!add_counter(counters, fields[i].name, fields[i].count))
      Py_CLEAR(counters);
  return counters;
}

PyMethodDef node_functions[] = {{"new_node", new_node, METH_NOARGS, NULL},
                                {"start", start, METH_VARARGS, NULL},
                                {"leave", leave, METH_VARARGS, NULL},
                                {"finish", finish, METH_VARARGS, NULL},
                                {"has_ended", has_ended, METH_VARARGS, NULL},
                                {"barrier", barrier, METH_VARARGS, NULL},
                                {"drain", drain, METH_VARARGS, NULL},
                                {"rank_and_count", rank_and_count, METH_VARARGS, NULL},
                                {"stats", get_stats, METH_VARARGS, NULL},
                                {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {0}};

PyType_Spec node_spec = {"pslite._core.Node", sizeof(struct node), 0,
                         Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
