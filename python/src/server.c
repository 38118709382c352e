/* Runs request handlers and optimisers that are written in Python. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

struct request {
  PyObject base;
  struct node *node;
  /* The handle is NULL once the request has been answered. */
  pslite_request *handle;
};

/* Rejects the request, unless it has been answered or its node has ended. Returns whether the
 * request was unanswered. */
static bool reject_if_unanswered(struct request *request, const char *message) {
  pslite_request *handle = request->handle;
  request->handle = NULL;
  if (handle && node_try_enter(request->node, STAGE_FINISHING)) {
    WITHOUT_GIL(pslite_reject(handle, message));
    node_exit(request->node);
  }
  return handle != NULL;
}

static void dealloc(PyObject *object) {
  struct request *request = (struct request *)object;
  reject_if_unanswered(request,
                       "the handler dropped the request without calling reply() or reject()");
  Py_DECREF(&request->node->base);
  free_object(object);
}

/* ---- Handlers ---- */

static PyObject *copy_numbers(const uint64_t *numbers, size_t count) {
  return PyBytes_FromStringAndSize((const char *)numbers,
                                   numbers ? (Py_ssize_t)(count * sizeof *numbers) : 0);
}

static void call_handler(void *context, pslite_request *handle, void *values) {
  struct node *node = context_node(context);
  PyObject *function = context_handler(context), *result = NULL;
  tickets_release_completed(node);
  PyObject *block = block_new(values ? node : NULL, values, handle->values_size);
  struct request *request = block ? (struct request *)PyType_GenericAlloc(request_type, 0) : NULL;
  if (request) {
    request->node = (struct node *)Py_NewRef(&node->base);
    request->handle = handle;
    result = PyObject_CallFunction(
        function, "OIiiiNNOn", request, handle->operation, handle->worker, handle->command,
        handle->priority, copy_numbers(handle->keys, handle->key_count),
        copy_numbers(handle->lengths, handle->key_count), block, (Py_ssize_t)handle->pull_size);
  } else {
    pslite_reject(handle, "the server is out of memory");
  }
  if (!result)
    PyErr_WriteUnraisable(function);
  Py_XDECREF(result);
  Py_XDECREF((PyObject *)request);
  Py_XDECREF(block);
}

/* Takes ownership of the pushed values, so that the handler may keep its array. This copies
 * nothing, because on the callback thread the values are already in the node's own memory. */
static void handle_request(void *context, pslite_request *handle) {
  void *values;
  if (pslite_take_values(handle, &values) != PSLITE_OK) {
    char *message = strdup(pslite_last_error());
    pslite_reject(handle, message);
    free(message);
    return;
  }
  PyGILState_STATE state = handler_begin();
  if (context_node(context)->stage != STAGE_ENDED)
    call_handler(context, handle, values);
  handler_end(state);
}

static PyObject *serve(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *function, *worker_changed;
  pslite_server_options options = {
      .struct_size = sizeof options, .flags = PSLITE_CALLBACK_THREAD, .handle = handle_request};
  int serves_guests;
  if (!PyArg_ParseTuple(arguments, "O!IsOOp", node_type, &node, &options.app, &options.type,
                        &function, &worker_changed, &serves_guests) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  options.flags |= serves_guests ? PSLITE_SERVE_GUESTS : 0;
  options.worker_changed = worker_changed == Py_None ? NULL : peers_notify_context;
  options.context = context_new(node, function, worker_changed);
  pslite_status status = PSLITE_OK;
  if (options.context)
    WITHOUT_GIL(status = pslite_serve(node->handle, &options));
  node_exit(node);
  return options.context ? check_status(status) : NULL;
}

static void on_released(void *ticket) {
  ticket_completed(ticket, NULL, PSLITE_OK);
}

/* Answers a request. If the last argument is None, the values are copied. If it is a ticket, they
 * are sent without a copy, and the ticket keeps them alive until they have been sent. */
static PyObject *reply(PyObject *module, PyObject *arguments) {
  struct request *request;
  PyObject *ticket_or_none;
  pslite_answer answer = {.struct_size = sizeof answer};
  if (!PyArg_ParseTuple(arguments, "O!O&nO&O&O", request_type, &request, to_pointer, &answer.values,
                        &answer.values_size, to_pointer, &answer.lengths, to_pointer,
                        &answer.stream, &ticket_or_none))
    return NULL;
  struct ticket *ticket =
      Py_TYPE(ticket_or_none) == ticket_type ? (struct ticket *)ticket_or_none : NULL;
  answer.released = ticket ? on_released : NULL;
  answer.context = ticket;
  pslite_request *handle = request->handle;
  if (!handle)
    return raise_error(PSLITE_INVALID, "the request has been answered already");
  /* Clear the handle before releasing the GIL, since a second answer would use freed memory. */
  request->handle = NULL;
  if (!(ticket ? ticket_begin(ticket, STAGE_FINISHING)
               : node_enter(request->node, STAGE_FINISHING))) {
    request->handle = handle;
    return NULL;
  }
  pslite_status status;
  WITHOUT_GIL(status = pslite_reply(handle, &answer));
  if (status == PSLITE_INVALID)
    request->handle = handle;
  if (ticket)
    return ticket_issued(ticket, status);
  node_exit(request->node);
  return check_status(status);
}

static PyObject *reject(PyObject *module, PyObject *arguments) {
  struct request *request;
  const char *message;
  if (!PyArg_ParseTuple(arguments, "O!y", request_type, &request, &message) ||
      !node_check_process(request->node))
    return NULL;
  return PyBool_FromLong(reject_if_unanswered(request, message));
}

/* ---- The summing server ---- */

/* Copies the values of all keys into one bytearray, so that an optimiser can work on whole
 * arrays. */
static PyObject *gather(const pslite_round *round, const void *const *parts, size_t element_size) {
  size_t size = 0;
  for (size_t i = 0; i < round->key_count; i++)
    size += round->counts[i] * element_size;
  PyObject *whole = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size);
  char *next = whole ? PyByteArray_AsString(whole) : NULL;
  for (size_t i = 0; next && i < round->key_count; next += round->counts[i++] * element_size)
    if (round->counts[i])
      memcpy(next, parts[i], round->counts[i] * element_size);
  return whole;
}

