#include "gpu/vendor.h"

#include <link.h>
#include <pthread.h>

/* HIP comes first because it can be asked about a stream of the other vendor, and CUDA cannot. */
const struct gpu_backend *const gpu_backends[DEVICE_VENDOR_COUNT] = {&hip_backend, &cuda_backend};

atomic_uint gpu_adopted_backends;
_Atomic(const struct gpu_backend *) gpu_current_backend = &cuda_backend;
_Atomic int64_t device_absent_at; /* the last tick in which no driver was found */

static _Atomic int64_t searched_at; /* the tick of the last search */
static atomic_ullong loads_seen; /* how many libraries the process had loaded at the last search */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of changes to the current backend */
static atomic_bool is_chosen;

/* ---- Noticing drivers ---- */

static int count_loads(struct dl_phdr_info *info, size_t size, void *count) {
  (void)size;
  *(unsigned long long *)count = info->dlpi_adds;
  return 1;
}

static void search(int64_t now) {
  unsigned long long loads = 0;
  dl_iterate_phdr(count_loads, &loads);
  bool has_new_libraries = loads != atomic_load(&loads_seen);
  for (size_t i = 0; i < DEVICE_VENDOR_COUNT; i++) {
    if (gpu_is_adopted(i) || !gpu_backends[i]->adopt_driver(has_new_libraries))
      continue;
    if (!atomic_load(&gpu_adopted_backends))
      gpu_suggest(gpu_backends[i]);
    atomic_fetch_or(&gpu_adopted_backends, 1U << i);
  }
  atomic_store(&loads_seen, loads);
  atomic_store(&searched_at, now);
}

/* The search goes on after one driver is found, so that the other's memory is never taken for host
 * memory. */
bool device_look_for_driver(int64_t now) {
  if (UNLIKELY(atomic_load(&searched_at) != now))
    search(now);
  if (atomic_load(&gpu_adopted_backends))
    return true;
  atomic_store(&device_absent_at, now);
  return false;
}

void gpu_look_again(void) {
  search(clock_tick());
  atomic_store(&device_absent_at, 0);
}

/* ---- Choosing the vendor ---- */

static void set_backend(const struct gpu_backend *backend, bool is_final) {
  pthread_mutex_lock(&lock);
  if (!atomic_load(&is_chosen)) {
    atomic_store(&gpu_current_backend, backend);
    atomic_store(&is_chosen, is_final);
  }
  pthread_mutex_unlock(&lock);
}

void gpu_suggest(const struct gpu_backend *backend) {
  set_backend(backend, false);
}

pslite_status gpu_choose(const struct gpu_backend *backend, struct error *error) {
  if (UNLIKELY(!atomic_load(&is_chosen)))
    set_backend(backend, true);
  if (LIKELY(gpu_backend() == backend))
    return PSLITE_OK;
  return FAIL(
      error, PSLITE_UNAVAILABLE,
      "this buffer or stream belongs to %s, but pslite already uses %s in this process. Give "
      "each vendor's GPUs a process of their own, or copy the values to host memory",
      backend->terms->platform, device_terms()->platform);
}

static pslite_status choose_for_default_stream(struct error *error) {
  unsigned adopted = atomic_load(&gpu_adopted_backends);
  if (atomic_load(&is_chosen))
    return PSLITE_OK;
  if (adopted & (adopted - 1))
    return FAIL(error, PSLITE_INVALID,
                "`stream` is a default stream, but this process has the drivers of two vendors. "
                "Give a stream that the program has created");
  return gpu_choose(gpu_backends[__builtin_ctz(adopted)], error);
}

pslite_status gpu_choose_for_stream(void *stream, struct error *error) {
  if (!device_in_use())
    return FAIL(error, PSLITE_INVALID,
                "`stream` is set, but this process has no working CUDA driver or HIP runtime");
  if (gpu_is_default_stream(stream))
    return choose_for_default_stream(error);
  for (size_t i = 0; i < DEVICE_VENDOR_COUNT; i++)
    if (gpu_is_adopted(i) && (!gpu_backends[i]->has_stream || gpu_backends[i]->has_stream(stream)))
      return gpu_choose(gpu_backends[i], error);
  return FAIL(error, PSLITE_INVALID, "`stream` is not a stream of a working %s runtime",
              device_terms()->platform);
}

const struct device_terms *device_terms(void) {
  return gpu_backend()->terms;
}

const char *device_kind_name(enum device_kind kind) {
  return device_terms()->kinds[kind];
}
