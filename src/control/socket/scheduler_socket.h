/* The scheduler's connections. It feeds the scheduler, hides from it a connection that is reset and
 * made again, and hangs up on strangers. For the control thread only. Only hub_open blocks. */
#ifndef PSLITE_CONTROL_SOCKET_SCHEDULER_SOCKET_H
#define PSLITE_CONTROL_SOCKET_SCHEDULER_SOCKET_H

#include "base/error.h"
#include "control/client/config.h"
#include "control/scheduler/scheduler.h"
#include "control/socket/security.h"

/* Connections beyond one for each node. Past that, the oldest that is no member's is closed. */
#define SPARE_CONNECTIONS 256

struct scheduler_socket;

pslite_status scheduler_socket_open(const struct control_config *config,
                                    const struct security *security, struct scheduler *scheduler,
                                    struct scheduler_socket **result, struct error *error);

/* Doesn't tell the scheduler, which must not be run afterwards. NULL is allowed. */
void scheduler_socket_close(struct scheduler_socket *socket);

int scheduler_socket_port(const struct scheduler_socket *socket);

/* Readable when hub_read has work. */
int scheduler_socket_descriptor(const struct scheduler_socket *socket);

/* Does a bounded amount of work. `awake` is as in pulse.h. */
void scheduler_socket_read(struct scheduler_socket *socket, int64_t awake_time);

/* Sends what the scheduler has queued, and tells it of the connections that have ended. */
void scheduler_socket_flush(struct scheduler_socket *socket);

#endif
