/* Observes and changes the program's exit status, where _exit.py cannot do so in Python. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

/* From Python 3.12 on, raising an exception always creates the exception object. */
#define PYTHON_3_12 0x030c0000

typedef PyObject *(*fast_function)(PyObject *self, PyObject *const *arguments, Py_ssize_t count);

static fast_function original_exit;

static PyObject *exit_with_object(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
  PyObject *type, *value, *traceback, *result = original_exit(self, arguments, count);
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyErr_Restore(type, value, traceback);
  return result;
}

/* In Python 3.11, sys.exit raises a bare number, so the interpreter never reads SystemExit.code.
 * This function wraps sys.exit so that it creates the exception object. It changes the entry in the
 * module's method table, and so also affects `from sys import exit`. */
static void make_exit_raise_objects(PyModuleDef *sys) {
  for (PyMethodDef *row = sys->m_methods; row->ml_name && !original_exit; row++) {
    if (strcmp(row->ml_name, "exit") == 0 && row->ml_flags == METH_FASTCALL) {
      original_exit = (fast_function)(void (*)(void))row->ml_meth;
      row->ml_meth = (PyCFunction)(void (*)(void))exit_with_object;
    }
  }
}

/* Makes every exit read SystemExit.code. The package calls it after replacing that attribute. */
static PyObject *watch_exit_code(PyObject *module, PyObject *sys) {
  PyModuleDef *definition = PyModule_GetDef(sys);
  if (PyErr_Occurred())
    return NULL;
  PyType_Modified((PyTypeObject *)PyExc_SystemExit);
  if (definition && Py_Version < PYTHON_3_12)
    make_exit_raise_objects(definition);
  Py_RETURN_NONE;
}

static void exit_with_failure(void) {
  exit(EXIT_FAILURE); // NOLINT(concurrency-mt-unsafe): the interpreter's next step is to exit
}

/* Makes the process exit with status 1, after the interpreter has shut down normally. Returns False
 * if Python has no room for another exit function. */
static PyObject *fail_at_exit(PyObject *module, PyObject *nothing) {
  return PyBool_FromLong(Py_AtExit(exit_with_failure) == 0);
}

static PyObject *get_has_raised_loss(PyObject *module, PyObject *nothing) {
  return PyBool_FromLong(has_raised_loss);
}

PyMethodDef exit_functions[] = {{"has_raised_loss", get_has_raised_loss, METH_NOARGS, NULL},
                                {"watch_exit_code", watch_exit_code, METH_O, NULL},
                                {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
                                {0}};
