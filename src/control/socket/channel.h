/* One TCP connection between the scheduler and a node, which carries encrypted frames. Each end
 * first sends a greeting. Then the node proves that it holds the job's token, and after that the
 * scheduler does. Only one thread at a time may use a channel. Only channel_await blocks. */
#ifndef PSLITE_CONTROL_SOCKET_CHANNEL_H
#define PSLITE_CONTROL_SOCKET_CHANNEL_H

#include "control/protocol/codec.h"
#include "control/socket/security.h"
#include "net/net.h"

/* How long a new connection may take to finish its greeting and to be admitted. */
#define GREETING_TIME (10 * SECOND)

enum frame_kind {
  FRAME_PROOF = 1, /* has no body; being able to encrypt it is the proof */
  FRAME_REFUSAL,   /* only a header, in answer to a wrong proof */
  FRAME_MESSAGE,
  /* The remaining kinds belong to session.h. */
  FRAME_BEGIN,
  FRAME_RESUME,
  FRAME_UNKNOWN_SESSION,
  FRAME_RECEIPT,
  FRAME_OTHER_HOSTS
};

struct greeting {
  char signature[8];
  uint32_t is_scheduler;
  uint32_t has_token;
  uint64_t launch_id;
  uint8_t public_key[SECURITY_KEY_SIZE];
};

struct frame_header {
  uint32_t size; /* of the body, without the authentication tag */
  uint32_t kind;
};

/* A received frame. Its bytes are valid until the channel is read again or closed. */
struct channel_frame {
  uint32_t kind;
  const uint8_t *bytes;
  size_t size;
};

enum channel_state { CHANNEL_CLOSED, CHANNEL_GREETING, CHANNEL_PROVING, CHANNEL_OPEN };

/* A zeroed channel is closed. */
struct channel {
  enum channel_state state;
  int descriptor;
  int error; /* the errno with which it ended, or 0 */
  const struct security *security;
  struct greeting ours, theirs;
  struct secrets secrets;

  struct frame_header header;
  bool has_header;
  size_t arrived; /* bytes received of the greeting, the header or the body */
  uint8_t *input;
  size_t input_capacity;

  uint8_t *output;
  size_t output_capacity, output_size, output_sent;
};

enum channel_event {
  CHANNEL_IDLE,    /* nothing more has arrived */
  CHANNEL_GREETED, /* `theirs` has arrived; a node sends its proof on the next read */
  CHANNEL_OPENED,
  CHANNEL_FRAME,
  /* After each of these, close the channel. */
  CHANNEL_ENDED,
  CHANNEL_FOREIGN, /* the other end doesn't speak this protocol */
  CHANNEL_REFUSED  /* the two ends don't hold the same token */
};

/* Limits the size of a socket's TCP segments; a listener's connections inherit the limit. Small
 * segments pass a switch whose MTU is below the hosts'. The job can then start, and when a data
 * link falls silent, the message can point to the MTU. */
void channel_limit_segments(int descriptor);

/* Both return 0, or return an errno and leave the channel closed. */
int channel_connect(struct channel *channel, const struct security *security, const char *host,
                    int port);
int channel_accept(struct channel *channel, const struct security *security, int listener,
                   uint64_t launch_id);

void channel_close(struct channel *channel);

/* Reads until something happens. It sets `frame` only when it returns CHANNEL_FRAME. */
enum channel_event channel_read(struct channel *channel, struct channel_frame *frame);

/* Queues a frame. If there is no memory for it, the next read reports that the channel has
 * ended. */
void channel_write(struct channel *channel, enum frame_kind kind, const void *bytes, size_t size);

/* Sends as much as the socket accepts, and returns whether that was everything. An error is
 * reported by the next channel_read. */
bool channel_flush(struct channel *channel);

/* Returns the events for which to poll the descriptor. */
short channel_poll_events(const struct channel *channel);

/* Blocks until there may be something to read or to flush, or until `deadline`. */
void channel_await(const struct channel *channel, int64_t deadline);

/* Writes why a node got CHANNEL_REFUSED, and how to fix that. */
void channel_explain_refusal(const struct channel *channel, const struct settings *settings,
                             struct error *error);

#endif
