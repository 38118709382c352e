/* Loads libfabric at run time. Most of its interface is inline functions, so only a few symbols are
 * needed. Any thread may call. */
#ifndef PSLITE_VAN_FABRIC_LIBRARY_H
#define PSLITE_VAN_FABRIC_LIBRARY_H

#include "base/error.h"
#include "base/text.h"

#include <rdma/fabric.h>
#include <signal.h>

struct fabric_library {
  void *handle;
  uint32_t version; /* of the library */
  uint32_t api;     /* the version of the interface that the van asks for */
  __typeof__(fi_getinfo) *getinfo;
  __typeof__(fi_freeinfo) *freeinfo;
  __typeof__(fi_fabric) *fabric;
  __typeof__(fi_strerror) *strerror;
};

/* The library stays loaded for the life of the process. */
pslite_status fabric_library_load(struct fabric_library *library, struct error *error);

/* Explains a result of libfabric, which may have either sign. */
struct short_text fabric_error_text(const struct fabric_library *library, int number);

/* Some providers, and the libraries that they link, install signal handlers when they start. A call
 * that may start one goes between these two, which take such handlers out again. */
struct signal_handlers {
  struct sigaction actions[NSIG];
};
void fabric_save_handlers(struct signal_handlers *saved);
void fabric_restore_handlers(const struct fabric_library *library,
                             const struct signal_handlers *saved);

#endif
