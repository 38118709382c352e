/* Opens the scheduler's port. */
#ifndef PSLITE_CONTROL_SOCKET_LISTENER_H
#define PSLITE_CONTROL_SOCKET_LISTENER_H

#include "base/error.h"
#include "control/client/config.h"
#include "control/socket/security.h"

/* Blocks for a few seconds if the port is busy. If the settings allow the scheduler to move, and
 * another program or another launch has the port, it takes the next of its alternative ports. */
pslite_status listener_open(const struct control_config *config, const struct security *security,
                            int *descriptor, int *port, struct error *error);

#endif
