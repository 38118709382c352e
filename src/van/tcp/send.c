/* Sends frames over tcp. Heads are collected in a block, and go to the kernel with their bodies
 * in one system call. */
#include "van/tcp/tcp.h"

#include "base/clock.h"

#include <errno.h>

/* A link queues at most this much. Further frames stay in the transport, where an urgent frame
 * can overtake them. */
#define QUEUE_LIMIT (256 * KIB)
#define PIECES_OF_A_FRAME 3 /* head, body, padding */
#define RETRY_INTERVAL (5 * MILLISECOND)

static void forget_sent(struct tcp_outbox *out, size_t size) {
  out->unsent -= size;
  struct iovec *piece = &out->block->pieces[out->first_piece];
  for (; size >= piece->iov_len; piece++, out->first_piece++)
    size -= piece->iov_len;
  piece->iov_base = (char *)piece->iov_base + size;
  piece->iov_len -= size;
}

static ssize_t offer_queue(const struct tcp_link *link) {
  struct msghdr message = {.msg_iov = &link->out.block->pieces[link->out.first_piece],
                           .msg_iovlen = link->out.end_piece - link->out.first_piece};
  if (message.msg_iovlen == 1)
    return send(link->fd, message.msg_iov->iov_base, message.msg_iov->iov_len, MSG_NOSIGNAL);
  return sendmsg(link->fd, &message, MSG_NOSIGNAL);
}

/* Returns false if nothing changed. */
static bool transmit(struct tcp_link *link) {
  ssize_t sent = offer_queue(link);
  if (LIKELY(sent == (ssize_t)link->out.unsent))
    tcp_discard_outbox(link);
  else if (sent >= 0)
    forget_sent(&link->out, (size_t)sent);
  else if (errno == EAGAIN || errno == EINTR)
    return false;
  else
    tcp_break(link, errno);
  return true;
}

/* A link that is out of the epoll set gets its events when it goes back in. */
static void set_congested(struct tcp_link *link, bool congested) {
  link->congested = congested;
  if (link->watched && !tcp_watch(link))
    tcp_break(link, errno);
}

/* `poll` does not run during a callback of the sink, but keepalives must still be sent then. The
 * link stays marked as congested, so that the next poll notices the new room. */
static void retry_congested(struct tcp_link *link) {
  int64_t now = clock_now();
  if (now - link->retried_at < RETRY_INTERVAL)
    return;
  link->retried_at = now;
  (void)transmit(link);
}

void tcp_flush(struct van_link *base) {
  struct tcp_link *link = tcp_link_of(base);
  if (link->out.unsent == 0)
    return;
  if (UNLIKELY(link->congested)) {
    retry_congested(link);
    return;
  }
  (void)transmit(link);
  if (UNLIKELY(link->out.unsent > 0))
    set_congested(link, true);
}

bool tcp_resume_sending(struct tcp_link *link) {
  bool moved = link->out.unsent == 0 || transmit(link);
  if (link->out.unsent == 0)
    set_congested(link, false);
  return moved;
}

static bool has_room(const struct tcp_outbox *out, size_t head_size) {
  return out->unsent < QUEUE_LIMIT && out->used + FRAMING_PREFIX + head_size <= TCP_BLOCK_SIZE &&
         out->end_piece + PIECES_OF_A_FRAME <= TCP_MAX_PIECES;
}

/* A link is full only while it is congested, so it is always `poll` that makes room again. */
void *tcp_reserve(struct van_link *base, size_t head_size) {
  struct tcp_link *link = tcp_link_of(base);
  struct tcp_outbox *out = &link->out;
  if (UNLIKELY(!has_room(out, head_size))) {
    tcp_flush(base);
    if (!has_room(out, head_size))
      return NULL;
  }
  if (UNLIKELY(link->state != TCP_LINK_OPEN || link->error))
    return NULL;
  if (!out->block)
    out->block = tcp_take_block(link->endpoint);
  if (UNLIKELY(!out->block)) {
    tcp_break(link, ENOMEM);
    return NULL;
  }
  return out->block->bytes + out->used + FRAMING_PREFIX;
}

static void queue_piece(struct tcp_outbox *out, const void *address, size_t size) {
  struct iovec *next = &out->block->pieces[out->end_piece];
  out->unsent += size;
  if (out->end_piece > 0 && (char *)next[-1].iov_base + next[-1].iov_len == address) {
    next[-1].iov_len += size;
    return;
  }
  *next = (struct iovec){.iov_base = (void *)address, .iov_len = size};
  out->end_piece++;
}

void tcp_send(struct van_link *base, size_t head_size, const struct span *body) {
  static const char padding[FRAMING_ALIGNMENT];
  struct tcp_outbox *out = &tcp_link_of(base)->out;
  char *prefix = out->block->bytes + out->used;
  framing_write(prefix, head_size, body ? body->size : 0);
  out->used += FRAMING_PREFIX + head_size;
  queue_piece(out, prefix, FRAMING_PREFIX + head_size);
  if (!body)
    return;
  queue_piece(out, body->address, body->size);
  if (body->size % FRAMING_ALIGNMENT != 0)
    queue_piece(out, padding, FRAMING_ALIGNMENT - body->size % FRAMING_ALIGNMENT);
}

bool tcp_stop(struct van_link *base) {
  struct tcp_link *link = tcp_link_of(base);
  if (link->state == TCP_LINK_ENDED)
    return true;
  if (link->congested)
    (void)tcp_resume_sending(link);
  tcp_set_state(link, TCP_LINK_ENDED);
  return true;
}
