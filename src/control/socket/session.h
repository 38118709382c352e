/* A session is the sequence of messages between the scheduler and one node. It continues across the
 * connections that carry it. Each end keeps the messages that it has sent until a receipt from the
 * other end confirms them. After a connection is reset the node makes another, and each end sends
 * again what the other has not received. Only the control thread may call. */
#ifndef PSLITE_CONTROL_SOCKET_SESSION_H
#define PSLITE_CONTROL_SOCKET_SESSION_H

#include "control/socket/channel.h"

/* How long, in awake time, the scheduler waits for a session's next connection, and how long a node
 * keeps trying while the port refuses it. A killed node counts as lost only after this time. */
#define RECONNECT_TIME (1250 * MILLISECOND)

/* A node sends a receipt this often, even if nothing has arrived. A reset that reached only the
 * scheduler is noticed when the node next sends something. */
#define RECEIPT_INTERVAL (400 * MILLISECOND)

/* While a member sends anything, the scheduler sends it a receipt every ANSWER_INTERVAL. A node
 * that has received nothing for SILENCE_TIME tries a second connection, because a firewall may be
 * dropping the packets of the first. */
#define ANSWER_INTERVAL SECOND
#define SILENCE_TIME (3 * SECOND)

#define SESSION_ID_SIZE 16

/* The body of FRAME_BEGIN, FRAME_RESUME and FRAME_RECEIPT. */
struct receipt {
  uint8_t session[SESSION_ID_SIZE];
  uint64_t received; /* how many messages have arrived since the session began */
};

/* The body of FRAME_OTHER_HOSTS. A scheduler with several rails tells each member its addresses on
 * them, so that the member can resume its session when a rail fails. Unused entries are "". */
struct other_hosts {
  char hosts[MAX_NAMED_INTERFACES][HOST_CAPACITY];
};

struct session {
  struct receipt ours;
  uint64_t confirmed;      /* how many of our messages the other end is known to have */
  struct list unconfirmed; /* the packets that were sent after those */
  struct list unsent;
  size_t unconfirmed_bytes; /* received since this end last sent a receipt */
};

void session_init(struct session *session);
void session_clear(struct session *session);

/* Queues a packet, and takes it over. */
void session_queue(struct session *session, struct packet *packet);

/* Sends as many queued packets as the channel accepts. */
void session_flush(struct session *session, struct channel *channel);

void session_send_receipt(struct session *session, struct channel *channel, enum frame_kind kind);

/* Counts a received message of `size` bytes, and sends a receipt if much is unconfirmed. */
void session_count(struct session *session, struct channel *channel, size_t size);

/* Returns false if the frame's body is not a receipt. */
bool session_read_receipt(const struct channel_frame *frame, struct receipt *receipt);

/* Frees the packets that a receipt confirms. Returns false if it confirms more than was sent. */
bool session_confirm(struct session *session, const struct receipt *theirs);

/* As session_confirm, for a new connection. The unconfirmed packets are queued to be sent again. */
bool session_rewind(struct session *session, const struct receipt *theirs);

#endif
