/* A node's connection to the scheduler. It keeps trying while the client is knocking, replaces a
 * connection that was reset or has fallen silent, and feeds the client. For the control thread
 * only; no call blocks. */
#ifndef PSLITE_CONTROL_SPOKE_H
#define PSLITE_CONTROL_SPOKE_H

#include "control/client.h"
#include "control/session.h"

#include <poll.h>

enum spoke_state {
  SPOKE_SEEKING, /* it has no session */
  SPOKE_CONNECTED,
  SPOKE_RESUMING
};

struct spoke {
  struct client *client;
  const struct security *security;
  enum spoke_state state;
  struct channel channel;
  struct channel spare; /* is being opened while `channel` is silent */
  struct session session;
  int port;
  unsigned attempts;
  int64_t next_step; /* when to connect, or to give up on a connection that has not opened */
  int64_t since;     /* on the waking clock: the last receipt, or the end of the last connection */
  int64_t heard_at;  /* on the waking clock: the last bytes from the scheduler */
  bool is_turned_away; /* the last attempt showed that the scheduler doesn't have the port */
};

void spoke_init(struct spoke *spoke, struct client *client, const struct security *security);

/* Its descriptor is negative if there is nothing to poll. */
struct pollfd spoke_poll_item(const struct spoke *spoke);

/* Moves messages both ways. Returns when to call again, if nothing arrives. */
int64_t spoke_run(struct spoke *spoke, int64_t awake);

void spoke_close(struct spoke *spoke);

#endif
