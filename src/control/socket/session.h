/* The messages between the scheduler and one node, which outlast the connections that carry them.
 * Each end keeps what it has sent until the other's receipt counts it. After a connection is reset
 * the node makes another, and both send again what the other lacks. For the control thread only. */
#ifndef PSLITE_CONTROL_SOCKET_SESSION_H
#define PSLITE_CONTROL_SOCKET_SESSION_H

#include "control/socket/channel.h"

/* How long the scheduler waits for a session's next connection, and a node while the port refuses
 * it, on the waking clock. A killed node is known to be lost only after this. */
#define RECONNECT_TIME (1250 * MILLISECOND)

/* A node sends a receipt this often even if nothing has come, since a reset that has reached only
 * the scheduler shows when the node next sends. */
#define RECEIPT_INTERVAL (400 * MILLISECOND)

/* The scheduler answers a member's bytes with a receipt this often. A node that has had no byte for
 * SILENCE_TIME tries another connection, since a firewall may be dropping this one's packets. */
#define ANSWER_INTERVAL SECOND
#define SILENCE_TIME (3 * SECOND)

#define SESSION_ID_SIZE 16

/* The body of every frame of the session's own. */
struct receipt {
  uint8_t session[SESSION_ID_SIZE];
  uint64_t received; /* messages, from the session's beginning */
};

struct session {
  struct receipt ours;
  uint64_t confirmed;      /* how many of our messages the other end is known to have */
  struct list unconfirmed; /* sent after those */
  struct list unsent;
  size_t unconfirmed_bytes; /* that we have received since our last receipt */
};

void session_init(struct session *session);
void session_clear(struct session *session);

/* Takes over the packet. */
void session_queue(struct session *session, struct packet *packet);

/* Sends what the channel takes. */
void session_flush(struct session *session, struct channel *channel);

void session_send_receipt(struct session *session, struct channel *channel, enum frame_kind kind);

/* Counts a message that has come. */
void session_count(struct session *session, struct channel *channel, size_t size);

/* False if the frame has no receipt. */
bool session_read_receipt(const struct channel_frame *frame, struct receipt *receipt);

/* Drops what the other end has. False if it claims more than was sent. */
bool session_confirm(struct session *session, const struct receipt *theirs);

/* As session_confirm, on a new connection: the rest will be sent again. */
bool session_rewind(struct session *session, const struct receipt *theirs);

#endif
