/* The library's own copies and sums. They run on streams that never wait for the program's streams.
 */
#include "gpu/vendor.h"

#include <stdlib.h>

/* Copy n is followed by event n % EVENT_COUNT. If that event has been reused, waiting for it
 * waits for a later copy, which is still correct. */
#define EVENT_COUNT 16

#define BLOCK_THREADS 256
#define MAX_BLOCKS 8192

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

/* Finds or makes the stream that the blocking calls share on a GPU. Needs a scope. */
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

/* Begins a scope for work on the shared stream. After a failure there is no scope to leave. */
static pslite_status begin_work(int device, struct gpu_scope *scope, void **stream,
                                struct error *error) {
  pslite_status status = gpu_backend()->enter(device, NULL, scope, error);
  if (status != PSLITE_OK)
    return status;
  status = find_shared_stream(device, stream, error);
  if (status != PSLITE_OK)
    gpu_backend()->leave(scope);
  return status;
}

/* Waits for the work, even if `status` says that only a part of it was queued, and ends the scope.
 */
static pslite_status end_work(struct gpu_scope *scope, void *stream, pslite_status status,
                              struct error *error) {
  struct error ignored;
  pslite_status waited = gpu_backend()->stream_wait(stream, status == PSLITE_OK ? error : &ignored);
  gpu_backend()->leave(scope);
  return status == PSLITE_OK ? waited : status;
}

pslite_status device_copy(int device, enum device_direction direction, void *to, const void *from,
                          size_t size, struct error *error) {
  struct gpu_scope scope;
  void *stream = NULL;
  pslite_status status = begin_work(device, &scope, &stream, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->copy(stream, direction, to, from, size, error);
  return end_work(&scope, stream, status, error);
}

pslite_status device_copy_ranges(int device, const struct device_range *ranges, size_t count,
                                 struct error *error) {
  struct gpu_scope scope;
  void *stream = NULL;
  pslite_status status = begin_work(device, &scope, &stream, error);
  if (status != PSLITE_OK)
    return status;
  for (const struct device_range *range = ranges; range < ranges + count && status == PSLITE_OK;
       range++)
    status = gpu_backend()->copy(stream, DEVICE_WITHIN, range->to, range->from, range->size, error);
  return end_work(&scope, stream, status, error);
}

/* A copy reaches the memory of every context, but a kernel only that of its own. */
bool device_can_sum_in(const struct device_buffer *buffer) {
  return gpu_backend()->is_in_primary_context(buffer);
}

pslite_status device_prepare_sum(int device, pslite_type type, struct error *error) {
  struct gpu_scope scope;
  void *stream = NULL, *kernel = NULL;
  pslite_status status = begin_work(device, &scope, &stream, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->find_sum_kernel(device, type, &kernel, error);
  gpu_backend()->leave(&scope);
  return status;
}

static struct gpu_sum_launch plan_launch(const struct device_sum *sum) {
  double scale = 1;
  while (scale * sum->divisor > 1)
    scale /= 2;
  unsigned blocks = (unsigned)min_size((sum->count - 1) / BLOCK_THREADS + 1, MAX_BLOCKS);
  return (struct gpu_sum_launch){sum, scale, blocks, BLOCK_THREADS};
}

pslite_status device_sum(int device, pslite_type type, const struct device_sum *sum,
                         struct error *error) {
  struct gpu_scope scope;
  void *stream = NULL, *kernel = NULL;
  pslite_status status = begin_work(device, &scope, &stream, error);
  if (status != PSLITE_OK)
    return status;
  status = gpu_backend()->find_sum_kernel(device, type, &kernel, error);
  struct gpu_sum_launch launch = plan_launch(sum);
  if (status == PSLITE_OK)
    status = gpu_backend()->sum(stream, kernel, &launch, error);
  return end_work(&scope, stream, status, error);
}
