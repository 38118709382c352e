/* Decides when one end of a control connection sends a ping, and when it gives the other end up.
 * Both ends use the same rules.
 *
 * The times are in awake time. That is a clock of the control thread which stands still while the
 * thread is frozen or gets no CPU, so that a node never blames a peer for its own silence. */
#ifndef PSLITE_CONTROL_PROTOCOL_HEARTBEAT_H
#define PSLITE_CONTROL_PROTOCOL_HEARTBEAT_H

#include "base/clock.h"

#include <stdbool.h>

#define LONGEST_TICK (250 * MILLISECOND)
#define TICKS_PER_TIMEOUT 10
#define PINGS_PER_TIMEOUT 5

struct heartbeat {
  int64_t heard_at;
  int64_t sent_at;
  int64_t shorter_timeout; /* the shorter of the two ends' peer timeouts */
};

/* Returns the time between the ticks of a thread that must enforce `timeout`. */
static inline int64_t heartbeat_tick(int64_t timeout) {
  int64_t tick = clock_earlier(timeout / TICKS_PER_TIMEOUT, LONGEST_TICK);
  return tick > MILLISECOND ? tick : MILLISECOND;
}

static inline void heartbeat_start(struct heartbeat *heartbeat, int64_t awake_time, int64_t ours,
                                   int64_t theirs) {
  *heartbeat =
      (struct heartbeat){awake_time, awake_time, theirs > 0 ? clock_earlier(ours, theirs) : ours};
}

static inline bool heartbeat_needs_ping(const struct heartbeat *heartbeat, int64_t awake_time) {
  return awake_time - heartbeat->sent_at >= heartbeat->shorter_timeout / PINGS_PER_TIMEOUT;
}

/* Becomes true at the last tick before the timeout, so that the timeout is never exceeded. */
static inline bool heartbeat_has_timed_out(const struct heartbeat *heartbeat, int64_t awake_time,
                                           int64_t timeout) {
  return awake_time - heartbeat->heard_at >= timeout - heartbeat_tick(timeout);
}

#endif
