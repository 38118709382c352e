/* Exports the library's memory as Python buffers, and finds the addresses of buffers and of DLPack
 * tensors. */
#include "core.h"

#include <stdlib.h>

struct block {
  PyObject base;
  struct node *node;
  void *address;
  size_t size;
};

/* Frees a block's memory. Once the node has ended, this does nothing: the library then frees all of
 * the node's memory when the last block calls pslite_drop_memory. */
static void free_memory(struct node *node, void *address) {
  if (!node) {
    free(address);
  } else if (node_try_enter(node, STAGE_FINISHING)) {
    pslite_free(node->handle, address);
    node_exit(node);
  }
}

PyObject *block_new(struct node *node, void *address, size_t size) {
  struct block *block = (struct block *)PyType_GenericAlloc(block_type, 0);
  if (!block) {
    free_memory(node, address);
    return NULL;
  }
  if (node)
    pslite_hold_memory(node->handle);
  block->node = (struct node *)Py_XNewRef((PyObject *)node);
  block->address = address;
  block->size = size;
  return &block->base;
}

static void dealloc(PyObject *object) {
  struct block *block = (struct block *)object;
  free_memory(block->node, block->address);
  if (block->node && block->node->fork_count == fork_count)
    pslite_drop_memory(block->node->handle);
  Py_XDECREF((PyObject *)block->node);
  free_object(object);
}

static int get_buffer(PyObject *object, Py_buffer *view, int flags) {
  static uint64_t empty_buffer;
  struct block *block = (struct block *)object;
  return PyBuffer_FillInfo(view, object, block->address ? block->address : &empty_buffer,
                           (Py_ssize_t)block->size, 0, flags);
}

static PyObject *allocate(PyObject *module, PyObject *arguments) {
  struct node *node;
  size_t size;
  if (!PyArg_ParseTuple(arguments, "O!n", node_type, &node, &size) ||
      !node_enter(node, STAGE_FINISHING))
    return NULL;
  void *address;
  pslite_status status;
  WITHOUT_GIL(status = pslite_alloc(node->handle, size, &address));
  PyObject *block = status == PSLITE_OK ? block_new(node, address, size) : check_status(status);
  node_exit(node);
  return block;
}

static PyObject *set_registered(PyObject *module, PyObject *arguments) {
  struct node *node;
  void *address;
  size_t size;
  int is_registered;
  if (!PyArg_ParseTuple(arguments, "O!O&np", node_type, &node, to_pointer, &address, &size,
                        &is_registered) ||
      !node_enter(node, STAGE_RUNNING))
    return NULL;
  pslite_status status;
  WITHOUT_GIL(
      status = (is_registered ? pslite_register : pslite_deregister)(node->handle, address, size));
  node_exit(node);
  return check_status(status);
}

static PyObject *address_of(PyObject *module, PyObject *object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0)
    return NULL;
  PyObject *address = PyLong_FromVoidPtr(view.buf);
  PyBuffer_Release(&view);
  return address;
}

/* ---- DLPack. These structs have the layout of DLTensor and DLManagedTensorVersioned. ---- */

struct tensor {
  char *data;
  int32_t device_type, device_index;
  int32_t dimensions;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t offset;
};

struct versioned_tensor {
  uint32_t major, minor;
  void *owner;
  void (*deleter)(void *self);
  uint64_t flags;
  struct tensor tensor;
};

enum { READ_ONLY = 1, IS_A_COPY = 2 };

/* Returns (address, element count, device type, type code, bits, lanes, is contiguous, is
 * writable). */
static PyObject *describe(const struct tensor *tensor, bool is_writable) {
  int64_t count = 1;
  bool is_contiguous = true;
  for (int32_t i = tensor->dimensions; i-- > 0; count *= tensor->shape[i])
    is_contiguous &= !tensor->strides || tensor->shape[i] == 1 || tensor->strides[i] == count;
  return Py_BuildValue("KLiiiiNN", (unsigned long long)(uintptr_t)tensor->data + tensor->offset,
                       (long long)count, tensor->device_type, tensor->type_code, tensor->type_bits,
                       tensor->type_lanes, PyBool_FromLong(is_contiguous || !count),
                       PyBool_FromLong(is_writable));
}

/* Describes the tensor in a DLPack capsule. The capsule still owns the tensor afterwards. */
static PyObject *read_capsule(PyObject *module, PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor"))
    return describe(PyCapsule_GetPointer(capsule, "dltensor"), true);
  const struct versioned_tensor *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
  if (!managed)
    return NULL;
  if (managed->major != 1)
    return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported", managed->major);
  return describe(&managed->tensor, !(managed->flags & (READ_ONLY | IS_A_COPY)));
}

PyMethodDef memory_functions[] = {{"allocate", allocate, METH_VARARGS, NULL},
                                  {"set_registered", set_registered, METH_VARARGS, NULL},
                                  {"address_of", address_of, METH_O, NULL},
                                  {"read_capsule", read_capsule, METH_O, NULL},
                                  {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, dealloc}, {Py_bf_getbuffer, get_buffer}, {0}};

PyType_Spec block_spec = {"pslite._core.Block", sizeof(struct block), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
