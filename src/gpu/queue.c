/* The library's own copies, on streams that wait for none of the program's. */
#include "gpu/driver.h"

#include <stdlib.h>

/* Copy n is followed by event n % EVENT_COUNT. Waiting for one that has been reused waits for a
 * later copy, which is as good. */
#define EVENT_COUNT 16

struct device_queue {
  int device;
  void *stream;
  void *events[EVENT_COUNT];
  uint64_t started, ended;
};

static pslite_status make_stream(void **stream, struct error *error) {
  return driver_check(driver.stream_create(stream, DRIVER_STREAM_NON_BLOCKING), "cuStreamCreate",
                      error);
}

static pslite_status equip(struct device_queue *queue, struct error *error) {
  struct visit visit;
  pslite_status status = driver_enter(queue->device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status = make_stream(&queue->stream, error);
  for (size_t i = 0; i < EVENT_COUNT && status == PSLITE_OK; i++)
    status = driver_check(driver.event_create(&queue->events[i], DRIVER_EVENT_UNTIMED),
                          "cuEventCreate", error);
  driver_leave(&visit);
  return status;
}

pslite_status device_queue_create(int device, struct device_queue **created, struct error *error) {
  struct device_queue *queue = calloc(1, sizeof *queue);
  if (!queue)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a queue of copies on GPU %d", device);
  queue->device = device;
  pslite_status status = equip(queue, error);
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
    driver.event_destroy(queue->events[i]);
  if (queue->stream)
    driver.stream_destroy(queue->stream);
  free(queue);
}

static pslite_status start(void *stream, enum device_direction direction, void *to,
                           const void *from, size_t size, struct error *error) {
  if (direction == DEVICE_TO_HOST)
    return driver_check(driver.copy_to_host(to, (uintptr_t)from, size, stream), "cuMemcpyDtoHAsync",
                        error);
  if (direction == DEVICE_FROM_HOST)
    return driver_check(driver.copy_from_host((uintptr_t)to, from, size, stream),
                        "cuMemcpyHtoDAsync", error);
  return driver_check(driver.copy_within((uintptr_t)to, (uintptr_t)from, size, stream),
                      "cuMemcpyDtoDAsync", error);
}

pslite_status device_queue_copy(struct device_queue *queue, enum device_direction direction,
                                void *to, const void *from, size_t size, uint64_t *number,
                                struct error *error) {
  struct visit visit;
  pslite_status status = driver_enter(queue->device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status = start(queue->stream, direction, to, from, size, error);
  if (status == PSLITE_OK)
    status = driver_check(
        driver.event_record(queue->events[(queue->started + 1) % EVENT_COUNT], queue->stream),
        "cuEventRecord", error);
  if (status == PSLITE_OK)
    *number = ++queue->started;
  else
    driver.stream_wait(queue->stream);
  driver_leave(&visit);
  return status;
}

pslite_status device_queue_wait(struct device_queue *queue, uint64_t number, struct error *error) {
  if (number <= queue->ended)
    return PSLITE_OK;
  struct visit visit;
  pslite_status status = driver_enter(queue->device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status = driver_check(driver.event_wait(queue->events[number % EVENT_COUNT]),
                        "cuEventSynchronize", error);
  if (status == PSLITE_OK)
    queue->ended = number;
  else
    driver.stream_wait(queue->stream);
  driver_leave(&visit);
  return status;
}

/* Inside the GPU's context. */
static pslite_status find_shared_stream(int device, void **stream, struct error *error) {
  static _Atomic(void *) streams[MAX_DEVICES];
  *stream = atomic_load(&streams[device]);
  if (*stream)
    return PSLITE_OK;
  void *made = NULL;
  pslite_status status = make_stream(&made, error);
  if (status != PSLITE_OK || atomic_compare_exchange_strong(&streams[device], stream, made))
    *stream = made;
  else
    driver.stream_destroy(made);
  return status;
}

pslite_status device_copy(int device, enum device_direction direction, void *to, const void *from,
                          size_t size, struct error *error) {
  struct visit visit;
  pslite_status status = driver_enter(device, &visit, error);
  if (status != PSLITE_OK)
    return status;
  void *stream = NULL;
  status = find_shared_stream(device, &stream, error);
  if (status == PSLITE_OK)
    status = start(stream, direction, to, from, size, error);
  if (status == PSLITE_OK)
    status = driver_check(driver.stream_wait(stream), "cuStreamSynchronize", error);
  driver_leave(&visit);
  return status;
}
