/* The scheduler's listening socket and the connections that it has accepted. It passes their
 * messages to the scheduler, hides a connection that is reset and resumed, and closes connections
 * that do not become a member's. Only the control thread may call. Only scheduler_socket_open
 * blocks. */
#ifndef PSLITE_CONTROL_SOCKET_SCHEDULER_SOCKET_H
#define PSLITE_CONTROL_SOCKET_SCHEDULER_SOCKET_H

#include "base/error.h"
#include "control/client/config.h"
#include "control/scheduler/scheduler.h"
#include "control/socket/security.h"

/* How many connections may be open beyond one for each node and guest. Above that number, the
 * oldest one that is not a member's is closed. */
#define SPARE_CONNECTIONS 256

struct scheduler_socket;

pslite_status scheduler_socket_open(const struct control_config *config,
                                    const struct security *security, struct scheduler *scheduler,
                                    struct scheduler_socket **result, struct error *error);

/* Closes every connection without telling the scheduler, which must not run afterwards. NULL is
 * allowed. */
void scheduler_socket_close(struct scheduler_socket *socket);

int scheduler_socket_port(const struct scheduler_socket *socket);

/* Returns a descriptor that is readable when scheduler_socket_read has work to do. */
int scheduler_socket_descriptor(const struct scheduler_socket *socket);

/* Accepts and reads a bounded amount. heartbeat.h explains `awake_time`. */
void scheduler_socket_read(struct scheduler_socket *socket, int64_t awake_time);

/* Sends what the scheduler has queued, and tells it of the connections that have ended. */
void scheduler_socket_flush(struct scheduler_socket *socket);

#endif
