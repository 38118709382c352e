/* One TCP connection between the scheduler and a node, which carries sealed frames. Each end first
 * sends a greeting. The node then proves that it holds the token, and after it the scheduler. For
 * one thread at a time; no call blocks. */
#ifndef PSLITE_CONTROL_SOCKET_CHANNEL_H
#define PSLITE_CONTROL_SOCKET_CHANNEL_H

#include "control/protocol/codec.h"
#include "control/socket/security.h"
#include "net/net.h"

/* How long a connection may take to become a node's. */
#define GREETING_TIME (10 * SECOND)

enum frame_kind {
  FRAME_PROOF = 1, /* empty */
  FRAME_REFUSAL,   /* only a header, in answer to a proof that was false */
  FRAME_MESSAGE,
  /* These are the session's. */
  FRAME_BEGIN,
  FRAME_RESUME,
  FRAME_UNKNOWN_SESSION,
  FRAME_RECEIPT
};

struct greeting {
  char signature[8];
  uint32_t is_scheduler;
  uint32_t has_token;
  uint64_t launch_id;
  uint8_t public_key[SECURITY_KEY_SIZE];
};

struct frame_header {
  uint32_t size; /* of what follows, without the tag */
  uint32_t kind;
};

/* A frame that has come. It lasts until the channel is read again, or closed. */
struct channel_frame {
  uint32_t kind;
  const uint8_t *bytes;
  size_t size;
};

enum channel_state { CHANNEL_CLOSED, CHANNEL_GREETING, CHANNEL_PROVING, CHANNEL_OPEN };

/* Zero is a closed channel. */
struct channel {
  enum channel_state state;
  int descriptor;
  int error; /* the errno with which it ended, or 0 */
  const struct security *security;
  struct greeting ours, theirs;
  struct secrets secrets;

  struct frame_header header;
  bool has_header;
  size_t arrived; /* of the greeting, the header or the rest of the frame */
  uint8_t *input;
  size_t input_capacity;

  uint8_t *output;
  size_t output_capacity, output_size, output_sent;
};

enum channel_event {
  CHANNEL_IDLE,    /* nothing more has come */
  CHANNEL_GREETED, /* `theirs` has come; a node that reads on sends its proof */
  CHANNEL_OPENED,
  CHANNEL_FRAME,
  /* After each of these, close the channel. */
  CHANNEL_ENDED,
  CHANNEL_FOREIGN, /* the other end doesn't speak this protocol */
  CHANNEL_REFUSED  /* the two ends don't hold the same token */
};

/* For a listener, whose connections inherit it. Small packets pass a switch whose MTU is below the
 * hosts', so the job starts, and a data link that then falls silent can name the MTU. */
void channel_limit_segments(int descriptor);

/* Both leave the channel closed and return an errno when they fail, and otherwise 0. */
int channel_connect(struct channel *channel, const struct security *security, const char *host,
                    int port);
int channel_accept(struct channel *channel, const struct security *security, int listener,
                   uint64_t launch_id);

void channel_close(struct channel *channel);

/* Fills `frame` with CHANNEL_FRAME. */
enum channel_event channel_read(struct channel *channel, struct channel_frame *frame);

/* Queues a frame. Without memory for it, the channel ends. */
void channel_write(struct channel *channel, enum frame_kind kind, const void *bytes, size_t size);

/* Sends what the socket takes, and returns whether that was all. An error is left for channel_read.
 */
bool channel_flush(struct channel *channel);

/* What to poll the descriptor for. */
short channel_poll_events(const struct channel *channel);

/* Blocks until there may be something to read or to flush, or until `deadline`. */
void channel_await(const struct channel *channel, int64_t deadline);

/* After CHANNEL_REFUSED on a node: sets this thread's message to the cause and the fix. */
void channel_explain_refusal(const struct channel *channel, const struct settings *settings,
                             struct error *error);

#endif
