#include "van/verbs/inbox.h"

#include "van/verbs/link.h"

#include <stdlib.h>
#include <string.h>

/* In one turn a link delivers TURN frames. A landing costs the sink more, and counts as
 * LANDING_COST frames. */
#define TURN 64
#define LANDING_COST 16

/* Moves the unread frames to the front, and grows so that doing so stays rare. */
static bool make_room(struct rdma_inbox *inbox, size_t size) {
  if (inbox->delivered > 0) {
    inbox->size -= inbox->delivered;
    inbox->placing -= inbox->delivered;
    memmove(inbox->bytes, inbox->bytes + inbox->delivered, inbox->size);
    inbox->delivered = 0;
  }
  size_t needed = 2 * (inbox->size + size);
  if (needed <= inbox->capacity)
    return true;
  size_t capacity = max_size(max_size(needed, 2 * inbox->capacity), 4 * KIB);
  char *bytes = realloc(inbox->bytes, capacity);
  if (!bytes)
    return false;
  inbox->bytes = bytes;
  inbox->capacity = capacity;
  return true;
}

/* The size of the frame that `bytes` begins with, or 0 if it is malformed. */
static size_t check_frame(const struct rdma_link *link, const char *bytes, size_t size) {
  if (size < sizeof(struct rdma_record))
    return 0;
  struct van_frame frame = rdma_frame_at(bytes);
  bool valid = frame.head_size % 8 == 0 && frame.head_size <= link->base.max_head &&
               frame.body_size <= VAN_MAX_BODY && rdma_frame_size(&frame) <= size;
  return valid ? rdma_frame_size(&frame) : 0;
}

void rdma_inbox_add(struct rdma_link *link, const char *message, size_t size) {
  struct rdma_inbox *inbox = &link->inbox;
  if (UNLIKELY(size == 0)) {
    rdma_link_fail(link, "the peer sent an empty message");
    return;
  }
  if (inbox->size + size > inbox->capacity && !make_room(inbox, size)) {
    rdma_link_fail_here(link, "no memory for %zu unread frames", inbox->frame_count);
    return;
  }
  memcpy(inbox->bytes + inbox->size, message, size);
  /* A keepalive may wait behind a body for a long time, because the body's READ may wait behind
   * sends to a peer that is in a callback. This flag tells the transport that the peer is alive. */
  link->base.heard = true;
  rdma_link_make_ready(link);
  for (size_t end = inbox->size + size; inbox->size < end; inbox->frame_count++) {
    size_t frame_size = check_frame(link, inbox->bytes + inbox->size, end - inbox->size);
    if (UNLIKELY(frame_size == 0)) {
      rdma_link_fail(link, "the peer sent a malformed frame in a message of %zu bytes", size);
      return;
    }
    if (UNLIKELY(inbox->frame_count == VAN_MAX_UNREAD)) {
      rdma_link_fail(link, "the peer sent more than %d frames ahead", VAN_MAX_UNREAD);
      return;
    }
    inbox->size += frame_size;
  }
}

/* The frame's bytes stay where they are until the next message is added. */
static void pop_frame(struct rdma_inbox *inbox, const struct van_frame *frame) {
  inbox->delivered += rdma_frame_size(frame);
  inbox->placing = max_size(inbox->placing, inbox->delivered);
  if (--inbox->frame_count == 0)
    inbox->size = inbox->delivered = inbox->placing = 0;
}

bool rdma_inbox_deliver(struct rdma_link *link) {
  struct rdma_endpoint *endpoint = link->endpoint;
  struct rdma_inbox *inbox = &link->inbox;
  for (int turn = TURN; inbox->frame_count > 0 && link->state == LINK_OPEN;) {
    struct van_frame frame = rdma_frame_at(inbox->bytes + inbox->delivered);
    if (frame.body_size > 0 && inbox->closed == inbox->filled)
      return false;
    if (turn <= 0)
      return true;
    endpoint->retry_places = true;
    if (frame.body_size == 0) {
      pop_frame(inbox, &frame);
      endpoint->sink->frame(link->owner, &frame, NULL, false);
      turn--;
    } else {
      const struct rdma_fetch *fetch = &inbox->fetches[inbox->closed++ % VAN_MAX_LANDINGS];
      if (fetch->ends_frame)
        pop_frame(inbox, &frame);
      endpoint->sink->landed(link->owner, &fetch->landing);
      turn -= LANDING_COST;
    }
  }
  return false;
}
