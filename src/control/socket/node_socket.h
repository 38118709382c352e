/* A node's connection to the scheduler. It keeps connecting while the client wants a session,
 * replaces a connection that was reset or has fallen silent, and passes messages to and from the
 * client. Only the control thread may call, and no call blocks. */
#ifndef PSLITE_CONTROL_SOCKET_NODE_SOCKET_H
#define PSLITE_CONTROL_SOCKET_NODE_SOCKET_H

#include "control/client/client.h"
#include "control/socket/session.h"

#include <poll.h>

enum node_socket_state {
  NODE_SOCKET_CONNECTING, /* it has no session */
  NODE_SOCKET_CONNECTED,
  NODE_SOCKET_RESUMING /* it has a session, and is making a new connection for it */
};

struct node_socket {
  struct client *client;
  const struct security *security;
  enum node_socket_state state;
  struct channel channel;
  struct channel spare; /* a second connection, opened while `channel` is silent */
  struct session session;
  struct other_hosts others;
  /* Which of the scheduler's addresses last carried the session, and which is being tried. 0 is the
   * one from the settings, and those of `others` follow. */
  unsigned working_host, tried_host;
  int port;
  unsigned attempts;
  int64_t next_step; /* when to connect, or to give up on a connection that has not opened */
  int64_t since;     /* awake time of the last receipt sent, or of the end of the last connection */
  int64_t heard_at;  /* awake time of the last bytes from the scheduler */
  bool was_refused;  /* the last attempt showed that the scheduler is not on the port */
};

void node_socket_init(struct node_socket *socket, struct client *client,
                      const struct security *security);

/* Returns what to poll. The descriptor is negative if there is nothing. */
struct pollfd node_socket_poll_item(const struct node_socket *socket);

/* Moves messages in both directions. Returns the time to call it again if nothing arrives. */
int64_t node_socket_run(struct node_socket *socket, int64_t awake_time);

void node_socket_close(struct node_socket *socket);

#endif
