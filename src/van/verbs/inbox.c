/* What a link has received: checking frames, fetching their bodies, and delivering them in order.
 */
#include "van/verbs/rdma.h"

#include <stdlib.h>
#include <string.h>

/* One link's turn: this many frames, or a few landings, which cost the sink more. */
#define TURN 64
#define LANDING_COST 16

static struct van_frame frame_at(const char *bytes) {
  struct rdma_record record;
  memcpy(&record, bytes, sizeof record);
  return (struct van_frame){.head = bytes + sizeof record,
                            .head_size = le32toh(record.head_size),
                            .body_size = le32toh(record.body_size)};
}

static size_t wire_size(const struct van_frame *frame) {
  return sizeof(struct rdma_record) + frame->head_size +
         (frame->body_size ? sizeof(struct rdma_source) : 0);
}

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
  struct van_frame frame = frame_at(bytes);
  bool valid = frame.head_size % 8 == 0 && frame.head_size <= link->base.max_head &&
               frame.body_size <= VAN_MAX_BODY && wire_size(&frame) <= size;
  return valid ? wire_size(&frame) : 0;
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
  /* Keepalives wait behind a body, whose READ may wait behind sends to a peer in a callback. */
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
  inbox->delivered += wire_size(frame);
  inbox->placing = max_size(inbox->placing, inbox->delivered);
  if (--inbox->frame_count == 0)
    inbox->size = inbox->delivered = inbox->placing = 0;
}

bool rdma_inbox_deliver(struct rdma_link *link) {
  struct rdma_endpoint *endpoint = link->endpoint;
  struct rdma_inbox *inbox = &link->inbox;
  for (int turn = TURN; inbox->frame_count > 0 && link->state == LINK_OPEN;) {
    struct van_frame frame = frame_at(inbox->bytes + inbox->delivered);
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

/* Queues READs for the rest of a landing. Returns whether the send queue had room for them all. */
static bool request(struct rdma_link *link, struct rdma_fetch *fetch) {
  const struct span *span = &fetch->landing.span;
  while (fetch->requested < span->size) {
    if (link->outbox.reads == link->outbox.max_reads)
      return false;
    const struct ibv_mr *registration = span->region->registration;
    size_t size = min_size(span->size - fetch->requested, link->max_read);
    struct rdma_work work = {.address = span->address + fetch->requested,
                             .size = (uint32_t)size,
                             .key = registration->lkey,
                             .remote_address = fetch->remote_address + fetch->requested,
                             .remote_key = fetch->remote_key,
                             .slot = NO_SLOT,
                             .reads = true,
                             .ends_landing = fetch->requested + size == span->size};
    rdma_outbox_read(link, &work);
    fetch->requested += size;
  }
  return true;
}

/* Moves `placing` to the next frame with a body, if there is one. */
static bool find_body(struct rdma_inbox *inbox, struct van_frame *frame) {
  for (; inbox->placing < inbox->size; inbox->placing += wire_size(frame)) {
    *frame = frame_at(inbox->bytes + inbox->placing);
    if (frame->body_size > 0)
      return true;
  }
  return false;
}

static bool open_fetch(struct rdma_link *link, const struct van_frame *frame) {
  struct rdma_inbox *inbox = &link->inbox;
  struct rdma_fetch *fetch = &inbox->fetches[inbox->opened % VAN_MAX_LANDINGS];
  bool ahead = inbox->placing != inbox->delivered || inbox->opened != inbox->closed;
  struct van_landing landing;
  if (!link->endpoint->sink->place(link->owner, frame, inbox->placed, ahead, &landing))
    return false;
  struct rdma_source source;
  memcpy(&source, (const char *)frame->head + frame->head_size, sizeof source);
  *fetch = (struct rdma_fetch){.landing = landing,
                               .remote_address = le64toh(source.address) + inbox->placed,
                               .remote_key = le32toh(source.key),
                               .ends_frame = inbox->placed + landing.span.size == frame->body_size};
  inbox->opened++;
  inbox->placed += landing.span.size;
  if (fetch->ends_frame) {
    inbox->placing += wire_size(frame);
    inbox->placed = 0;
  }
  return true;
}

bool rdma_inbox_fetch(struct rdma_link *link, bool *deferred) {
  struct rdma_inbox *inbox = &link->inbox;
  unsigned opened_before = inbox->opened;
  uint64_t queued_before = link->outbox.queued;
  *deferred = false;
  while (link->fault.status == PSLITE_OK) {
    if (inbox->opened != inbox->filled &&
        !request(link, &inbox->fetches[(inbox->opened - 1) % VAN_MAX_LANDINGS]))
      break;
    struct van_frame frame;
    if (inbox->opened - inbox->closed == VAN_MAX_LANDINGS ||
        link->outbox.reads == link->outbox.max_reads || !find_body(inbox, &frame))
      break;
    if (!open_fetch(link, &frame)) {
      *deferred = true;
      break;
    }
  }
  if (link->outbox.queued != queued_before)
    rdma_outbox_flush(&link->base);
  return inbox->opened != opened_before;
}
