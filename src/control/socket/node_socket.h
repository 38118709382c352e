/* A node's connection to the scheduler. It keeps trying while the client is knocking, replaces a
 * connection that was reset or has fallen silent, and feeds the client. For the control thread
 * only; no call blocks. */
#ifndef PSLITE_CONTROL_SOCKET_NODE_SOCKET_H
#define PSLITE_CONTROL_SOCKET_NODE_SOCKET_H

#include "control/client/client.h"
#include "control/socket/session.h"

#include <poll.h>

enum node_socket_state {
  NODE_SOCKET_CONNECTING, /* it has no session */
  NODE_SOCKET_CONNECTED,
  NODE_SOCKET_RESUMING
};

struct node_socket {
  struct client *client;
  const struct security *security;
  enum node_socket_state state;
  struct channel channel;
  struct channel spare; /* is being opened while `channel` is silent */
  struct session session;
  int port;
  unsigned attempts;
  int64_t next_step; /* when to connect, or to give up on a connection that has not opened */
  int64_t since;     /* on the waking clock: the last receipt, or the end of the last connection */
  int64_t heard_at;  /* on the waking clock: the last bytes from the scheduler */
  bool was_refused;  /* the last attempt showed that the scheduler doesn't have the port */
};

void node_socket_init(struct node_socket *socket, struct client *client,
                      const struct security *security);

/* Its descriptor is negative if there is nothing to poll. */
struct pollfd node_socket_poll_item(const struct node_socket *socket);

/* Moves messages both ways. Returns when to call again, if nothing arrives. */
int64_t node_socket_run(struct node_socket *socket, int64_t awake_time);

void node_socket_close(struct node_socket *socket);

#endif
