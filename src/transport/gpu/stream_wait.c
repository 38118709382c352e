#include "transport/gpu/stream_wait.h"

#include "pslite/memory.h"

pslite_status stream_wait_add(struct stream_wait *wait, const struct device_buffer *buffer,
                              void *stream, struct error *error) {
  if (stream == PSLITE_NO_STREAM || (!stream && buffer->kind == DEVICE_NONE))
    return PSLITE_OK;
  return device_event_begin(buffer, stream, &wait->events[wait->events[0].event != NULL], error);
}

static void end_if_done(struct stream_wait *wait) {
  struct error error;
  pslite_status status = device_event_test(&wait->events[0], &error);
  if (status == PSLITE_OK)
    status = device_event_test(&wait->events[1], &error);
  if (status == PSLITE_PENDING)
    return;
  if (status == PSLITE_OK && wait->prepare)
    status = wait->prepare(wait, &error);
  failure_record(&wait->failure, status, error.text);
  wait->has_ended = true;
}

pslite_status stream_wait_test(struct stream_wait *wait) {
  if (!lock_try(&wait->lock))
    return PSLITE_PENDING;
  if (!wait->has_ended)
    end_if_done(wait);
  pslite_status status = wait->has_ended ? wait->failure.status : PSLITE_PENDING;
  lock_give(&wait->lock);
  return status;
}

pslite_status stream_wait_block(struct stream_wait *wait, struct error *error) {
  pslite_status status = device_event_wait(&wait->events[0], error);
  return status == PSLITE_OK ? device_event_wait(&wait->events[1], error) : status;
}

void stream_wait_clear(struct stream_wait *wait) {
  device_event_end(&wait->events[0]);
  device_event_end(&wait->events[1]);
  failure_clear(&wait->failure);
  wait->prepare = NULL;
  wait->has_ended = false;
}
