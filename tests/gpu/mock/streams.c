/* The mock's streams and events. Work runs only when its stream is asked about or waited for. */
#include "base/list.h"
#include "gpu/backend.h"
#include "gpu/mock/mock.h"

#include <stdlib.h>
#include <string.h>

/* A copy; or, with `awaited`, a wait until that word has reached `least`; or a call of `function`
 * with the snapshot. */
struct work {
  struct list entry;
  char *to;
  const char *from;
  size_t size;
  const atomic_uint *awaited;
  uint32_t least;
  void (*function)(const void *snapshot);
  char snapshot[];
};

/* Never freed, so that an event can always look at its stream. */
struct stream {
  struct stream *next;
  struct context *context;
  struct list works;
  uint64_t queued, ended;
};

struct event {
  struct context *context;
  struct stream *stream;
  uint64_t position;
};

static struct stream *streams;
static struct stream *default_streams[GPU_COUNT];

static void *allocate(size_t size) {
  void *memory = calloc(1, size);
  if (!memory)
    abort();
  return memory;
}

static struct stream *make_stream(void) {
  struct stream *stream = allocate(sizeof *stream);
  stream->next = streams;
  stream->context = current();
  list_init(&stream->works);
  return streams = stream;
}

static struct stream *stream_of(void *handle) {
  if (!gpu_is_default_stream(handle))
    return handle;
  struct stream **stream = &default_streams[current()->device];
  return *stream ? *stream : (*stream = make_stream());
}

/* Returns whether the stream has got that far. */
static bool run(struct stream *stream, uint64_t position) {
  LIST_EACH (entry, &stream->works) {
    struct work *work = CONTAINER_OF(entry, struct work, entry);
    if (stream->ended >= position || (work->awaited && *work->awaited < work->least))
      break;
    if (work->size)
      memmove(work->to, work->from, work->size);
    if (work->function)
      work->function(work->snapshot);
    list_remove(entry);
    free(work);
    stream->ended++;
  }
  return stream->ended >= position;
}

static int await(struct stream *stream, uint64_t position) {
  while (stream && !run(stream, position))
    pause_unlocked();
  return 0;
}

void run_streams(void) {
  for (struct stream *stream = streams; stream; stream = stream->next)
    run(stream, stream->queued);
}

static struct work *enqueue(struct stream *stream, size_t snapshot_size) {
  struct work *work = allocate(sizeof *work + snapshot_size);
  list_append(&stream->works, &work->entry);
  stream->queued++;
  return work;
}

int queue_function(void *handle, void (*function)(const void *), const void *argument,
                   size_t size) {
  struct stream *stream = stream_of(handle);
  if (stream->context != current())
    return INVALID_HANDLE;
  struct work *work = enqueue(stream, size);
  work->function = function;
  memcpy(work->snapshot, argument, size);
  return 0;
}

/* As in CUDA, pageable memory is done with when the call returns. */
static int copy(uintptr_t to, bool to_host, uintptr_t from, bool from_host, size_t size,
                void *handle) {
  struct stream *stream = stream_of(handle);
  char *target = to_host ? (char *)to : backing_of(to, size);
  const char *source = from_host ? (const char *)from : backing_of(from, size);
  if (!target || !source || stream->context != current())
    return INVALID_VALUE;
  bool takes_snapshot = from_host && !is_pinned(source, size);
  struct work *work = enqueue(stream, takes_snapshot ? size : 0);
  work->to = target;
  work->from = takes_snapshot ? memcpy(work->snapshot, source, size) : source;
  work->size = size;
  return to_host && !is_pinned(target, size) ? await(stream, stream->queued) : 0;
}

int cuMemcpyDtoHAsync_v2(void *to, uintptr_t from, size_t size, void *stream) {
  CALL(true, copy((uintptr_t)to, true, from, false, size, stream));
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, const void *from, size_t size, void *stream) {
  CALL(true, copy(to, false, (uintptr_t)from, true, size, stream));
}

int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t size, void *stream) {
  CALL(true, copy(to, false, from, false, size, stream));
}

int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t size, void *stream) {
  CALL(true, copy(to, !backing_of(to, 1), from, !backing_of(from, 1), size, stream));
}

static int queue_wait(struct stream *stream, uintptr_t address, uint32_t least) {
  struct work *work = enqueue(stream, 0);
  work->awaited = (const atomic_uint *)address;
  work->least = least;
  return 0;
}

int cuStreamWaitValue32_v2(void *stream, uintptr_t address, uint32_t least, unsigned flags) {
  CALL(true, flags ? NOT_SUPPORTED : queue_wait(stream_of(stream), address, least));
}

/* A blocking stream would wait for the program's default one. */
int cuStreamCreate(void **stream, unsigned flags) {
  CALL(true, flags == DRIVER_STREAM_NON_BLOCKING ? (*stream = make_stream(), 0) : NOT_SUPPORTED);
}

int cuStreamDestroy_v2(void *stream) {
  CALL(false, list_empty(&((struct stream *)stream)->works) ? 0 : INVALID_VALUE);
}

int cuStreamGetCtx(void *stream, void **context) {
  CALL(false, (*context = stream_of(stream)->context, 0));
}

int cuStreamIsCapturing(void *stream, int *status) {
  (void)stream;
  CALL(true, (*status = 0, 0));
}

int cuStreamQuery(void *stream) {
  CALL(true, run(stream_of(stream), stream_of(stream)->queued) ? 0 : DRIVER_NOT_READY);
}

int cuStreamSynchronize(void *stream) {
  CALL(true, await(stream_of(stream), stream_of(stream)->queued));
}

static struct event *make_event(void) {
  struct event *event = allocate(sizeof *event);
  event->context = current();
  return event;
}

int cuEventCreate(void **event, unsigned flags) {
  (void)flags;
  CALL(true, (*event = make_event(), 0));
}

int cuEventDestroy_v2(void *event) {
  CALL(false, (free(event), 0));
}

static int record(struct event *event, struct stream *stream) {
  if (event->context != stream->context)
    return INVALID_HANDLE;
  event->stream = stream;
  event->position = stream->queued;
  return 0;
}

int cuEventRecord(void *event, void *stream) {
  CALL(true, record(event, stream_of(stream)));
}

int cuEventQuery(void *handle) {
  const struct event *event = handle;
  CALL(false, !event->stream || run(event->stream, event->position) ? 0 : DRIVER_NOT_READY);
}

int cuEventSynchronize(void *handle) {
  const struct event *event = handle;
  CALL(false, await(event->stream, event->position));
}