static void scatter(const pslite_round *round, const char *next, size_t element_size) {
  for (size_t i = 0; i < round->key_count; next += round->counts[i++] * element_size)
    if (round->counts[i])
      memcpy(round->values[i], next, round->counts[i] * element_size);
}

_Static_assert(sizeof(size_t) == sizeof(uint64_t), "a round's counts are passed as uint64");

static pslite_status update(void *context, const pslite_round *round, size_t element_size) {
  PyGILState_STATE state = handler_begin();
  PyObject *function = context_handler(context), *result = NULL;
  PyObject *values = gather(round, (const void *const *)round->values, element_size);
  /* While the view exists, Python code cannot resize the bytearray. */
  PyObject *view = values ? PyMemoryView_FromObject(values) : NULL;
  if (view)
    result = PyObject_CallFunction(function, "KNNNO", (unsigned long long)round->number,
                                   copy_numbers(round->keys, round->key_count),
                                   copy_numbers((const uint64_t *)round->counts, round->key_count),
                                   gather(round, round->sums, element_size), values);
  bool is_updated = result == Py_True;
  if (is_updated)
    scatter(round, PyByteArray_AsString(values), element_size);
  if (!result)
    PyErr_WriteUnraisable(function);
  Py_XDECREF(result);
  Py_XDECREF(view);
  Py_XDECREF(values);
  handler_end(state);
  return is_updated ? PSLITE_OK : PSLITE_REJECTED;
}

static pslite_status update_32_bit(void *context, const pslite_round *round) {
  return update(context, round, sizeof(float));
}

static pslite_status update_64_bit(void *context, const pslite_round *round) {
  return update(context, round, sizeof(double));
}

static PyObject *aggregate(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *function, *snapshot;
  int type, rule, fixed_order, in_pieces, accepts_loss;
  pslite_aggregate_options options = {.struct_size = sizeof options};
  if (!PyArg_ParseTuple(arguments, "O!IiipppOO", node_type, &node, &options.app, &type, &rule,
                        &fixed_order, &in_pieces, &accepts_loss, &function, &snapshot) ||
      (snapshot != Py_None && !PyArg_Parse(snapshot, "y", &options.snapshot)) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  options.flags = (fixed_order ? PSLITE_FIXED_ORDER : 0) |
                  (in_pieces ? PSLITE_APPLY_IN_PIECES : 0) |
                  (accepts_loss ? PSLITE_ACCEPT_LOSS : 0);
  options.type = type;
  options.rule = rule;
  if (function != Py_None)
    options.update = type == PSLITE_FLOAT64 ? update_64_bit : update_32_bit;
  options.context = context_new(node, function, Py_None);
  pslite_status status = PSLITE_OK;
  if (options.context)
    WITHOUT_GIL(status = pslite_aggregate(node->handle, &options));
  node_exit(node);
  return options.context ? check_status(status) : NULL;
}

PyMethodDef server_functions[] = {{"serve", serve, METH_VARARGS, NULL},
                                  {"reply", reply, METH_VARARGS, NULL},
                                  {"reject", reject, METH_VARARGS, NULL},
                                  {"aggregate", aggregate, METH_VARARGS, NULL},
                                  {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {0}};

PyType_Spec request_spec = {"pslite._core.Request", sizeof(struct request), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
