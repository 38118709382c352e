#include "control/socket/channel.h"

#include "base/forking.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The last character is the version of the frame format. */
#define SIGNATURE "pslite/1"
/* A buffer larger than this is freed after use. */
#define KEPT_SIZE (16 * KIB)
/* A segment of this size, with its headers, fits the smallest MTU that IPv6 allows. */
#define SEGMENT_SIZE 1200

/* Shuts the socket down, so that the next read reports the end with the errno `number`. */
static void abort_channel(struct channel *channel, int number) {
  if (!channel->error)
    channel->error = number;
  channel->output_sent = channel->output_size = 0;
  (void)shutdown(channel->descriptor, SHUT_RDWR);
}

static uint8_t *reserve(struct channel *channel, size_t size) {
  size_t needed = channel->output_size + size;
  if (needed > channel->output_capacity) {
    uint8_t *output = realloc(channel->output, needed + KIB);
    if (!output) {
      abort_channel(channel, ENOMEM);
      return NULL;
    }
    channel->output = output;
    channel->output_capacity = needed + KIB;
  }
  channel->output_size = needed;
  return channel->output + needed - size;
}

static void write_plain(struct channel *channel, const void *bytes, size_t size) {
  uint8_t *room = reserve(channel, size);
  if (room)
    memcpy(room, bytes, size);
}

static void greet(struct channel *channel, const struct security *security, int descriptor,
                  struct greeting ours) {
  *channel = (struct channel){
      .state = CHANNEL_GREETING, .descriptor = descriptor, .security = security, .ours = ours};
  (void)setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  secrets_init(&channel->secrets);
  memcpy(channel->ours.signature, SIGNATURE, sizeof ours.signature);
  memcpy(channel->ours.public_key, channel->secrets.public_key, sizeof ours.public_key);
  channel->ours.has_token = security->has_token;
  write_plain(channel, &channel->ours, sizeof channel->ours);
}

void channel_limit_segments(int descriptor) {
  (void)setsockopt(descriptor, IPPROTO_TCP, TCP_MAXSEG, &(int){SEGMENT_SIZE}, sizeof(int));
}

int channel_connect(struct channel *channel, const struct security *security, const char *host,
                    int port) {
  struct sockaddr_storage address;
  socklen_t size = 0;
  if (!net_parse(net_join(host, port).text, &address, &size))
    return EINVAL;
  int descriptor = forking_socket(address.ss_family, SOCK_STREAM | SOCK_NONBLOCK);
  if (descriptor < 0)
    return errno;
  channel_limit_segments(descriptor);
  if (connect(descriptor, (struct sockaddr *)&address, size) != 0 && errno != EINPROGRESS) {
    int number = errno;
    close(descriptor);
    return number;
  }
  greet(channel, security, descriptor, (struct greeting){0});
  return 0;
}

int channel_accept(struct channel *channel, const struct security *security, int listener,
                   uint64_t launch_id) {
  int descriptor = forking_accept(listener, NULL, NULL, SOCK_NONBLOCK);
  if (descriptor < 0)
    return errno;
  greet(channel, security, descriptor,
        (struct greeting){.is_scheduler = true, .launch_id = launch_id});
  return 0;
}

void channel_close(struct channel *channel) {
  if (channel->state != CHANNEL_CLOSED)
    close(channel->descriptor);
  free(channel->input);
  free(channel->output);
  explicit_bzero(channel, sizeof *channel);
}

/* ---- Writing ---- */

void channel_write(struct channel *channel, enum frame_kind kind, const void *bytes, size_t size) {
  struct frame_header header = {(uint32_t)size, kind};
  uint8_t *room = reserve(channel, sizeof header + size + SECURITY_TAG_SIZE);
  if (!room)
    return;
  memcpy(room, &header, sizeof header);
  cipher_seal(&channel->secrets.out, room + sizeof header, &header, sizeof header, bytes, size);
}

bool channel_flush(struct channel *channel) {
  while (channel->output_sent < channel->output_size) {
    ssize_t sent = send(channel->descriptor, channel->output + channel->output_sent,
                        channel->output_size - channel->output_sent, MSG_NOSIGNAL);
    if (sent >= 0)
      channel->output_sent += (size_t)sent;
    else if (errno == EAGAIN)
      return false;
    else if (errno != EINTR)
      abort_channel(channel, errno);
  }
  channel->output_sent = channel->output_size = 0;
  if (channel->output_capacity > KEPT_SIZE) {
    free(channel->output);
    channel->output = NULL;
    channel->output_capacity = 0;
  }
  return true;
}

short channel_poll_events(const struct channel *channel) {
  return channel->output_size ? POLLIN | POLLOUT : POLLIN;
}

void channel_await(const struct channel *channel, int64_t deadline) {
  struct pollfd item = {.fd = channel->descriptor, .events = channel_poll_events(channel)};
  int64_t rest = clock_earlier(deadline - clock_now(), SECOND);
  (void)poll(&item, 1, rest > 0 ? (int)(rest / MILLISECOND) + 1 : 0);
}

/* ---- Reading ---- */

/* Reads into `bytes`, and returns CHANNEL_FRAME once all `size` bytes have arrived. */
static enum channel_event fill(struct channel *channel, void *bytes, size_t size) {
  while (channel->arrived < size) {
    ssize_t count =
        recv(channel->descriptor, (char *)bytes + channel->arrived, size - channel->arrived, 0);
    if (count > 0) {
      channel->arrived += (size_t)count;
    } else if (count < 0 && errno == EAGAIN) {
      return CHANNEL_IDLE;
    } else if (count == 0 || errno != EINTR) {
      channel->error = channel->error || count == 0 ? channel->error : errno;
      return CHANNEL_ENDED;
    }
  }
  channel->arrived = 0;
  return CHANNEL_FRAME;
}

