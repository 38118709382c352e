/* The scheduler's connections. It feeds the scheduler, hides from it a connection that is reset and
 * made again, and hangs up on strangers. For the control thread only. Only hub_open blocks. */
#ifndef PSLITE_CONTROL_HUB_H
#define PSLITE_CONTROL_HUB_H

#include "base/error.h"
#include "control/scheduler.h"
#include "control/security.h"

/* Connections beyond one for each node. Past that, the oldest that is no member's is closed. */
#define HUB_SPARE_CONNECTIONS 256

struct hub;

pslite_status hub_open(const struct control_config *config, const struct security *security,
                       struct scheduler *scheduler, struct hub **result, struct error *error);

/* Doesn't tell the scheduler, which must not be run afterwards. NULL is allowed. */
void hub_close(struct hub *hub);

int hub_port(const struct hub *hub);

/* Readable when hub_read has work. */
int hub_descriptor(const struct hub *hub);

/* Does a bounded amount of work. `awake` is as in pulse.h. */
void hub_read(struct hub *hub, int64_t awake);

/* Sends what the scheduler has queued, and tells it of the connections that have ended. */
void hub_flush(struct hub *hub);

#endif
