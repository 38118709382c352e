/* What a thread of the library needs in order to call a Python function. */
#include "core.h"

_Thread_local bool in_handler;

PyGILState_STATE handler_begin(void) {
  PyGILState_STATE state = PyGILState_Ensure();
  in_handler = true;
  return state;
}

void handler_end(PyGILState_STATE state) {
  in_handler = false;
  PyGILState_Release(state);
}

/* A context is the tuple (node, handler, peer watcher). */
void *context_new(struct node *node, PyObject *handler, PyObject *peer_watcher) {
  PyObject *context = PyTuple_Pack(3, &node->base, handler, peer_watcher);
  bool is_kept = context && PyList_Append(node->callback_contexts, context) == 0;
  Py_XDECREF(context);
  return is_kept ? context : NULL;
}

struct node *context_node(void *context) {
  return (struct node *)PyTuple_GetItem(context, 0);
}

PyObject *context_handler(void *context) {
  return PyTuple_GetItem(context, 1);
}

PyObject *context_peer_watcher(void *context) {
  return PyTuple_GetItem(context, 2);
}
