/* Opens embedding tables, and issues their calls. Python holds a pslite_table as an int, which is
 * its address. */
#include "core.h"

typedef pslite_status (*table_function)(pslite_table *table, const pslite_table_call *call,
                                        pslite_ticket **ticket);

/* The order matches _Call in _table.py. */
static const table_function functions[] = {
    pslite_table_pull,   pslite_table_push,  pslite_table_fill, pslite_table_push_round,
    pslite_table_delete, pslite_table_count, pslite_table_list, pslite_table_accept_loss};

/* Returns the table's address. The ticket gets the outcome of the declaration. */
static PyObject *open_table(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  int type, init, optimizer;
  unsigned long long seed, expire_after;
  pslite_table_options options = {.struct_size = sizeof options, .callback = ticket_completed};
  if (!PyArg_ParseTuple(arguments, "O!sni(iddddpK)(idddddd)K", ticket_type, &ticket, &options.name,
                        &options.dim, &type, &init, &options.mean, &options.std, &options.low,
                        &options.high, &options.has_seed, &seed, &optimizer, &options.lr,
                        &options.lr_decay, &options.initial_accumulator_value, &options.beta1,
                        &options.beta2, &options.eps, &expire_after) ||
      !ticket_begin(ticket, STAGE_RUNNING))
    return NULL;
  options.type = type;
  options.init = init;
  options.optimizer = optimizer;
  options.seed = seed;
  options.expire_after = expire_after;
  options.context = ticket;
  pslite_table *table = NULL;
  pslite_status status;
  WITHOUT_GIL(status = pslite_table_open(ticket->node->handle, &options, &table, &ticket->handle));
  PyObject *issued = ticket_issued(ticket, status);
  Py_XDECREF(issued);
  return issued ? PyLong_FromVoidPtr(table) : NULL;
}

/* The library has written the ids, and their number, to the ticket's answer. */
static void list_completed(void *context, pslite_ticket *handle, pslite_status status) {
  ((struct ticket *)context)->answer_size *= sizeof(uint64_t);
  ticket_completed(context, handle, status);
}

static PyObject *call_table(PyObject *module, PyObject *arguments) {
  struct ticket *ticket;
  pslite_table *table;
  unsigned index;
  pslite_table_call call = {.struct_size = sizeof call, .callback = ticket_completed};
  if (!PyArg_ParseTuple(arguments, "O!O&IIO&nO&nO&dO&", ticket_type, &ticket, to_pointer, &table,
                        &index, &call.flags, to_pointer, &call.ids, &call.id_count, to_pointer,
                        &call.out, &call.out_size, to_pointer, &call.found_count, &call.deadline,
                        to_pointer, &call.stream) ||
      !ticket_begin(ticket, STAGE_RUNNING))
    return NULL;
  table_function function = functions[index % (sizeof functions / sizeof *functions)];
  call.values = call.out;
  call.values_size = call.out_size;
  call.context = ticket;
  if (function == pslite_table_list) {
    call.found_ids = (uint64_t **)&ticket->answer;
    call.found_count = &ticket->answer_size;
    call.callback = list_completed;
  }
  pslite_status status;
  WITHOUT_GIL(status = function(table, &call, &ticket->handle));
  return ticket_issued(ticket, status);
}

/* Sets the learning rate unless it is None, and returns it. */
static PyObject *table_lr(PyObject *module, PyObject *arguments) {
  struct node *node;
  pslite_table *table;
  PyObject *given;
  if (!PyArg_ParseTuple(arguments, "O!O&O", node_type, &node, to_pointer, &table, &given))
    return NULL;
  double lr = given == Py_None ? 0 : PyFloat_AsDouble(given);
  if (PyErr_Occurred() || !node_enter(node, STAGE_FINISHING))
    return NULL;
  pslite_status status =
      given == Py_None ? pslite_table_get_lr(table, &lr) : pslite_table_set_lr(table, lr);
  node_exit(node);
  return status == PSLITE_OK ? PyFloat_FromDouble(lr) : check_status(status);
}

PyMethodDef table_functions[] = {{"open_table", open_table, METH_VARARGS, NULL},
                                 {"call_table", call_table, METH_VARARGS, NULL},
                                 {"table_lr", table_lr, METH_VARARGS, NULL},
                                 {0}};
