/* How `pslite serve` works with the system that starts and stops it. */
#ifndef PSLITE_TOOLS_SERVE_SERVE_H
#define PSLITE_TOOLS_SERVE_SERVE_H

#include <pslite/node.h>

#include <stdbool.h>

/* termination.c. SIGTERM drains the server. The process ends at once instead if the server has not
 * joined yet, if the drain is refused, or at a second SIGTERM.
 *
 * Call the first before pslite_start, the second when that has made a server, and the third when
 * the server serves. A drain that is asked for between the last two waits for the third. */
void termination_watch(void);
pslite_status termination_set_server(pslite_node *node);
void termination_allow_drain(void);

/* readiness.c. Says that the server serves: to systemd if NOTIFY_SOCKET is set, and by creating
 * `file` unless that is NULL. A failure is only printed, because the job can go on. */
void readiness_announce(const char *file);

#endif
