/* The scheduler's listening socket. It turns ZeroMQ's messages and events into connections, feeds
 * the scheduler, and hangs up on strangers. For the control thread only; no call blocks. */
#ifndef PSLITE_CONTROL_HUB_H
#define PSLITE_CONTROL_HUB_H

#include "control/scheduler.h"
#include "control/security.h"

/* Connections beyond one for each node. Past that, the oldest that is no member's is closed. */
#define HUB_SPARE_CONNECTIONS 256
#define HUB_POLL_ITEMS 3

struct hub;

pslite_status hub_open(const struct control_config *config, void *context,
                       const struct security *security, struct scheduler *scheduler,
                       struct hub **result);

/* A copy of the listening descriptor for the caller to close, or -1. */
int hub_copy_listener(const struct hub *hub);

/* Doesn't tell the scheduler, which must not be run afterwards. NULL is allowed. */
void hub_close(struct hub *hub);

/* Returns how many it filled in. */
int hub_poll_items(const struct hub *hub, zmq_pollitem_t items[HUB_POLL_ITEMS]);

/* Does a bounded amount of work, and returns true if there is more. `awake` is as in pulse.h. */
bool hub_run(struct hub *hub, int64_t awake);

#endif
