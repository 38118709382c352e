/* libsodium's sealed boxes, in which a job's token can pass through a store that others can read.
 */
#include "core.h"

#include <sodium.h>

/* Returns (public key, secret key). */
static PyObject *new_key_pair(PyObject *module, PyObject *nothing) {
  unsigned char public_key[crypto_box_PUBLICKEYBYTES], secret_key[crypto_box_SECRETKEYBYTES];
  if (sodium_init() < 0 || crypto_box_keypair(public_key, secret_key) != 0)
    return raise_error(PSLITE_SYSTEM, "libsodium could not make a pair of keys");
  return Py_BuildValue("y#y#", public_key, (Py_ssize_t)sizeof public_key, secret_key,
                       (Py_ssize_t)sizeof secret_key);
}

/* Encrypts a text, so that only the owner of the public key can read it. */
static PyObject *seal(PyObject *module, PyObject *arguments) {
  const unsigned char *text, *public_key;
  Py_ssize_t size, key_size;
  if (!PyArg_ParseTuple(arguments, "y#y#", &text, &size, &public_key, &key_size))
    return NULL;
  PyObject *box = PyBytes_FromStringAndSize(NULL, size + crypto_box_SEALBYTES);
  if (!box || (key_size == crypto_box_PUBLICKEYBYTES && sodium_init() >= 0 &&
               crypto_box_seal((void *)PyBytes_AsString(box), text, size, public_key) == 0))
    return box;
  Py_DECREF(box);
  return raise_error(PSLITE_INVALID, "the public key of another rank is not valid");
}

static PyObject *unseal(PyObject *module, PyObject *arguments) {
  const unsigned char *box, *public_key, *secret_key;
  Py_ssize_t size, public_size, secret_size;
  if (!PyArg_ParseTuple(arguments, "y#y#y#", &box, &size, &public_key, &public_size, &secret_key,
                        &secret_size))
    return NULL;
  if (size >= crypto_box_SEALBYTES && public_size == crypto_box_PUBLICKEYBYTES &&
      secret_size == crypto_box_SECRETKEYBYTES) {
    PyObject *text = PyBytes_FromStringAndSize(NULL, size - crypto_box_SEALBYTES);
    if (!text || crypto_box_seal_open((void *)PyBytes_AsString(text), box, size, public_key,
                                      secret_key) == 0)
      return text;
    Py_DECREF(text);
  }
  return raise_error(PSLITE_INVALID, "the job's token was not encrypted for this rank");
}

PyMethodDef sealing_functions[] = {{"new_key_pair", new_key_pair, METH_NOARGS, NULL},
                                   {"seal", seal, METH_VARARGS, NULL},
                                   {"unseal", unseal, METH_VARARGS, NULL},
                                   {0}};
