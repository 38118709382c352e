/* Finds the CUDA driver's functions, and keeps the GPUs' primary contexts. */
#include "gpu/cuda/driver.h"

#include "gpu/symbols.h"

#include <link.h>
#include <pthread.h>
#include <string.h>

struct driver driver;

static atomic_bool is_loaded;
static _Atomic(void *) primary_contexts[MAX_DEVICES];

#define SYMBOL(field, symbol, parameters) {#symbol, offsetof(struct driver, field)},
static const struct symbol required[] = {DRIVER_CALLS(SYMBOL)};
static const struct symbol optional[] = {DRIVER_OPTIONAL_CALLS(SYMBOL)};

/* Fills in `driver` from a handle, which is never closed. The symbols are resolved before the lock
 * is taken, because the dynamic linker has a lock of its own. */
static bool adopt(void *handle) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  struct driver table = {0};
  table.lacks = symbols_resolve(handle, required, COUNT_OF(required), &table);
  symbols_resolve(handle, optional, COUNT_OF(optional), &table);
  if (!table.pointer_attributes)
    return false;
  pthread_mutex_lock(&lock);
  if (!atomic_load(&is_loaded))
    driver = table;
  atomic_store(&is_loaded, true);
  pthread_mutex_unlock(&lock);
  return true;
}

static int is_driver(struct dl_phdr_info *info, size_t size, void *unused) {
  (void)size;
  (void)unused;
  return info->dlpi_name && strstr(info->dlpi_name, "libcuda.so") != NULL;
}

bool driver_adopt_loaded(bool has_new_libraries) {
  void *handle = has_new_libraries && dl_iterate_phdr(is_driver, NULL)
                     ? dlopen(DRIVER_FILE, RTLD_NOW | RTLD_NOLOAD)
                     : NULL;
  return handle && adopt(handle);
}

pslite_status driver_load(struct error *error) {
  void *handle = dlopen(DRIVER_FILE, RTLD_NOW | RTLD_LOCAL);
  if (!handle || !adopt(handle))
    return FAIL(error, PSLITE_UNAVAILABLE,
                "there is no CUDA driver (" DRIVER_FILE "). If this host has a GPU, install "
                "NVIDIA's driver, and give a container the GPU: docker run --gpus all");
  return driver.lacks
             ? FAIL(error, PSLITE_UNAVAILABLE,
                    "the CUDA driver has no %s. Install one for CUDA 11.4 or later", driver.lacks)
             : PSLITE_OK;
}

pslite_status driver_check(int result, const char *call, struct error *error) {
  if (LIKELY(result == 0))
    return PSLITE_OK;
  const char *name = NULL, *text = NULL;
  if (driver.error_name && driver.error_text) {
    driver.error_name(result, &name);
    driver.error_text(result, &text);
  }
  return FAIL(error, PSLITE_SYSTEM, "%s failed: %s (%s, %d)", call, text ? text : "unknown error",
              name ? name : "CUDA", result);
}

pslite_status driver_primary_context(int device, void **context, struct error *error) {
  *context = atomic_load(&primary_contexts[device]);
  if (LIKELY(*context))
    return PSLITE_OK;
  int handle = 0;
  pslite_status status = driver_check(driver.device_get(&handle, device), "cuDeviceGet", error);
  if (status == PSLITE_OK)
    status =
        driver_check(driver.context_retain(context, handle), "cuDevicePrimaryCtxRetain", error);
  if (status == PSLITE_OK)
    atomic_store(&primary_contexts[device], *context);
  return status;
}

int driver_attribute(int device, int attribute) {
  int handle = 0, value = 0;
  if (driver.device_get(&handle, device) != 0 ||
      driver.device_attribute(&value, attribute, handle) != 0)
    return 0;
  return value;
}
