/* Waiting for the program's streams. */
#include "gpu/driver.h"

static pslite_status find_context(const struct device_buffer *buffer, void *stream, void **context,
                                  struct error *error) {
  if (!device_in_use() || driver.lacks)
    return FAIL(error, PSLITE_INVALID,
                "`stream` is set, but this process has no working CUDA driver");
  if ((uintptr_t)stream > DRIVER_LAST_DEFAULT_STREAM)
    return driver_check(driver.stream_context(stream, context), "cuStreamGetCtx of `stream`",
                        error);
  if (buffer->kind == DEVICE_NONE)
    return driver.context_current(context) == 0 && *context
               ? PSLITE_OK
               : FAIL(error, PSLITE_INVALID,
                      "`stream` is a default stream, but this thread has no "
                      "current GPU. Call cudaSetDevice first");
  *context = buffer->context;
  return *context ? PSLITE_OK : driver_primary_context(buffer->device, context, error);
}

static pslite_status check_work(int result, const char *call, struct error *error) {
  if (result == DRIVER_NOT_READY)
    return PSLITE_PENDING;
  if (driver_check(result, call, error) == PSLITE_OK)
    return PSLITE_OK;
  return FAIL(error, PSLITE_SYSTEM, "the work on the request's stream has failed: %s", error->text);
}

static pslite_status record(void *stream, struct device_event *event, struct error *error) {
  int capturing = 0;
  pslite_status status =
      driver_check(driver.stream_capturing(stream, &capturing), "cuStreamIsCapturing", error);
  if (status == PSLITE_OK && capturing)
    return FAIL(error, PSLITE_INVALID,
                "`stream` is being captured into a graph, which can't hold a "
                "request. Issue it after launching the graph");
  if (status == PSLITE_OK)
    status = check_work(driver.stream_query(stream), "cuStreamQuery", error);
  if (status != PSLITE_PENDING)
    return status;
  status = driver_check(driver.event_create(&event->event, DRIVER_EVENT_UNTIMED), "cuEventCreate",
                        error);
  return status == PSLITE_OK
             ? driver_check(driver.event_record(event->event, stream), "cuEventRecord", error)
             : status;
}

pslite_status device_event_begin(const struct device_buffer *buffer, void *stream,
                                 struct device_event *event, struct error *error) {
  *event = (struct device_event){0};
  struct visit visit;
  pslite_status status = find_context(buffer, stream, &event->context, error);
  if (status == PSLITE_OK)
    status = driver_enter_context(event->context, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status = record(stream, event, error);
  driver_leave(&visit);
  if (status != PSLITE_OK)
    device_event_end(event);
  return status;
}

static pslite_status ask(const struct device_event *event, int (*call)(void *), const char *name,
                         struct error *error) {
  struct visit visit;
  pslite_status status = driver_enter_context(event->context, &visit, error);
  if (status != PSLITE_OK)
    return status;
  status = check_work(call(event->event), name, error);
  driver_leave(&visit);
  return status;
}

pslite_status device_event_test(const struct device_event *event, struct error *error) {
  return event->event ? ask(event, driver.event_query, "cuEventQuery", error) : PSLITE_OK;
}

pslite_status device_event_wait(const struct device_event *event, struct error *error) {
  return event->event ? ask(event, driver.event_wait, "cuEventSynchronize", error) : PSLITE_OK;
}

void device_event_end(struct device_event *event) {
  if (event->event)
    driver.event_destroy(event->event);
  event->event = NULL;
}
