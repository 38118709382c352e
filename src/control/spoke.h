/* A node's connection to the scheduler. It keeps trying while the client is knocking, and feeds the
 * client. For the control thread only. */
#ifndef PSLITE_CONTROL_SPOKE_H
#define PSLITE_CONTROL_SPOKE_H

#include "control/channel.h"
#include "control/client.h"
#include "control/security.h"

#define SPOKE_POLL_ITEMS 2

/* It starts as zeros but for the first three fields. */
struct spoke {
  struct client *client;
  void *context;
  const struct security *security;
  struct channel channel;
  bool is_connected; /* the handshake is done */
  int64_t retry_at;
  unsigned failed_handshakes; /* in a row, with something that greets as a scheduler does */
};

/* Returns how many it filled in. */
int spoke_poll_items(const struct spoke *spoke, zmq_pollitem_t items[SPOKE_POLL_ITEMS]);

/* Moves messages both ways. Returns when to call again, if nothing arrives. Blocks only to find out
 * why a handshake failed. */
int64_t spoke_run(struct spoke *spoke);

void spoke_close(struct spoke *spoke);

#endif
