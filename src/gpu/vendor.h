/* Decides which backend serves the process. Only src/gpu includes this header.
 *
 * A process may have the drivers of both vendors, but the library uses the GPUs of only one: the
 * vendor of the first GPU buffer or stream that it is given. It still recognises the other vendor's
 * buffers and streams, and refuses them. */
#ifndef PSLITE_GPU_VENDOR_H
#define PSLITE_GPU_VENDOR_H

#include "gpu/backend.h"

/* In the order in which they are asked about a buffer or a stream. */
extern const struct gpu_backend *const gpu_backends[DEVICE_VENDOR_COUNT];

/* Only for the functions of this header. */
extern atomic_uint gpu_adopted_backends;
extern _Atomic(const struct gpu_backend *) gpu_current_backend;

/* Whether the program uses the driver of gpu_backends[index], as device_in_use last found. */
static inline bool gpu_is_adopted(size_t index) {
  return atomic_load(&gpu_adopted_backends) >> index & 1;
}

/* Returns the backend that serves the process. Before gpu_choose has succeeded, it is only the most
 * likely one, and may change. */
static inline const struct gpu_backend *gpu_backend(void) {
  return atomic_load(&gpu_current_backend);
}

/* Makes `backend` the most likely one, unless one has been chosen. */
void gpu_suggest(const struct gpu_backend *backend);

/* Makes `backend` serve the process from now on. Fails if another has been chosen. */
pslite_status gpu_choose(const struct gpu_backend *backend, struct error *error);

/* Chooses the backend that one of the program's streams belongs to. */
pslite_status gpu_choose_for_stream(void *stream, struct error *error);

/* Looks for drivers now, although device_in_use may have looked in this tick. */
void gpu_look_again(void);

#endif
