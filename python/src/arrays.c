/* Finds the memory of the most common arguments, in a fraction of the time that _buffers.py needs.
 * It accepts only what _buffers.py would accept, and leaves every error message to that module. */
#include "core.h"

/* More keys than this are not read while the GIL is held. */
#define MAX_READ_KEYS 4096

static PyObject *array_type, *dtype_name, *uint64_dtype, *int64_dtype;

bool arrays_init(void) {
  PyObject *numpy = PyImport_ImportModule("numpy");
  bool is_ready = numpy && (array_type = PyObject_GetAttrString(numpy, "ndarray")) &&
                  (dtype_name = PyUnicode_InternFromString("dtype")) &&
                  (uint64_dtype = PyObject_CallMethod(numpy, "dtype", "s", "uint64")) &&
                  (int64_dtype = PyObject_CallMethod(numpy, "dtype", "s", "int64"));
  Py_XDECREF(numpy);
  return is_ready;
}

struct array {
  void *address;
  size_t size, count;
};

/* Accepts a NumPy array of no subclass that has this very `dtype`, and that is contiguous, aligned
 * and not empty. */
static bool find_array(PyObject *object, PyObject *dtype, bool writable, struct array *array) {
  if ((PyObject *)Py_TYPE(object) != array_type)
    return false;
  PyObject *found = PyObject_GetAttr(object, dtype_name);
  bool has_dtype = found == dtype;
  Py_XDECREF(found);
  Py_buffer view;
  if (!has_dtype ||
      PyObject_GetBuffer(object, &view, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0) {
    PyErr_Clear();
    return false;
  }
  *array = (struct array){view.buf, (size_t)view.len, (size_t)(view.len / view.itemsize)};
  bool is_aligned = (uintptr_t)view.buf % (size_t)view.itemsize == 0;
  PyBuffer_Release(&view);
  return is_aligned && array->count;
}

bool arrays_find_values(PyObject *object, PyObject *dtype, size_t key_count, bool writable,
                        void **address, size_t *size) {
  struct array array;
  if (!find_array(object, dtype, writable, &array) || array.count % key_count)
    return false;
  *address = array.address;
  *size = array.size;
  return true;
}

static bool has_no_negative(const struct array *array) {
  const int64_t *numbers = array->address;
  int64_t bits = 0;
  for (size_t i = 0; i < array->count; i++)
    bits |= numbers[i];
  return bits >= 0;
}

/* Copies an int, or a list of them, to a new bytes object. */
static PyObject *copy_keys(PyObject *object, struct array *array) {
  bool is_list = PyList_CheckExact(object);
  Py_ssize_t count = is_list ? PyList_Size(object) : PyLong_CheckExact(object);
  PyObject *copy =
      count ? PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(uint64_t)) : NULL;
  uint64_t *keys = copy ? (void *)PyBytes_AsString(copy) : NULL;
  for (Py_ssize_t i = 0; copy && i < count; i++) {
    keys[i] = PyLong_AsUnsignedLongLong(is_list ? PyList_GetItem(object, i) : object);
    if (PyErr_Occurred())
      Py_CLEAR(copy);
  }
  PyErr_Clear();
  *array = (struct array){.address = keys, .count = (size_t)count};
  return copy;
}

PyObject *arrays_find_keys(PyObject *object, const uint64_t **keys, size_t *count) {
  struct array array;
  bool is_array = find_array(object, uint64_dtype, false, &array) ||
                  (find_array(object, int64_dtype, false, &array) && array.count <= MAX_READ_KEYS &&
                   has_no_negative(&array));
  PyObject *owner = is_array ? Py_NewRef(object) : copy_keys(object, &array);
  *keys = array.address;
  *count = array.count;
  return owner;
}
