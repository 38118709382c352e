/* The stand-in's streams, events and copies. */
#include "gpu/backend.h"
#include "gpu/hip/shim.h"

#include <stdlib.h>

#define CONTEXT_IS_DESTROYED 709
#define COPY_DEFAULT 4

static struct stream {
  _Atomic(void *) handle;
  atomic_int device;
} streams[1024];

/* Keeps a stream from being destroyed while wait_for_streams waits for it. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;

static struct stream *find(const void *handle) {
  for (struct stream *stream = streams; stream < streams + COUNT_OF(streams); stream++)
    if (stream->handle == handle)
      return stream;
  return NULL;
}

/* ROCm 6.3 dereferences hipStreamLegacy. */
static bool is_valid(void *handle) {
  if (handle == GPU_LEGACY_STREAM)
    abort();
  return gpu_is_default_stream(handle) || find(handle);
}

#define STREAM_CALL(stream, result) HIP_CALL(is_valid(stream) ? (result) : CONTEXT_IS_DESTROYED)

void wait_for_streams(void) {
  int device = 0;
  cuCtxGetDevice(&device);
  cuStreamSynchronize(NULL);
  pthread_rwlock_rdlock(&lock);
  for (struct stream *stream = streams; stream < streams + COUNT_OF(streams); stream++) {
    void *handle = stream->handle;
    if (handle && stream->device == device)
      cuStreamSynchronize(handle);
  }
  pthread_rwlock_unlock(&lock);
}

static int add_stream(void **handle, unsigned flags) {
  int device = 0, result = cuStreamCreate(handle, flags);
  if (result != 0)
    return result;
  cuCtxGetDevice(&device);
  for (struct stream *stream = streams; stream < streams + COUNT_OF(streams); stream++)
    if (atomic_compare_exchange_strong(&stream->handle, &(void *){NULL}, *handle)) {
      stream->device = device;
      return 0;
    }
  abort();
}

int hipStreamCreateWithFlags(void **stream, unsigned flags) {
  HIP_CALL(add_stream(stream, flags));
}

static int remove_stream(void *handle) {
  pthread_rwlock_wrlock(&lock);
  find(handle)->handle = NULL;
  pthread_rwlock_unlock(&lock);
  return cuStreamDestroy_v2(handle);
}

int hipStreamDestroy(void *stream) {
  STREAM_CALL(stream, remove_stream(stream));
}

int hipStreamGetDevice(void *stream, int *device) {
  STREAM_CALL(stream, gpu_is_default_stream(stream) ? cuCtxGetDevice(device)
                                                    : (*device = find(stream)->device, 0));
}

int hipStreamIsCapturing(void *stream, int *status) {
  STREAM_CALL(stream, cuStreamIsCapturing(stream, status));
}

int hipStreamQuery(void *stream) {
  STREAM_CALL(stream, cuStreamQuery(stream));
}

int hipStreamSynchronize(void *stream) {
  STREAM_CALL(stream, cuStreamSynchronize(stream));
}

int hipEventCreateWithFlags(void **event, unsigned flags) {
  HIP_CALL(cuEventCreate(event, flags));
}

int hipEventDestroy(void *event) {
  HIP_CALL(cuEventDestroy_v2(event));
}

int hipEventRecord(void *event, void *stream) {
  STREAM_CALL(stream, cuEventRecord(event, stream));
}

int hipEventQuery(void *event) {
  HIP_CALL(cuEventQuery(event));
}

int hipEventSynchronize(void *event) {
  HIP_CALL(cuEventSynchronize(event));
}

int hipMemcpyDtoHAsync(void *to, const void *from, size_t size, void *stream) {
  STREAM_CALL(stream, cuMemcpyDtoHAsync_v2(to, (uintptr_t)from, size, stream));
}

int hipMemcpyHtoDAsync(void *to, const void *from, size_t size, void *stream) {
  STREAM_CALL(stream, cuMemcpyHtoDAsync_v2((uintptr_t)to, from, size, stream));
}

int hipMemcpyDtoDAsync(void *to, const void *from, size_t size, void *stream) {
  STREAM_CALL(stream, cuMemcpyDtoDAsync_v2((uintptr_t)to, (uintptr_t)from, size, stream));
}

int hipMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream) {
  STREAM_CALL(stream, kind == COPY_DEFAULT
                          ? cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, size, stream)
                          : NOT_SUPPORTED);
}
