/* Saves and loads snapshots, and runs shard operations that are written in Python. */
#include "core.h"

/* ---- Saving and loading ---- */

static void call_progress(PyObject *function, uint64_t done, uint64_t total) {
  PyGILState_STATE state = handler_begin();
  PyObject *result =
      PyObject_CallFunction(function, "KK", (unsigned long long)done, (unsigned long long)total);
  if (!result)
    PyErr_WriteUnraisable(function);
  Py_XDECREF(result);
  handler_end(state);
}

static void tell_function(void *function, uint64_t done, uint64_t total) {
  call_progress(function, done, total);
}

/* A ticket keeps its progress function as `store_reply`, until it has completed. */
static void tell_ticket(void *ticket, uint64_t done, uint64_t total) {
  call_progress(((struct ticket *)ticket)->store_reply, done, total);
}

/* Reads the tuple (path, table or None, application or -1, placement's code or -1). */
static bool read_subject(PyObject *tuple, pslite_snapshot_options *options, uint32_t *app) {
  long long number;
  int placement;
  *options = (pslite_snapshot_options){.struct_size = sizeof *options};
  if (!PyArg_ParseTuple(tuple, "yzLi", &options->path, &options->table, &number, &placement))
    return false;
  *app = (uint32_t)number;
  options->app = number < 0 ? NULL : app;
  options->placement = placement < 0 ? NULL : placement_of((unsigned)placement);
  return true;
}

static PyObject *start_snapshot(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  PyObject *subject, *progress;
  pslite_snapshot_options options;
  uint32_t app;
  int is_save;
  if (!PyArg_ParseTuple(arguments, "O!pO!O", ticket_type, &ticket, &is_save, &PyTuple_Type,
                        &subject, &progress) ||
      !read_subject(subject, &options, &app) || !ticket_begin(ticket, STAGE_RUNNING))
    return NULL;
  ticket->store_reply = Py_NewRef(progress);
  options.progress = progress == Py_None ? NULL : tell_ticket;
  options.callback = ticket_completed;
  options.context = ticket;
  pslite_status status;
  WITHOUT_GIL(status = (is_save ? pslite_save : pslite_load)(ticket->node->handle, &options,
                                                             &ticket->handle));
  return ticket_issued(ticket, status);
}

static PyObject *load_own_shards(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *subject, *progress;
  pslite_snapshot_options options;
  uint32_t app;
  if (!PyArg_ParseTuple(arguments, "O!O!O", node_type, &node, &PyTuple_Type, &subject, &progress) ||
      !read_subject(subject, &options, &app) || !node_enter(node, STAGE_RUNNING))
    return NULL;
  options.progress = progress == Py_None ? NULL : tell_function;
  options.context = progress;
  pslite_status status;
  WITHOUT_GIL(status = pslite_load_own_shards(node->handle, &options));
  node_exit(node);
  return PyErr_CheckSignals() < 0 ? NULL : check_status(status);
}

/* ---- Shard operations ---- */

/* The values match _Operation in _snapshot.py. */
enum shard_operation { SHARD_EXPORT, SHARD_ABANDON, SHARD_IMPORT, SHARD_DROP };

/* The Python function returns True if more pieces follow, and a failure's message as bytes. */
static pslite_status call_operation(void *context, enum shard_operation operation,
                                    pslite_shard_call *call, const pslite_shard_piece *piece) {
  PyGILState_STATE state = handler_begin();
  PyObject *function = context_handler(context);
  Py_ssize_t index_size = (Py_ssize_t)(piece->key_count * sizeof(uint64_t));
  PyObject *result = PyObject_CallFunction(
      function, "iNNNN", (int)operation, PyLong_FromVoidPtr(call),
      PyBytes_FromStringAndSize((const char *)piece->keys, index_size),
      PyBytes_FromStringAndSize((const char *)piece->lengths, index_size),
      PyByteArray_FromStringAndSize(piece->values, (Py_ssize_t)piece->values_size));
  pslite_status status = result == Py_True ? PSLITE_PENDING : PSLITE_OK;
  if (!result)
    PyErr_WriteUnraisable(function);
  if (!result || PyBytes_Check(result))
    status = pslite_shard_fail(call, result ? PyBytes_AsString(result) : "out of memory");
  Py_XDECREF(result);
  handler_end(state);
  return status;
}

static const pslite_shard_piece no_piece;

static pslite_status export_shards(void *context, pslite_shard_call *call) {
  return call_operation(context, call->is_abandoned ? SHARD_ABANDON : SHARD_EXPORT, call,
                        &no_piece);
}

static pslite_status import_shards(void *context, pslite_shard_call *call,
                                   const pslite_shard_piece *piece) {
  return call_operation(context, SHARD_IMPORT, call, piece);
}

static pslite_status drop_shards(void *context, pslite_shard_call *call) {
  return call_operation(context, SHARD_DROP, call, &no_piece);
}

static PyObject *serve_shards(PyObject *module, PyObject *arguments) {
  struct node *node;
  PyObject *function;
  int accepts_loss;
  pslite_shard_options options = {.struct_size = sizeof options,
                                  .flags = PSLITE_CALLBACK_THREAD,
                                  .export_shards = export_shards,
                                  .import_shards = import_shards,
                                  .drop_shards = drop_shards};
  if (!PyArg_ParseTuple(arguments, "O!IszpO", node_type, &node, &options.app, &options.type,
                        &options.declaration, &accepts_loss, &function) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  options.flags |= accepts_loss ? PSLITE_ACCEPT_LOSS : 0;
  options.context = context_new(node, function, Py_None);
  pslite_status status = PSLITE_OK;
  if (options.context)
    WITHOUT_GIL(status = pslite_serve_shards(node->handle, &options));
  node_exit(node);
  return options.context ? check_status(status) : NULL;
}

/* Only an export calls this, so the node is alive. */
static PyObject *shard_put(PyObject *module, PyObject *arguments) {
  pslite_shard_call *call;
  pslite_shard_piece piece = {.struct_size = sizeof piece};
  if (!PyArg_ParseTuple(arguments, "O&O&nO&nO&", to_pointer, &call, to_pointer, &piece.keys,
                        &piece.key_count, to_pointer, &piece.values, &piece.values_size, to_pointer,
                        &piece.lengths))
    return NULL;
  pslite_status status;
  WITHOUT_GIL(status = pslite_shard_put(call, &piece));
  return check_status(status);
}

/* Writes a bool for each key. It keeps the GIL, so the operation can't end meanwhile. */
static PyObject *shard_has_keys(PyObject *module, PyObject *arguments) {
  const pslite_shard_call *call;
  const uint64_t *keys;
  size_t count;
  bool *answers;
  if (!PyArg_ParseTuple(arguments, "O&O&nO&", to_pointer, &call, to_pointer, &keys, &count,
                        to_pointer, &answers))
    return NULL;
  for (size_t i = 0; i < count; i++)
    answers[i] = pslite_shard_has_key(call, keys[i]);
  Py_RETURN_NONE;
}

PyMethodDef snapshot_functions[] = {{"start_snapshot", start_snapshot, METH_VARARGS, NULL},
                                    {"load_own_shards", load_own_shards, METH_VARARGS, NULL},
                                    {"serve_shards", serve_shards, METH_VARARGS, NULL},
                                    {"shard_put", shard_put, METH_VARARGS, NULL},
                                    {"shard_has_keys", shard_has_keys, METH_VARARGS, NULL},
                                    {0}};
