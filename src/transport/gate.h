/* A gate holds messages back until the program's stream has done the work that they depend on. */
#ifndef PSLITE_TRANSPORT_GATE_H
#define PSLITE_TRANSPORT_GATE_H

#include "base/error.h"
#include "base/lock.h"
#include "gpu/device.h"

struct link;
struct outgoing;

/* Zero is an unused one. Messages on several lanes may share it. */
struct gate {
  struct device_event events[2];
  /* Optional. Runs once when the events have been reached, before any message passes. */
  pslite_status (*opening)(struct gate *gate, struct error *error);

  struct lock lock; /* of the rest, and only ever tried */
  bool is_decided;
  struct failure failure;
};

/* Adds what `stream`, as in pslite_transfer, has queued for a buffer. At most twice. */
pslite_status gate_add(struct gate *gate, const struct device_buffer *buffer, void *stream,
                       struct error *error);

static inline bool gate_is_needed(const struct gate *gate) {
  return gate->events[0].event || gate->opening;
}

/* Blocks until the events have been reached. */
pslite_status gate_wait(struct gate *gate, struct error *error);

/* Makes it an unused one, once no message has it. */
void gate_clear(struct gate *gate);

/* ---- Under the lane's lock ---- */

/* Takes a new message if it must wait, for its own gate or behind a request that does. It later
 * goes to send_ungated, or to the side's `refused`. */
bool gates_hold(struct link *link, struct outgoing *message);

/* Takes a held message back. */
void gates_withdraw(struct link *link, struct outgoing *message);

#endif
