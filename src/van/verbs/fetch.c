#include "van/verbs/fetch.h"

#include "van/verbs/inbox.h"
#include "van/verbs/outbox.h"
#include "van/verbs/send_queue.h"

#include <string.h>

/* Queues READs for the rest of a landing. Returns whether the send queue had room for them all. */
static bool request(struct rdma_link *link, struct rdma_fetch *fetch) {
  const struct span *span = &fetch->landing.span;
  while (fetch->requested < span->size) {
    if (link->outbox.reads == link->outbox.max_reads)
      return false;
    const struct ibv_mr *registration =
        region_registration(span->region, link->endpoint->van->device.memory_domain);
    size_t size = min_size(span->size - fetch->requested, link->max_read);
    struct rdma_work work = {.address = span->address + fetch->requested,
                             .size = (uint32_t)size,
                             .key = registration->lkey,
                             .remote_address = fetch->remote_address + fetch->requested,
                             .remote_key = fetch->remote_key,
                             .slot = NO_SLOT,
                             .reads = true,
                             .ends_landing = fetch->requested + size == span->size};
    rdma_send_queue_add_read(link, &work);
    fetch->requested += size;
  }
  return true;
}

/* Moves `placing` to the next frame with a body, if there is one. */
static bool find_body(struct rdma_inbox *inbox, struct van_frame *frame) {
  for (; inbox->placing < inbox->size; inbox->placing += rdma_frame_size(frame)) {
    *frame = rdma_frame_at(inbox->bytes + inbox->placing);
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
    inbox->placing += rdma_frame_size(frame);
    inbox->placed = 0;
  }
  return true;
}

bool rdma_fetch_bodies(struct rdma_link *link, bool *deferred) {
  struct rdma_inbox *inbox = &link->inbox;
  unsigned opened_before = inbox->opened;
  uint64_t queued_before = link->outbox.queued;
  *deferred = false;
  while (link->fault.status == PSLITE_OK) {
    if (inbox->opened != inbox->filled &&
        !request(link, &inbox->fetches[(inbox->opened - 1) % VAN_MAX_LANDINGS]))
      break;
    struct van_frame frame;
    if (inbox->opened - inbox->closed == link->endpoint->plan.reads ||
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
