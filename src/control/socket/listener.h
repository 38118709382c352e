/* Opens the scheduler's port. */
#ifndef PSLITE_CONTROL_SOCKET_LISTENER_H
#define PSLITE_CONTROL_SOCKET_LISTENER_H

#include "base/error.h"
#include "control/client/config.h"
#include "control/socket/session.h"

/* The scheduler's listening sockets, which all have one port. */
struct listener {
  int descriptors[1 + MAX_NAMED_INTERFACES];
  unsigned count;
  int port;
  struct other_hosts others;
};

/* Fills a zeroed struct, which must be closed after a failure too. Blocks for a few seconds if the
 * port is busy. If the settings allow the scheduler to move, and another program or another launch
 * has the port, it takes the next of its alternative ports. */
pslite_status listener_open(const struct control_config *config, const struct security *security,
                            struct listener *listener, struct error *error);

void listener_close(struct listener *listener);

#endif
