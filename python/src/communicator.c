/* Opens communicators, and issues their operations. Python holds a pslite_communicator as an int,
 * which is its address. The package keeps a close from overlapping any other call. */
#include "core.h"

#include <stdlib.h>

/* `members` is the address of an array of int, or 0 for all workers. */
static PyObject *open_communicator(PyObject *module, PyObject *arguments) {
  struct node *node;
  pslite_communicator_options options = {.struct_size = sizeof options};
  if (!PyArg_ParseTuple(arguments, "O!sO&nd", node_type, &node, &options.name, to_pointer,
                        &options.members, &options.member_count, &options.timeout) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  pslite_communicator *communicator = NULL;
  pslite_status status;
  WITHOUT_GIL(status = pslite_communicator_open(node->handle, &options, &communicator));
  node_exit(node);
  return status == PSLITE_OK ? PyLong_FromVoidPtr(communicator) : check_status(status);
}

/* Does nothing once the node has begun to end, because its end closes every communicator. */
static PyObject *close_communicator(PyObject *module, PyObject *arguments) {
  struct node *node;
  void *communicator;
  if (!PyArg_ParseTuple(arguments, "O!O&", node_type, &node, to_pointer, &communicator))
    return NULL;
  if (node_try_enter(node, STAGE_RUNNING)) {
    WITHOUT_GIL(pslite_communicator_close(communicator));
    node_exit(node);
  }
  Py_RETURN_NONE;
}

/* Reads a list of (address, size). Returns false with an exception set. */
static bool read_spans(PyObject *list, pslite_span *spans, size_t count) {
  for (size_t i = 0; i < count; i++) {
    PyObject *pair = PyList_GetItem(list, (Py_ssize_t)i);
    if (!pair || !PyArg_ParseTuple(pair, "O&n", to_pointer, &spans[i].address, &spans[i].size))
      return false;
  }
  return true;
}

static PyObject *issue(struct ticket *ticket, void *communicator, pslite_operation *operation) {
  if (!ticket_begin(ticket, STAGE_RUNNING))
    return NULL;
  operation->callback = ticket_completed;
  operation->context = ticket;
  ticket->issuer = communicator;
  pslite_status status;
  WITHOUT_GIL(status = pslite_communicate(communicator, operation, &ticket->handle));
  return ticket_issued(ticket, status);
}

static PyObject *communicate(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  void *communicator;
  int kind, reduction;
  PyObject *inputs, *outputs;
  pslite_operation given = {.struct_size = sizeof given};
  if (!PyArg_ParseTuple(arguments, "O!O&iizO!O!iiO&dO&", ticket_type, &ticket, to_pointer,
                        &communicator, &kind, &reduction, &given.type, &PyList_Type, &inputs,
                        &PyList_Type, &outputs, &given.peer, &given.tag, to_pointer, &given.sender,
                        &given.deadline, to_pointer, &given.stream))
    return NULL;
  given.kind = kind;
  given.reduction = reduction;
  given.input_count = (size_t)PyList_Size(inputs);
  given.output_count = (size_t)PyList_Size(outputs);
  pslite_span *spans = calloc(given.input_count + given.output_count + 1, sizeof *spans);
  if (!spans)
    return PyErr_NoMemory();
  given.inputs = spans;
  given.outputs = spans + given.input_count;
  bool is_read = read_spans(inputs, spans, given.input_count) &&
                 read_spans(outputs, spans + given.input_count, given.output_count);
  PyObject *result = is_read ? issue(ticket, communicator, &given) : NULL;
  free(spans);
  return result;
}

PyMethodDef communicator_functions[] = {
    {"open_communicator", open_communicator, METH_VARARGS, NULL},
    {"close_communicator", close_communicator, METH_VARARGS, NULL},
    {"communicate", communicate, METH_VARARGS, NULL},
    {0}};
