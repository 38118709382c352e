/* Receiving: checking a message's frames and lending them to the sink. */
#include "van/zmq/zeromq.h"

#include <errno.h>
#include <stdlib.h>

/* A channel's share of one poll. */
#define MAX_MESSAGES 64
#define MAX_BYTES (256 * KIB)

#define LARGE_BODY (32 * KIB)
#define MAX_PLUG_AGE 1024 /* in large bodies */

enum { BATCH, BODY, CONTENT_PARTS };

/* ZeroMQ leaves a small part wherever it lay in its read buffer. NULL when out of memory. */
static const char *aligned_bytes(struct zeromq_endpoint *endpoint, zmq_msg_t *parts, int which) {
  const char *bytes = zmq_msg_data(&parts[which]);
  size_t size = zmq_msg_size(&parts[which]);
  if ((uintptr_t)bytes % FRAMING_ALIGNMENT == 0)
    return bytes;
  if (size > endpoint->aligned_capacity[which]) {
    size_t capacity = round_up(size, 8 * KIB);
    free(endpoint->aligned[which]);
    endpoint->aligned[which] = malloc(capacity);
    endpoint->aligned_capacity[which] = endpoint->aligned[which] ? capacity : 0;
  }
  return endpoint->aligned[which] ? memcpy(endpoint->aligned[which], bytes, size) : NULL;
}

/* Returns 0, or the cause for breaking the link. An empty batch is the peer's last word. */
static int deliver_frames(struct zeromq_link *link, zmq_msg_t *parts, size_t count) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  size_t left = zmq_msg_size(&parts[BATCH]);
  size_t body_size = count > BODY ? zmq_msg_size(&parts[BODY]) : 0;
  if (left == 0)
    return body_size == 0 ? 0 : SOCKETS_GARBAGE;
  const char *next = aligned_bytes(endpoint, parts, BATCH);
  const char *body = body_size > 0 ? aligned_bytes(endpoint, parts, BODY) : NULL;
  if (!next || (body_size > 0 && !body))
    return ENOMEM;
  while (left > 0) {
    struct van_frame frame;
    if (left < FRAMING_PREFIX || !framing_read(next, &frame) ||
        frame.head_size > left - FRAMING_PREFIX)
      return SOCKETS_GARBAGE;
    next += FRAMING_PREFIX + frame.head_size;
    left -= FRAMING_PREFIX + frame.head_size;
    if (frame.body_size != (left == 0 ? body_size : 0))
      return SOCKETS_GARBAGE;
    endpoint->sink->frame(link->owner, &frame, left == 0 ? body : NULL, false);
  }
  return 0;
}

/* An id of the peer's own choosing could pass to another connection, with our frames after it. */
static bool learn_route(struct zeromq_link *link, zmq_msg_t *route) {
  const unsigned char *bytes = zmq_msg_data(route);
  if (zmq_msg_size(route) != sizeof link->route || bytes[0] != 0)
    return false;
  memcpy(link->route, bytes, sizeof link->route);
  link->has_route = true;
  return true;
}

/* A link that we broke while sending still delivers what had arrived; one with a gap must not. */
static bool can_deliver(const struct zeromq_link *link) {
  return link->state == ZEROMQ_LINK_OPEN && (link->error == 0 || link->error == SOCKETS_CLOSED);
}

static void deliver_message(struct zeromq_channel *channel, zmq_msg_t *parts, size_t count) {
  struct zeromq_listener *listener = &channel->endpoint->listener;
  size_t first = channel->link ? 0 : 1;
  if (count <= first)
    return;
  struct zeromq_link *link = channel->link ? channel->link : zeromq_sender(listener, &parts[first]);
  if (link && link->state == ZEROMQ_LINK_ARRIVED) {
    zeromq_advance(link);
    link = zeromq_sender(listener, &parts[first]);
  }
  if (!link)
    return;
  link->last_received = channel->received;
  int cause = SOCKETS_GARBAGE;
  if (can_deliver(link) && count - first <= CONTENT_PARTS &&
      (first == 0 || link->has_route || learn_route(link, &parts[0])))
    cause = deliver_frames(link, parts + first, count - first);
  if (cause != 0) {
    link->error = link->error == SOCKETS_CLOSED ? cause : link->error;
    zeromq_break(link, cause);
  }
}

void zeromq_release_plug(struct zeromq_endpoint *endpoint) {
  zmq_msg_close(&endpoint->plug);
  zmq_msg_init(&endpoint->plug);
}

/* ZeroMQ allocates every body afresh, and malloc gives the top of its heap back to the kernel
 * whenever a few are freed, so each would be faulted in again. Holding on to the highest one keeps
 * the pages below it. The plug is replaced now and then, to let the heap shrink after a burst. */
static void release_body(struct zeromq_endpoint *endpoint, zmq_msg_t *body) {
  if (zmq_msg_size(&endpoint->plug) == 0 || ++endpoint->plug_age > MAX_PLUG_AGE ||
      (uintptr_t)zmq_msg_data(body) > (uintptr_t)zmq_msg_data(&endpoint->plug)) {
    zmq_msg_move(&endpoint->plug, body);
    endpoint->plug_age = 0;
  }
}

bool zeromq_serve_data(struct zeromq_source *source) {
  struct zeromq_channel *channel = CONTAINER_OF(source, struct zeromq_channel, data);
  size_t bytes = 0;
  for (int served = 0; served < MAX_MESSAGES && bytes < MAX_BYTES; served++) {
    zmq_msg_t parts[1 + CONTENT_PARTS];
    size_t count = zeromq_read(source, parts, COUNT_OF(parts));
    if (count == 0) {
      channel->emptied++;
      return served > 0;
    }
    channel->received++;
    deliver_message(channel, parts, count);
    count = min_size(count, COUNT_OF(parts));
    size_t size = zmq_msg_size(&parts[count - 1]);
    if (size >= LARGE_BODY)
      release_body(channel->endpoint, &parts[count - 1]);
    zeromq_close_parts(parts, count);
    bytes += size;
  }
  return true;
}
