/* Creates the module, and has the helpers that its files share. */
#include "core.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

PyTypeObject *node_type, *ticket_type, *request_type, *command_type, *block_type;
unsigned fork_count;
bool has_raised_loss;
static PyObject *error_class;

PyObject *new_error(pslite_status status, const char *message) {
  has_raised_loss |= status == PSLITE_PEER_LOST;
  PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
  PyObject *error =
      text ? PyObject_CallFunction(error_class, "Os", text, pslite_status_name(status)) : NULL;
  Py_XDECREF(text);
  return error;
}

PyObject *raise_error(pslite_status status, const char *message) {
  PyObject *error = new_error(status, message);
  if (error)
    PyErr_SetObject(error_class, error);
  Py_XDECREF(error);
  return NULL;
}

PyObject *check_status(pslite_status status) {
  return status == PSLITE_OK ? Py_NewRef(Py_None) : raise_error(status, pslite_last_error());
}

int to_pointer(PyObject *object, void *pointer) {
  void *value = PyLong_AsVoidPtr(object);
  *(void **)pointer = value;
  return value || !PyErr_Occurred();
}

int to_deadline(PyObject *object, void *deadline) {
  double seconds = object == Py_None ? INFINITY : PyFloat_AsDouble(object);
  if (!(seconds >= 0)) {
    if (!PyErr_Occurred())
      PyErr_Format(PyExc_ValueError, "`timeout` is %R, but must be seconds or None", object);
    return 0;
  }
  *(double *)deadline = now() + seconds;
  return 1;
}

const char **read_settings(PyObject *strings) {
  Py_ssize_t count = PyTuple_Size(strings);
  const char **settings = calloc((size_t)count + 1, sizeof *settings);
  if (!settings)
    PyErr_NoMemory();
  for (Py_ssize_t i = 0; settings && i < count; i++) {
    if (!PyArg_Parse(PyTuple_GetItem(strings, i), "y", &settings[i])) {
      free(settings);
      return NULL;
    }
  }
  return settings;
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void sleep_briefly(void) {
  nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
}

double next_wait_time(double deadline) {
  return fmax(0, fmin(SIGNAL_CHECK_INTERVAL, deadline - now()));
}

void free_object(PyObject *object) {
  PyTypeObject *type = Py_TYPE(object);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
  Py_DECREF((PyObject *)type);
}

static void count_fork(void) {
  fork_count++;
  has_raised_loss = false;
}

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type,
                     PyMethodDef *functions) {
  *type = (PyTypeObject *)PyType_FromSpec(spec);
  return *type && PyModule_AddType(module, *type) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

static bool fill_module(PyObject *module) {
  PyObject *errors = PyImport_ImportModule("pslite._errors");
  error_class = errors ? PyObject_GetAttrString(errors, "Error") : NULL;
  Py_XDECREF(errors);
  if (error_class && pthread_atfork(NULL, NULL, count_fork) != 0)
    PyErr_NoMemory();
  return !PyErr_Occurred() && arrays_init() &&
         add_type(module, &node_spec, &node_type, node_functions) &&
         add_type(module, &ticket_spec, &ticket_type, ticket_functions) &&
         add_type(module, &request_spec, &request_type, server_functions) &&
         add_type(module, &command_spec, &command_type, command_functions) &&
         add_type(module, &block_spec, &block_type, memory_functions) &&
         PyModule_AddFunctions(module, communicator_functions) == 0 &&
         PyModule_AddFunctions(module, sealing_functions) == 0 &&
         PyModule_AddFunctions(module, peer_functions) == 0 &&
         PyModule_AddFunctions(module, snapshot_functions) == 0 &&
         PyModule_AddFunctions(module, table_functions) == 0 &&
         PyModule_AddFunctions(module, publishing_functions) == 0 &&
         PyModule_AddFunctions(module, inspect_functions) == 0 &&
         PyModule_AddFunctions(module, exit_functions) == 0 &&
         PyModule_AddFunctions(module, host_functions) == 0 &&
         PyModule_AddIntConstant(module, "RESTORE", PSLITE_COMMAND_RESTORE) == 0 &&
         PyModule_AddIntConstant(module, "EVERY_RANK", PSLITE_EVERY_RANK) == 0 &&
         PyModule_AddStringConstant(module, "version", pslite_version()) == 0;
}

PyMODINIT_FUNC PyInit__core(void);

PyMODINIT_FUNC PyInit__core(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pslite._core", .m_size = -1,
                                   .m_methods = worker_functions};
  PyObject *module = PyModule_Create(&definition);
  if (module && !fill_module(module))
    Py_CLEAR(module);
  return module;
}
