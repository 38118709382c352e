/* A wait for the work that the program has queued on its GPU streams. A message that has one is not
 * sent before that work is done. Messages on several lanes may share one. */
#ifndef PSLITE_TRANSPORT_GPU_STREAM_WAIT_H
#define PSLITE_TRANSPORT_GPU_STREAM_WAIT_H

#include "base/lock.h"
#include "gpu/device.h"

/* A zeroed one is unused. */
struct stream_wait {
  struct device_event events[2];
  /* Optional. Runs once when the work is done, before any message is sent. */
  pslite_status (*prepare)(struct stream_wait *wait, struct error *error);

  struct lock lock; /* guards the rest; it is only ever tried, so that no lane waits for another */
  bool has_ended;
  struct failure failure;
};

/* Adds the work that `stream`, as in pslite_transfer, has queued for a buffer. Call it at most
 * twice. */
pslite_status stream_wait_add(struct stream_wait *wait, const struct device_buffer *buffer,
                              void *stream, struct error *error);

static inline bool stream_wait_is_needed(const struct stream_wait *wait) {
  return wait->events[0].event || wait->prepare;
}

/* Returns PSLITE_PENDING until the work is done. After a failure, `wait->failure` has the reason.
 */
pslite_status stream_wait_test(struct stream_wait *wait);

/* Blocks until the work is done. */
pslite_status stream_wait_block(struct stream_wait *wait, struct error *error);

/* Makes it unused again, once no message refers to it. */
void stream_wait_clear(struct stream_wait *wait);

#endif
