#include "van/fabric/library.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LIBRARY_FILE "libfabric.so.1"
#define OLDEST_VERSION FI_VERSION(1, 17)
/* EFA reads with the device by default from version 1.18, and takes a dma-buf from 1.20. */
#define NEWEST_API FI_VERSION(1, 20)

/* Held from a save to its restore, so that no thread saves a handler that another must take out. */
static pthread_mutex_t handlers_lock = PTHREAD_MUTEX_INITIALIZER;

void fabric_save_handlers(struct signal_handlers *saved) {
  pthread_mutex_lock(&handlers_lock);
  memset(saved, 0, sizeof *saved);
  for (int number = 1; number < NSIG; number++)
    sigaction(number, NULL, &saved->actions[number]);
}

/* libfabric's dependencies and providers follow it in the list of loaded objects. */
static bool came_with_library(const struct fabric_library *library, void (*handler)(int)) {
  void *address = NULL;
  memcpy((void *)&address, (const void *)&handler, sizeof address);
  Dl_info place;
  struct link_map *object = NULL;
  if (!dladdr(address, &place) || dlinfo(library->handle, RTLD_DI_LINKMAP, (void *)&object) != 0)
    return false;
  while (object && strcmp(object->l_name, place.dli_fname) != 0)
    object = object->l_next;
  return object != NULL;
}

/* A handler that another thread of the program has installed meanwhile stays. */
void fabric_restore_handlers(const struct fabric_library *library,
                             const struct signal_handlers *saved) {
  for (int number = 1; library->handle && number < NSIG; number++) {
    struct sigaction now;
    if (sigaction(number, NULL, &now) == 0 && now.sa_handler != saved->actions[number].sa_handler &&
        came_with_library(library, now.sa_handler))
      sigaction(number, &saved->actions[number], NULL);
  }
  pthread_mutex_unlock(&handlers_lock);
}

static bool resolve(void *handle, const char *name, const char *version, void *function) {
#ifdef __GLIBC__
  void *address = dlvsym(handle, name, version);
#else
  (void)version;
  void *address = dlsym(handle, name);
#endif
  memcpy(function, (const void *)&address, sizeof address);
  return address != NULL;
}

/* The calls that take a `struct fi_info` have one symbol version for each layout of it. A layout
 * only appends to the one before, and the van uses no field that FABRIC_1.3 lacks. That version
 * therefore suits the headers and the library of any release. */
static bool resolve_all(struct fabric_library *library) {
  void *handle = library->handle;
  uint32_t (*version)(void) = NULL;
  if (!resolve(handle, "fi_version", "FABRIC_1.0", (void *)&version))
    return false;
  library->version = version();
  library->api = library->version < NEWEST_API ? library->version : NEWEST_API;
  return library->version >= OLDEST_VERSION &&
         resolve(handle, "fi_getinfo", "FABRIC_1.3", (void *)&library->getinfo) &&
         resolve(handle, "fi_freeinfo", "FABRIC_1.3", (void *)&library->freeinfo) &&
         resolve(handle, "fi_fabric", "FABRIC_1.1", (void *)&library->fabric) &&
         resolve(handle, "fi_strerror", "FABRIC_1.0", (void *)&library->strerror);
}

pslite_status fabric_library_load(struct fabric_library *library, struct error *error) {
  struct signal_handlers handlers;
  fabric_save_handlers(&handlers);
  library->handle = dlopen(LIBRARY_FILE, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
  fabric_restore_handlers(library, &handlers);
  if (!library->handle)
    return FAIL(error, PSLITE_SYSTEM,
                "the fabric van needs " LIBRARY_FILE ", which can't be loaded: %s.\n  Install "
                "libfabric (on Debian and Ubuntu: libfabric1), or add its folder to "
                "LD_LIBRARY_PATH. AWS's installer puts it under /opt/amazon/efa.",
                dlerror()); // NOLINT(concurrency-mt-unsafe): per thread in glibc and musl
  if (!resolve_all(library))
    return FAIL(error, PSLITE_SYSTEM,
                "the fabric van can't use libfabric %u.%u.\n  Install version 1.17 or later.",
                FI_MAJOR(library->version), FI_MINOR(library->version));
  return PSLITE_OK;
}

struct short_text fabric_error_text(const struct fabric_library *library, int number) {
  if (abs(number) < FI_ERRNO_OFFSET)
    return errno_text(abs(number));
  struct short_text text;
  snprintf(text.text, sizeof text.text, "%s", library->strerror(abs(number)));
  return text;
}
