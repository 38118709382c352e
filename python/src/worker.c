/* Issuing requests and collectives. Workers and groups pass through Python as addresses. */
#include "core.h"

enum kind { KIND_PUSH, KIND_PULL, KIND_PUSH_PULL, KIND_ROUND };

static int place_by_rank(void *context, uint64_t key, int server_count) {
  return (int)(key % (uint64_t)server_count);
}

/* The placements are numbered as in the package's Spread. */
static PyObject *open_issuer(PyObject *module, PyObject *arguments) {
  static const pslite_placement placements[] = {NULL, pslite_place_by_range, place_by_rank};
  struct node *node;
  int is_group;
  unsigned spread;
  pslite_worker_options options = {.struct_size = sizeof options};
  if (!PyArg_ParseTuple(arguments, "O!pIIz", node_type, &node, &is_group, &options.app, &spread,
                        &options.type) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  options.placement = placements[spread % (sizeof placements / sizeof *placements)];
  pslite_worker *worker = NULL;
  pslite_group *group = NULL;
  pslite_status status;
  UNLOCKED(status = is_group ? pslite_group_open(node->handle, &options, &group)
                             : pslite_worker_open(node->handle, &options, &worker));
  node_exit(node);
  if (status != PSLITE_OK)
    return check_status(status);
  return PyLong_FromVoidPtr(is_group ? (void *)group : (void *)worker);
}

static pslite_status issue(enum kind kind, struct ticket *ticket, const pslite_transfer *transfer) {
  switch (kind) {
  case KIND_PUSH:
    return pslite_push(ticket->issuer, transfer, &ticket->handle);
  case KIND_PULL:
    return pslite_pull(ticket->issuer, transfer, &ticket->handle);
  case KIND_PUSH_PULL:
    return pslite_push_pull(ticket->issuer, transfer, &ticket->handle);
  default:
    return pslite_push_round(ticket->issuer, transfer, &ticket->handle);
  }
}

static PyObject *transfer(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  void *issuer;
  int kind, is_sized;
  pslite_transfer given = {.struct_size = sizeof given, .callback = ticket_completed};
  if (!PyArg_ParseTuple(arguments, "O!O&iO&nO&nO&O&nO&piidO&", ticket_type, &ticket, to_pointer,
                        &issuer, &kind, to_pointer, &given.keys, &given.key_count, to_pointer,
                        &given.values, &given.values_size, to_pointer, &given.lengths, to_pointer,
                        &given.out, &given.out_size, to_pointer, &given.out_lengths, &is_sized,
                        &given.command, &given.priority, &given.deadline, to_pointer,
                        &given.stream) ||
      !ticket_begin(ticket, STAGE_RUNNING))
    return NULL;
  given.context = ticket;
  ticket->issuer = issuer;
  ticket->sized_keys = is_sized ? given.key_count : 0;
  pslite_status status;
  UNLOCKED(status = issue(kind, ticket, &given));
  return ticket_issued(ticket, status);
}

/* A root of -1 makes it an all-reduce. */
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
  UNLOCKED(status = (is_broadcast ? pslite_broadcast : pslite_all_reduce)(group, &given,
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
    UNLOCKED(status = pslite_wait_all(worker, slice_until(deadline)));
    node_exit(node);
  } while (status == PSLITE_PENDING && now() < deadline);
  if (status == PSLITE_OK || status == PSLITE_PENDING)
    return PyBool_FromLong(status == PSLITE_OK);
  return check_status(status);
}

PyMethodDef worker_functions[] = {{"open", open_issuer, METH_VARARGS, NULL},
                                  {"transfer", transfer, METH_VARARGS, NULL},
                                  {"collective", collective, METH_VARARGS, NULL},
                                  {"wait_all", wait_all, METH_VARARGS, NULL},
                                  {0}};