/* TCP can connect a socket to itself. A node then reads its own greeting, which is why the two ends
 * must differ in `is_scheduler`. */
static enum channel_event read_greeting(struct channel *channel) {
  struct greeting *theirs = &channel->theirs;
  enum channel_event event = fill(channel, theirs, sizeof *theirs);
  size_t known = event == CHANNEL_FRAME ? sizeof *theirs : channel->arrived;
  if (memcmp(theirs->signature, SIGNATURE, min_size(known, sizeof theirs->signature)) != 0)
    return CHANNEL_FOREIGN;
  if (event != CHANNEL_FRAME)
    return event;
  bool is_scheduler = channel->ours.is_scheduler;
  const struct greeting both[] = {is_scheduler ? *theirs : channel->ours,
                                  is_scheduler ? channel->ours : *theirs};
  if (theirs->is_scheduler == is_scheduler ||
      !secrets_agree(&channel->secrets, channel->security, is_scheduler, theirs->public_key, both,
                     sizeof both))
    return CHANNEL_FOREIGN;
  channel->state = CHANNEL_PROVING;
  return CHANNEL_GREETED;
}

/* Until the other end has proved that it holds the token, it cannot make this end allocate more
 * than a few bytes. */
static size_t largest_frame(const struct channel *channel) {
  if (channel->state != CHANNEL_OPEN)
    return 0;
  return channel->ours.is_scheduler ? MAX_SIZE_TO_SCHEDULER : MAX_SIZE_TO_NODE;
}

static enum channel_event read_header(struct channel *channel) {
  struct frame_header *header = &channel->header;
  if (channel->input_capacity > KEPT_SIZE) {
    free(channel->input);
    channel->input = NULL;
    channel->input_capacity = 0;
  }
  enum channel_event event = fill(channel, header, sizeof *header);
  if (event != CHANNEL_FRAME)
    return event;
  if (header->kind == FRAME_REFUSAL)
    return CHANNEL_REFUSED;
  if (header->size > largest_frame(channel))
    return CHANNEL_FOREIGN;
  size_t needed = max_size((size_t)header->size + SECURITY_TAG_SIZE, CACHE_LINE);
  uint8_t *input =
      needed > channel->input_capacity ? realloc(channel->input, needed) : channel->input;
  if (!input) {
    channel->error = ENOMEM;
    return CHANNEL_ENDED;
  }
  channel->input = input;
  channel->input_capacity = max_size(channel->input_capacity, needed);
  channel->has_header = true;
  return CHANNEL_FRAME;
}

/* Returns CHANNEL_REFUSED for a frame that cannot be decrypted. */
static enum channel_event read_frame(struct channel *channel, struct channel_frame *frame) {
  const struct frame_header *header = &channel->header;
  enum channel_event event = channel->has_header ? CHANNEL_FRAME : read_header(channel);
  if (event == CHANNEL_FRAME)
    event = fill(channel, channel->input, (size_t)header->size + SECURITY_TAG_SIZE);
  if (event != CHANNEL_FRAME)
    return event;
  channel->has_header = false;
  if (!cipher_open(&channel->secrets.in, channel->input, header, sizeof *header, header->size))
    return CHANNEL_REFUSED;
  *frame = (struct channel_frame){header->kind, channel->input, header->size};
  return CHANNEL_FRAME;
}

/* The node sends its proof first. If the scheduler encrypted anything for an unknown peer, that
 * peer could test guessed tokens against it offline. */
static enum channel_event read_proof(struct channel *channel) {
  bool is_scheduler = channel->ours.is_scheduler;
  if (!is_scheduler && !channel->secrets.out.count)
    channel_write(channel, FRAME_PROOF, NULL, 0);
  struct channel_frame proof;
  enum channel_event event = read_frame(channel, &proof);
  if (event == CHANNEL_REFUSED && is_scheduler)
    write_plain(channel, &(struct frame_header){.kind = FRAME_REFUSAL}, sizeof channel->header);
  if (event != CHANNEL_FRAME)
    return event;
  if (is_scheduler)
    channel_write(channel, FRAME_PROOF, NULL, 0);
  channel->state = CHANNEL_OPEN;
  return CHANNEL_OPENED;
}

enum channel_event channel_read(struct channel *channel, struct channel_frame *frame) {
  if (channel->state == CHANNEL_GREETING)
    return read_greeting(channel);
  if (channel->state == CHANNEL_PROVING)
    return read_proof(channel);
  enum channel_event event = read_frame(channel, frame);
  return event == CHANNEL_REFUSED ? CHANNEL_FOREIGN : event;
}

void channel_explain_refusal(const struct channel *channel, const struct settings *settings,
                             struct error *error) {
  if (!channel->ours.has_token)
    error_set(error, "the job needs a token, but PSLITE_ALLOW_ANYONE is set here.\n"
                     "  Unset it, and use the job's token.");
  else if (!channel->theirs.has_token)
    error_set(error, "the job is open to anyone, and has no token.\n"
                     "  To take part in such a job, set PSLITE_ALLOW_ANYONE=1 and give no token.");
  else if (settings->token_file[0])
    error_set(
        error,
        "its token is not the job's.\n"
        "  This host's token is in %s. Replace that file with a copy of the scheduler's, which "
        "is ~/.pslite-token on its host by default, and keep its mode 600. Or give every node "
        "the same PSLITE_TOKEN or PSLITE_TOKEN_FILE.",
        settings->token_file);
  else
    error_set(error, "its token is not the job's, so it may be left over from another job.\n"
                     "  Give every node the same PSLITE_TOKEN or PSLITE_TOKEN_FILE.");
}
