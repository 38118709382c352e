/* Receives frames over tcp: many small frames in one read, and large bodies directly into their
 * landings. */
#include "van/tcp/tcp.h"

#include <errno.h>

/* Body bytes that are read together with a head must be copied to their landing. So after a
 * large body, a link reads only a little ahead. It reads further ahead each time a read fills
 * its buffer. */
#define LARGE_BODY (16 * KIB)
#define SMALL_READ_AHEAD ((size_t)512)
#define READ_AHEAD_GROWTH 4

/* A link's share of one poll. */
#define MAX_READS 8
#define MAX_BYTES (256 * KIB)

static bool in_body(const struct tcp_inbox *in) {
  return in->frame.body_size > 0;
}

static size_t buffered(const struct tcp_inbox *in) {
  return in->end > in->start ? in->end - in->start : 0;
}

static bool open_landing(struct tcp_link *link) {
  struct tcp_inbox *in = &link->in;
  if (!link->endpoint->sink->place(link->owner, &in->frame, in->placed, false, &in->landing)) {
    tcp_fail(link, ENOBUFS);
    return false;
  }
  in->missing = in->landing.span.size;
  in->placed += in->missing;
  return link->state == TCP_LINK_OPEN;
}

static char *landing_cursor(const struct tcp_inbox *in) {
  return in->landing.span.address + in->landing.span.size - in->missing;
}

static void fill_landing(struct tcp_link *link, size_t size) {
  struct tcp_inbox *in = &link->in;
  in->missing -= size;
  if (in->missing > 0)
    return;
  if (in->placed == in->frame.body_size)
    in->frame.body_size = 0;
  link->endpoint->sink->landed(link->owner, &in->landing);
}

/* Starts on a body of which the block holds only a part, by copying that part. */
static void begin_body(struct tcp_link *link, const struct van_frame *frame) {
  struct tcp_inbox *in = &link->in;
  in->frame = *frame;
  in->placed = 0;
  while (in->start < in->end && link->state == TCP_LINK_OPEN && open_landing(link)) {
    size_t size = min_size(in->missing, in->end - in->start);
    memcpy(landing_cursor(in), in->block->bytes + in->start, size);
    in->start += size;
    fill_landing(link, size);
  }
}

/* Delivers what the block holds, up to a partial head or body. */
static void deliver_frames(struct tcp_link *link) {
  struct tcp_inbox *in = &link->in;
  while (in->start < in->end && link->state == TCP_LINK_OPEN) {
    const char *prefix = in->block->bytes + in->start;
    struct van_frame frame;
    if (buffered(in) < FRAMING_PREFIX && framing_may_begin(*prefix))
      return;
    if (UNLIKELY(buffered(in) < FRAMING_PREFIX || !framing_read(prefix, &frame))) {
      tcp_fail(link, SOCKETS_GARBAGE);
      return;
    }
    if (buffered(in) < FRAMING_PREFIX + frame.head_size)
      return;
    in->start += FRAMING_PREFIX + frame.head_size;
    if (frame.body_size >= LARGE_BODY)
      in->read_ahead = SMALL_READ_AHEAD;
    if (buffered(in) < frame.body_size) {
      begin_body(link, &frame);
      return;
    }
    const char *body = frame.body_size > 0 ? in->block->bytes + in->start : NULL;
    in->start += round_up(frame.body_size, FRAMING_ALIGNMENT);
    link->endpoint->sink->frame(link->owner, &frame, body, false);
  }
}

/* Moves a partial head to the front of the block, and returns how much to read after it. */
static size_t prepare_block(struct tcp_inbox *in) {
  size_t shift = round_down(min_size(in->start, in->end), FRAMING_ALIGNMENT);
  if (shift > 0 && buffered(in) > 0)
    memmove(in->block->bytes, in->block->bytes + shift, in->end - shift);
  in->start -= shift;
  in->end -= shift;
  size_t goal = in->end;
  struct van_frame frame;
  if (buffered(in) >= FRAMING_PREFIX && framing_read(in->block->bytes + in->start, &frame))
    goal = in->start + FRAMING_PREFIX + frame.head_size;
  return min_size(goal + in->read_ahead, TCP_BLOCK_SIZE) - in->end;
}

/* read_frames and read_body return what `recv` returns. They set `*asked` to the number of bytes
 * that they had room for. */
static ssize_t read_frames(struct tcp_link *link, size_t *asked) {
  struct tcp_inbox *in = &link->in;
  *asked = prepare_block(in);
  ssize_t size = recv(link->fd, in->block->bytes + in->end, *asked, 0);
  if (size <= 0)
    return size;
  in->end += (size_t)size;
  if ((size_t)size == *asked)
    in->read_ahead = min_size(in->read_ahead * READ_AHEAD_GROWTH, TCP_BLOCK_SIZE);
  deliver_frames(link);
  return size;
}

/* Once the last landing of a body is placed, its head is no longer needed. The bytes after the
 * body are then read in the same call, and overwrite that head. */
static ssize_t read_body(struct tcp_link *link, size_t *asked) {
  struct tcp_inbox *in = &link->in;
  size_t skew = in->frame.body_size % FRAMING_ALIGNMENT;
  size_t beyond = in->placed == in->frame.body_size ? in->read_ahead : 0;
  struct iovec parts[] = {{landing_cursor(in), in->missing},
                          {in->block->bytes + skew, min_size(beyond, TCP_BLOCK_SIZE - skew)}};
  struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
  *asked = parts[0].iov_len + parts[1].iov_len;
  ssize_t size = recvmsg(link->fd, &message, 0);
  if (size <= 0)
    return size;
  size_t landed = min_size((size_t)size, in->missing);
  fill_landing(link, landed);
  if (!in_body(in)) {
    in->start = round_up(skew, FRAMING_ALIGNMENT);
    in->end = skew + (size_t)size - landed;
    deliver_frames(link);
  }
  return size;
}

static void end_of_stream(struct tcp_link *link, int cause) {
  if (link->error)
    cause = link->error;
  tcp_fail(link, cause == EPIPE ? SOCKETS_CLOSED : cause);
}

static bool read_share(struct tcp_link *link) {
  struct tcp_inbox *in = &link->in;
  size_t total = 0;
  for (int reads = 0; reads < MAX_READS && total < MAX_BYTES; reads++) {
    if (in_body(in) && in->missing == 0 && !open_landing(link))
      return true;
    size_t asked;
    ssize_t size = in_body(in) ? read_body(link, &asked) : read_frames(link, &asked);
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
      return total > 0;
    if (size <= 0) {
      end_of_stream(link, size == 0 ? SOCKETS_CLOSED : errno);
      return true;
    }
    /* A short read has emptied the socket, and asking again would only delay the answer. */
    if ((size_t)size < asked || link->state != TCP_LINK_OPEN)
      return true;
    total += (size_t)size;
  }
  return true;
}

bool tcp_receive(struct tcp_link *link) {
  struct tcp_inbox *in = &link->in;
  if (!in->block)
    in->block = tcp_take_block(link->endpoint);
  if (UNLIKELY(!in->block)) {
    tcp_fail(link, ENOMEM);
    return true;
  }
  bool worked = read_share(link);
  if (!in_body(in) && buffered(in) == 0)
    tcp_return_block(link->endpoint, &in->block);
  return worked;
}
