/* The library's own copies. They run on streams that never wait for the program's streams. */
#include "gpu/backend.h"

#include <stdlib.h>

/* Copy n is followed by event n % EVENT_COUNT. If that event has been reused, waiting for it
 * waits for a later copy, which is still correct. */
#define EVENT_COUNT 16

struct device_queue {
  int device;
  void *stream;
  void *events[EVENT_COUNT];
  uint64_t started, ended;
};

static pslite_status make_stream_and_events(struct device_queue *queue, struct error *error) {
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(queue->device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->stream_create(&queue->stream, error);
  for (size_t i = 0; i < EVENT_COUNT && status == PSLITE_OK; i++)
    status = gpu_backend()->event_create(&queue->events[i], error);
  gpu_backend()->leave(&scope);
  return status;
}

pslite_status device_queue_create(int device, struct device_queue **created, struct error *error) {
  struct device_queue *queue = calloc(1, sizeof *queue);
  if (!queue)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a queue of copies on GPU %d", device);
  queue->device = device;
  pslite_status status = make_stream_and_events(queue, error);
  if (status == PSLITE_OK)
    *created = queue;
  else
    device_queue_destroy(queue);
  return status;
}

void device_queue_destroy(struct device_queue *queue) {
  if (!queue)
    return;
  for (size_t i = 0; i < EVENT_COUNT && queue->events[i]; i++)
    gpu_backend()->event_destroy(queue->events[i]);
  if (queue->stream)
    gpu_backend()->stream_destroy(queue->stream);
  free(queue);
}

/* Waits for the queue's copies after a failure, so that the caller may free their buffers. */
static void drain(struct device_queue *queue) {
  struct error ignored = {0};
  (void)gpu_backend()->stream_wait(queue->stream, &ignored);
}

pslite_status device_queue_copy(struct device_queue *queue, enum device_direction direction,
                                void *to, const void *from, size_t size, uint64_t *number,
                                struct error *error) {
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(queue->device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->copy(queue->stream, direction, to, from, size, error);
  if (status == PSLITE_OK)
    status = gpu_backend()->event_record(queue->events[(queue->started + 1) % EVENT_COUNT],
                                         queue->stream, error);
  if (status == PSLITE_OK)
    *number = ++queue->started;
  else
    drain(queue);
  gpu_backend()->leave(&scope);
  return status;
}

pslite_status device_queue_wait(struct device_queue *queue, uint64_t number, struct error *error) {
  if (number <= queue->ended)
    return PSLITE_OK;
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(queue->device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->event_wait(queue->events[number % EVENT_COUNT], error);
  if (status == PSLITE_OK)
    queue->ended = number;
  else
    drain(queue);
  gpu_backend()->leave(&scope);
  return status;
}

/* Finds or makes the stream that all calls of device_copy share on a GPU. Needs a scope. */
static pslite_status find_shared_stream(int device, void **stream, struct error *error) {
  static _Atomic(void *) streams[MAX_DEVICES];
  *stream = atomic_load(&streams[device]);
  if (*stream)
    return PSLITE_OK;
  void *made = NULL;
  pslite_status status = gpu_backend()->stream_create(&made, error);
  if (status != PSLITE_OK || atomic_compare_exchange_strong(&streams[device], stream, made))
    *stream = made;
  else
    gpu_backend()->stream_destroy(made);
  return status;
}

pslite_status device_copy(int device, enum device_direction direction, void *to, const void *from,
                          size_t size, struct error *error) {
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(device, NULL, &scope, error);
  if (status != PSLITE_OK)
    return status;
  void *stream = NULL;
  status = find_shared_stream(device, &stream, error);
  if (status == PSLITE_OK)
    status = gpu_backend()->copy(stream, direction, to, from, size, error);
  if (status == PSLITE_OK)
    status = gpu_backend()->stream_wait(stream, error);
  gpu_backend()->leave(&scope);
  return status;
}
