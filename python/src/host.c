/* Facts about this host that the PyTorch hook needs before it starts a node. */
#include "core.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdlib.h>

static bool read_address(const struct ifaddrs *entry, char host[NI_MAXHOST]) {
  int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
  socklen_t size = family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
  return (family == AF_INET || family == AF_INET6) && (entry->ifa_flags & IFF_UP) &&
         getnameinfo(entry->ifa_addr, size, host, NI_MAXHOST, NULL, 0, NI_NUMERICHOST) == 0;
}

/* Returns a list of (interface name, IP address), for the interfaces that are up. */
static PyObject *addresses(PyObject *module, PyObject *nothing) {
  struct ifaddrs *first;
  if (getifaddrs(&first) != 0)
    return PyErr_SetFromErrno(PyExc_OSError);
  PyObject *list = PyList_New(0);
  for (const struct ifaddrs *entry = first; list && entry; entry = entry->ifa_next) {
    char host[NI_MAXHOST];
    if (!read_address(entry, host))
      continue;
    PyObject *pair = Py_BuildValue("NN", PyUnicode_DecodeFSDefault(entry->ifa_name),
                                   PyUnicode_DecodeFSDefault(host));
    if (!pair || PyList_Append(list, pair) < 0)
      Py_CLEAR(list);
    Py_XDECREF(pair);
  }
  freeifaddrs(first);
  return list;
}

static PyObject *token_fingerprint(PyObject *module, PyObject *arguments) {
  PyObject *strings;
  if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &strings))
    return NULL;
  const char **settings = read_settings(strings);
  if (!settings)
    return NULL;
  pslite_options options = {.struct_size = sizeof options, .settings = settings};
  char fingerprint[PSLITE_FINGERPRINT_SIZE];
  pslite_status status;
  WITHOUT_GIL(status = pslite_get_token_fingerprint(&options, fingerprint));
  free(settings);
  return status == PSLITE_OK ? PyUnicode_FromString(fingerprint) : check_status(status);
}

PyMethodDef host_functions[] = {{"addresses", addresses, METH_NOARGS, NULL},
                                {"token_fingerprint", token_fingerprint, METH_VARARGS, NULL},
                                {0}};
