/* The program's exit status, as far as the package can't watch or change it in Python. */
#include "core.h"

#include <stdlib.h>
#include <string.h>

/* The first release of Python in which every exception is an object from the start. */
#define PYTHON_3_12 0x030c0000

typedef PyObject *(*fast_function)(PyObject *self, PyObject *const *arguments, Py_ssize_t count);

static fast_function plain_exit;

static PyObject *exit_with_object(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
  PyObject *type, *value, *traceback, *result = plain_exit(self, arguments, count);
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyErr_Restore(type, value, traceback);
  return result;
}

/* Python 3.11's sys.exit raises a bare number, whose `code` nobody reads. Changing its row in the
 * module's table also reaches the names that a program has given it. */
static void make_exit_raise_objects(PyModuleDef *sys) {
  for (PyMethodDef *row = sys->m_methods; row->ml_name && !plain_exit; row++) {
    if (strcmp(row->ml_name, "exit") == 0 && row->ml_flags == METH_FASTCALL) {
      plain_exit = (fast_function)(void (*)(void))row->ml_meth;
      row->ml_meth = (PyCFunction)(void (*)(void))exit_with_object;
    }
  }
}

/* Once the package has replaced SystemExit.code: makes every exit read it. */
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

/* The interpreter still ends in the usual way. */
static PyObject *fail_at_exit(PyObject *module, PyObject *nothing) {
  return PyBool_FromLong(Py_AtExit(exit_with_failure) == 0);
}

static PyObject *knows_of_loss(PyObject *module, PyObject *nothing) {
  return PyBool_FromLong(has_raised_loss);
}

PyMethodDef exit_functions[] = {{"knows_of_loss", knows_of_loss, METH_NOARGS, NULL},
                                {"watch_exit_code", watch_exit_code, METH_O, NULL},
                                {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
                                {0}};
