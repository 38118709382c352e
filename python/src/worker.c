/* Opens workers and groups, and issues their requests. Python holds a pslite_worker or a
 * pslite_group as an int, which is its address. */
#include "core.h"

/* The values match Operation in _worker.py. */
enum operation { OPERATION_PUSH, OPERATION_PULL, OPERATION_PUSH_PULL, OPERATION_ROUND };

/* The order of the placements matches PlacementCode in _worker.py. */
pslite_placement placement_of(unsigned code) {
  static const pslite_placement placements[] = {pslite_place_by_hash, pslite_place_by_range,
                                                pslite_place_by_range32};
  return placements[code % (sizeof placements / sizeof *placements)];
}

/* Writes the rank of each key's server to an array of int64. */
static PyObject *place_keys(PyObject *module, PyObject *arguments) {
  unsigned code;
  int server_count;
  const uint64_t *keys;
  size_t key_count;
  int64_t *ranks;
  if (!PyArg_ParseTuple(arguments, "IiO&nO&", &code, &server_count, to_pointer, &keys, &key_count,
                        to_pointer, &ranks))
    return NULL;
  pslite_placement place = placement_of(code);
  for (size_t i = 0; i < key_count; i++)
    ranks[i] = place(NULL, keys[i], server_count);
  Py_RETURN_NONE;
}

