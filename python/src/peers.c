/* Describes the job's nodes, and reports their changes. A watcher here is a function of the package
 * that only queues the program's callback, so it never blocks a thread of the library. */
#include "core.h"

static const char *state_name(pslite_peer_state state) {
  if (state == PSLITE_PEER_STATE_ALIVE)
    return "alive";
  return state == PSLITE_PEER_STATE_LOST ? "lost" : "finished";
}

static void discard_result(PyObject *watcher, PyObject *result) {
  if (!result)
    PyErr_WriteUnraisable(watcher);
  Py_XDECREF(result);
}

void peers_notify_node(void *context, unsigned role, int rank, pslite_peer_state state) {
  struct node *node = context;
  if (!node->has_peer_watchers)
    return;
  PyGILState_STATE gil = handler_begin();
  for (Py_ssize_t i = 0; node->stage != STAGE_ENDED && i < PyList_Size(node->peer_watchers); i++) {
    PyObject *watcher = PyList_GetItem(node->peer_watchers, i);
    discard_result(watcher, PyObject_CallFunction(watcher, "Iis", role, rank, state_name(state)));
  }
  handler_end(gil);
}

void peers_notify_context(void *context, int rank, pslite_peer_state state) {
  PyGILState_STATE gil = handler_begin();
  PyObject *watcher = context_peer_watcher(context);
  if (context_node(context)->stage != STAGE_ENDED)
    discard_result(watcher, PyObject_CallFunction(watcher, "is", rank, state_name(state)));
  handler_end(gil);
}

static PyObject *watch_peers(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *watcher;
  if (!PyArg_ParseTuple(arguments, "O!O", node_type, &node, &watcher) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  int result = PyList_Append(node->peer_watchers, watcher);
  node->has_peer_watchers = true;
  node_exit(node);
  return result == 0 ? Py_NewRef(Py_None) : NULL;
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
  return Py_BuildValue("szsIN", info.address, info.van, state_name(info.state), info.incarnation,
                       PyBool_FromLong(info.lacks_values));
}

PyMethodDef peer_functions[] = {
    {"watch_peers", watch_peers, METH_VARARGS, NULL}, {"peer", peer, METH_VARARGS, NULL}, {0}};
