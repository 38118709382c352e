/* Issues publishes and fetches. Python gives a tensor as (name, dtype, shape, address, size,
 * stream), where the shape is bytes that hold an int64 for each dimension. */
#include "core.h"

#include <stdlib.h>

/* Returns an array that the caller frees, or NULL with an exception set. `list` owns the texts and
 * the shapes. */
static pslite_tensor *read_tensors(PyObject *list) {
  Py_ssize_t count = PyList_Size(list), shape_size;
  pslite_tensor *tensors = calloc((size_t)count + 1, sizeof *tensors);
  if (!tensors)
    PyErr_NoMemory();
  for (Py_ssize_t i = 0; tensors && i < count; i++) {
    pslite_tensor *tensor = &tensors[i];
    if (!PyArg_ParseTuple(PyList_GetItem(list, i), "ssy#O&nO&", &tensor->name, &tensor->type,
                          &tensor->shape, &shape_size, to_pointer, &tensor->address, &tensor->size,
                          to_pointer, &tensor->stream)) {
      free(tensors);
      return NULL;
    }
    tensor->dimension_count = (size_t)shape_size / sizeof *tensor->shape;
  }
  return tensors;
}

static PyObject *publish(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  PyObject *list;
  pslite_publish_options options = {.struct_size = sizeof options, .callback = ticket_completed};
  if (!PyArg_ParseTuple(arguments, "O!sO!O&d", ticket_type, &ticket, &options.name, &PyList_Type,
                        &list, to_pointer, &options.version, &options.deadline))
    return NULL;
  pslite_tensor *tensors = read_tensors(list);
  if (!tensors || !ticket_begin(ticket, STAGE_RUNNING)) {
    free(tensors);
    return NULL;
  }
  options.tensors = tensors;
  options.tensor_count = (size_t)PyList_Size(list);
  options.context = ticket;
  pslite_status status;
  WITHOUT_GIL(status = pslite_publish(ticket->node->handle, &options, &ticket->handle));
  free(tensors);
  return ticket_issued(ticket, status);
}

/* The library has written its array to the ticket's answer, and the array's length to the answer's
 * size. This makes that size cover the tensors' bytes. */
static void allocation_completed(void *context, pslite_ticket *handle, pslite_status status) {
  struct ticket *ticket = context;
  const pslite_tensor *tensors = ticket->answer;
  size_t count = ticket->answer_size;
  ticket->answer_size = 0;
  for (size_t i = 0; i < count; i++) {
    size_t end = (size_t)((char *)tensors[i].address - (char *)ticket->answer) + tensors[i].size;
    ticket->answer_size = end > ticket->answer_size ? end : ticket->answer_size;
  }
  ticket->answer_tensor_count = count;
  ticket_completed(context, handle, status);
}

/* With None in place of the list, the library allocates the tensors. */
static PyObject *fetch(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  PyObject *list;
  unsigned long long newer_than;
  pslite_fetch_options options = {.struct_size = sizeof options, .callback = ticket_completed};
  if (!PyArg_ParseTuple(arguments, "O!sOKO&d", ticket_type, &ticket, &options.name, &list,
                        &newer_than, to_pointer, &options.version, &options.deadline))
    return NULL;
  pslite_tensor *tensors = list == Py_None ? NULL : read_tensors(list);
  if (PyErr_Occurred() || !ticket_begin(ticket, STAGE_RUNNING)) {
    free(tensors);
    return NULL;
  }
  if (tensors) {
    options.out = tensors;
    options.out_count = (size_t)PyList_Size(list);
  } else {
    options.allocated = (pslite_tensor **)&ticket->answer;
    options.allocated_count = &ticket->answer_size;
    options.callback = allocation_completed;
  }
  ticket->is_fetch = true;
  options.newer_than = newer_than;
  options.context = ticket;
  pslite_status status;
  WITHOUT_GIL(status = pslite_fetch(ticket->node->handle, &options, &ticket->handle));
  free(tensors);
  return ticket_issued(ticket, status);
}

/* Lists the tensors that a fetch has allocated, with offsets into its answer for addresses. Call it
 * before `outcome` takes the answer. */
static PyObject *list_fetched(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  if (!PyArg_ParseTuple(arguments, "O!", ticket_type, &ticket))
    return NULL;
  Py_ssize_t count =
      ticket->is_done && ticket->answer ? (Py_ssize_t)ticket->answer_tensor_count : 0;
  PyObject *list = PyList_New(count);
  for (Py_ssize_t i = 0; list && i < count; i++) {
    const pslite_tensor *tensor = (const pslite_tensor *)ticket->answer + i;
    PyObject *item = Py_BuildValue("ssy#nn", tensor->name, tensor->type, tensor->shape,
                                   (Py_ssize_t)(tensor->dimension_count * sizeof *tensor->shape),
                                   (char *)tensor->address - (char *)ticket->answer, tensor->size);
    if (!item || PyList_SetItem(list, i, item) < 0)
      Py_CLEAR(list);
  }
  return list;
}

/* Does nothing once the node has begun to end. */
static PyObject *stop_awaiting_versions(PyObject *module, PyObject *arguments) {
  struct node *node;
  if (!PyArg_ParseTuple(arguments, "O!", node_type, &node))
    return NULL;
  if (node_try_enter(node, STAGE_RUNNING)) {
    WITHOUT_GIL(pslite_stop_awaiting_versions(node->handle));
    node_exit(node);
  }
  Py_RETURN_NONE;
}

PyMethodDef publishing_functions[] = {
    {"publish", publish, METH_VARARGS, NULL},
    {"fetch", fetch, METH_VARARGS, NULL},
    {"list_fetched", list_fetched, METH_VARARGS, NULL},
    {"stop_awaiting_versions", stop_awaiting_versions, METH_VARARGS, NULL},
    {0}};