static PyObject *accept_loss(PyObject *module, PyObject *arguments) {
  struct node *node;
  uint32_t app;
  int server;
  if (!PyArg_ParseTuple(arguments, "O!Ii", node_type, &node, &app, &server) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  pslite_status status;
  node->uninterruptible_calls++;
  WITHOUT_GIL(status = pslite_accept_loss(node->handle, app, server));
  node->uninterruptible_calls--;
  node_exit(node);
  return check_status(status);
}

/* Opens a worker or a group, and returns its address. */
static PyObject *open_issuer(PyObject *module, PyObject *arguments) {
  struct node *node;
  int is_group;
  unsigned placement;
  PyObject *server_changed;
  pslite_worker_options options = {.struct_size = sizeof options};
  if (!PyArg_ParseTuple(arguments, "O!pIIzO", node_type, &node, &is_group, &options.app, &placement,
                        &options.type, &server_changed) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  options.placement = placement_of(placement);
  if (server_changed != Py_None) {
    options.server_changed = peers_notify_context;
    options.context = context_new(node, Py_None, server_changed);
    if (!options.context) {
      node_exit(node);
      return NULL;
    }
  }
  pslite_worker *worker = NULL;
  pslite_group *group = NULL;
  pslite_status status;
  WITHOUT_GIL(status = is_group ? pslite_group_open(node->handle, &options, &group)
                                : pslite_worker_open(node->handle, &options, &worker));
  node_exit(node);
  if (status != PSLITE_OK)
    return check_status(status);
  return PyLong_FromVoidPtr(is_group ? (void *)group : (void *)worker);
}

static pslite_status issue(enum operation operation, struct ticket *ticket,
                           const pslite_transfer *transfer) {
  switch (operation) {
  case OPERATION_PUSH:
    return pslite_push(ticket->issuer, transfer, &ticket->handle);
  case OPERATION_PULL:
    return pslite_pull(ticket->issuer, transfer, &ticket->handle);
  case OPERATION_PUSH_PULL:
    return pslite_push_pull(ticket->issuer, transfer, &ticket->handle);
  default:
    return pslite_push_round(ticket->issuer, transfer, &ticket->handle);
  }
}

static PyObject *start_transfer(struct ticket *ticket, void *issuer, enum operation operation,
                                pslite_transfer *transfer) {
  if (!ticket_begin(ticket, STAGE_RUNNING))
    return NULL;
  transfer->callback = ticket_completed;
  transfer->context = ticket;
  ticket->issuer = issuer;
  ticket->has_fates = operation != OPERATION_ROUND;
  pslite_status status;
  WITHOUT_GIL(status = issue(operation, ticket, transfer));
  return ticket_issued(ticket, status);
}

static PyObject *transfer(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  void *issuer;
  int operation, allocates_answer;
  pslite_transfer given = {.struct_size = sizeof given};
  if (!PyArg_ParseTuple(arguments, "O!O&iO&nO&nO&O&nO&piidO&", ticket_type, &ticket, to_pointer,
                        &issuer, &operation, to_pointer, &given.keys, &given.key_count, to_pointer,
                        &given.values, &given.values_size, to_pointer, &given.lengths, to_pointer,
                        &given.out, &given.out_size, to_pointer, &given.out_lengths,
                        &allocates_answer, &given.command, &given.priority, &given.deadline,
                        to_pointer, &given.stream))
    return NULL;
  ticket->answer_key_count = allocates_answer ? given.key_count : 0;
  return start_transfer(ticket, issuer, operation, &given);
}

/* Does the work of both `new_ticket` and `transfer`, for the arguments that arrays.c accepts, and
 * returns the ticket. For any other arguments it does nothing, and returns None. */
static PyObject *transfer_arrays(PyObject *module, PyObject *arguments) {
  struct node *node;
  void *issuer;
  int operation;
  PyObject *dtype, *keys, *values, *out;
  pslite_transfer given = {.struct_size = sizeof given};
  if (!PyArg_ParseTuple(arguments, "O!O&iOOOOiid", node_type, &node, to_pointer, &issuer,
                        &operation, &dtype, &keys, &values, &out, &given.command, &given.priority,
                        &given.deadline))
    return NULL;
  PyObject *key_owner = arrays_find_keys(keys, &given.keys, &given.key_count);
  void *pushed = NULL;
  if (!key_owner ||
      (operation != OPERATION_PULL &&
       !arrays_find_values(values, dtype, given.key_count, false, &pushed, &given.values_size)) ||
      (operation != OPERATION_PUSH &&
       !arrays_find_values(out, dtype, given.key_count, true, &given.out, &given.out_size))) {
    Py_XDECREF(key_owner);
    Py_RETURN_NONE;
  }
  given.values = pushed;
  PyObject *buffers = PyTuple_Pack(3, key_owner, values, out);
  PyObject *ticket = buffers ? ticket_new(node, buffers, Py_None) : NULL;
  PyObject *issued =
      ticket ? start_transfer((struct ticket *)ticket, issuer, operation, &given) : NULL;
  if (!issued)
    Py_CLEAR(ticket);
  Py_DECREF(key_owner);
  Py_XDECREF(buffers);
  Py_XDECREF(issued);
  return ticket;
}

/* Starts a broadcast from `root`, or an all-reduce if `root` is -1. */
static PyObject *collective(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  void *group;
  int type, rule;
  pslite_collective given = {.struct_size = sizeof given, .callback = ticket_completed};
  if (!PyArg_ParseTuple(arguments, "O!O&O&O&niiIizdO&", ticket_type, &ticket, to_pointer, &group,
                        to_pointer, &given.values, to_pointer, &given.out, &given.size, &type,
                        &rule, &given.block_size, &given.root, &given.type_name, &given.deadline,
                        to_pointer, &given.stream) ||
      !ticket_begin(ticket, STAGE_RUNNING))
    return NULL;
  bool is_broadcast = given.root >= 0;
  given.root = is_broadcast ? given.root : 0;
  given.type = type;
  given.rule = rule;
  given.context = ticket;
  ticket->issuer = group;
  pslite_status status;
  WITHOUT_GIL(status = (is_broadcast ? pslite_broadcast : pslite_all_reduce)(group, &given,
                                                                             &ticket->handle));
  return ticket_issued(ticket, status);
}

static PyObject *wait_all(PyObject *module, PyObject *arguments) {
  struct node *node;
  void *worker;
  double deadline;
  if (!PyArg_ParseTuple(arguments, "O!O&O&", node_type, &node, to_pointer, &worker, to_deadline,
                        &deadline))
    return NULL;
  pslite_status status;
  do {
    if (PyErr_CheckSignals() < 0 || !node_enter(node, STAGE_RUNNING))
      return NULL;
    WITHOUT_GIL(status = pslite_wait_all(worker, next_wait_time(deadline)));
    node_exit(node);
  } while (status == PSLITE_PENDING && now() < deadline);
  if (status == PSLITE_OK || status == PSLITE_PENDING)
    return PyBool_FromLong(status == PSLITE_OK);
  return check_status(status);
}

PyMethodDef worker_functions[] = {{"open", open_issuer, METH_VARARGS, NULL},
                                  {"accept_loss", accept_loss, METH_VARARGS, NULL},
                                  {"place_keys", place_keys, METH_VARARGS, NULL},
                                  {"transfer", transfer, METH_VARARGS, NULL},
                                  {"collective", collective, METH_VARARGS, NULL},
                                  {"transfer_arrays", transfer_arrays, METH_VARARGS, NULL},
                                  {"wait_all", wait_all, METH_VARARGS, NULL},
                                  {0}};
