/* Waits for the work that the program has queued on its streams. */
#include "gpu/vendor.h"

/* Passes on the status of a test or a wait, and adds context to a failure's message. */
static pslite_status check_work(pslite_status status, struct error *error) {
  if (status == PSLITE_OK || status == PSLITE_PENDING)
    return status;
  return FAIL(error, status, "the work on the request's stream has failed: %s", error->text);
}

/* An idle stream needs no event, so `event` then stays empty. */
static pslite_status record(void *stream, struct device_event *event, struct error *error) {
  bool is_capturing = false;
  pslite_status status = gpu_backend()->stream_is_capturing(stream, &is_capturing, error);
  if (status == PSLITE_OK && is_capturing)
    return FAIL(error, PSLITE_INVALID,
                "`stream` is being captured into a graph, which can't hold a "
                "request. Issue it after launching the graph");
  if (status == PSLITE_OK)
    status = check_work(gpu_backend()->stream_test(stream, error), error);
  if (status != PSLITE_PENDING)
    return status;
  status = gpu_backend()->event_create(&event->event, error);
  return status == PSLITE_OK ? gpu_backend()->event_record(event->event, stream, error) : status;
}

pslite_status device_event_begin(const struct device_buffer *buffer, void *stream,
                                 struct device_event *event, struct error *error) {
  *event = (struct device_event){0};
  struct gpu_scope scope;
  pslite_status status = gpu_choose_for_stream(stream, error);
  if (status == PSLITE_OK)
    status = gpu_backend()->stream_context(buffer, stream, &event->context, error);
  if (status == PSLITE_OK)
    status = gpu_backend()->enter(0, event->context, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = record(stream, event, error);
  gpu_backend()->leave(&scope);
  if (status != PSLITE_OK)
    device_event_end(event);
  return status;
}

static pslite_status check_event(const struct device_event *event, bool waits,
                                 struct error *error) {
  if (!event->event)
    return PSLITE_OK;
  struct gpu_scope scope;
  pslite_status status = gpu_backend()->enter(0, event->context, &scope, error);
  if (status != PSLITE_OK)
    return status;
  status = waits ? gpu_backend()->event_wait(event->event, error)
                 : gpu_backend()->event_test(event->event, error);
  gpu_backend()->leave(&scope);
  return check_work(status, error);
}

pslite_status device_event_test(const struct device_event *event, struct error *error) {
  return check_event(event, false, error);
}

pslite_status device_event_wait(const struct device_event *event, struct error *error) {
  return check_event(event, true, error);
}

void device_event_end(struct device_event *event) {
  if (event->event)
    gpu_backend()->event_destroy(event->event);
  event->event = NULL;
}

pslite_status device_enter(const struct device_buffer *buffer, void **stream,
                           struct gpu_scope *scope, struct error *error) {
  if (!*stream)
    *stream = GPU_LEGACY_STREAM;
  return gpu_backend()->enter(buffer->device, buffer->context, scope, error);
}

void device_leave(struct gpu_scope *scope) {
  gpu_backend()->leave(scope);
}
