#include "van/zmq/receive.h"

#include "van/zmq/accepted.h"
#include "van/zmq/link.h"
#include "van/zmq/progress.h"
#include "van/zmq/source.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A channel's share of one poll. */
#define MAX_MESSAGES 64
#define MAX_BYTES (256 * KIB)

#define LARGE_BODY (32 * KIB)
#define MAX_HELD_BODY_AGE 1024      /* in large bodies */
#define THREAD_HEAP_SIZE (64 * MIB) /* glibc also aligns each such heap to this size */

enum { BATCH, BODY, CONTENT_PARTS };

/* Returns a part's bytes at an aligned address, or NULL if there is no memory. ZeroMQ leaves a
 * small part at any offset in its read buffer, so it may need a copy. */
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

/* Returns 0, or the cause for breaking the link. An empty batch is the marker that a stopping
 * peer sends. */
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

/* Accepts only a routing id that the ROUTER made up. An id that the peer chose could pass to
 * another connection, which would then get this link's frames. */
static bool learn_route(struct zeromq_link *link, zmq_msg_t *route) {
  const unsigned char *bytes = zmq_msg_data(route);
  if (zmq_msg_size(route) != sizeof link->route || bytes[0] != 0)
    return false;
  memcpy(link->route, bytes, sizeof link->route);
  link->has_route = true;
  return true;
}

/* A link that broke while sending still delivers the frames that had arrived. A link that has
 * dropped a message delivers nothing more. */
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

/* ZeroMQ allocates memory for every body. malloc returns the top of its heap to the kernel
 * whenever a few bodies are freed, so each new body would cause page faults. Holding the body
 * with the highest address keeps the pages below it. The held body is replaced from time to
 * time, so that the heap can shrink after a burst. It is also replaced if it lies outside the heap
 * that is in use. That is so for the first bodies, which malloc maps one by one. */
static void hold_body(struct zeromq_endpoint *endpoint, zmq_msg_t *body) {
  uintptr_t address = (uintptr_t)zmq_msg_data(body);
  uintptr_t held = (uintptr_t)zmq_msg_data(&endpoint->held_body);
  if (zmq_msg_size(&endpoint->held_body) == 0 || ++endpoint->held_body_age > MAX_HELD_BODY_AGE ||
      address > held || address / THREAD_HEAP_SIZE != held / THREAD_HEAP_SIZE) {
    zmq_msg_move(&endpoint->held_body, body);
    endpoint->held_body_age = 0;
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
      hold_body(channel->endpoint, &parts[count - 1]);
    zeromq_close_parts(parts, count);
    bytes += size;
  }
  return true;
}
