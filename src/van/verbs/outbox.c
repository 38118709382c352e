#include "van/verbs/outbox.h"

#include "base/text.h"
#include "van/verbs/completions.h"
#include "van/verbs/link.h"
#include "van/verbs/send_queue.h"

#include <string.h>

/* A peer that has stopped receiving keeps the slots of the messages sent to it. So the last half
 * of the slots go only to links that hold none. The smallest messages are sent inline and need
 * no slot. */
static bool may_take_slot(const struct rdma_link *link) {
  const struct rdma_endpoint *endpoint = link->endpoint;
  return endpoint->free_count > (link->outbox.slots_held ? endpoint->plan.send_slots / 2 : 0);
}

/* Opens a message in a slot, or moves the open one there from `small`. */
static void move_to_slot(struct rdma_link *link) {
  struct rdma_endpoint *endpoint = link->endpoint;
  struct rdma_outbox *outbox = &link->outbox;
  outbox->slot = endpoint->free_slots[--endpoint->free_count];
  outbox->slots_held++;
  outbox->message = rdma_slot(endpoint, (size_t)outbox->slot);
  outbox->capacity = link->message_size;
  memcpy(outbox->message, outbox->small, outbox->used);
}

/* Queues the open message. One in `small` must be posted before the next is opened. */
static void queue_message(struct rdma_link *link) {
  struct rdma_outbox *outbox = &link->outbox;
  if (outbox->used > 0) {
    outbox->work[outbox->queued++ % FULL_DEPTH] =
        (struct rdma_work){.address = outbox->message,
                           .size = (uint32_t)outbox->used,
                           .key = link->endpoint->message_key,
                           .slot = outbox->slot};
    outbox->sends++;
    outbox->credits -= outbox->peer_slots != 0;
  } else if (outbox->slot != NO_SLOT) {
    rdma_send_queue_return_slot(link, outbox->slot);
  }
  outbox->message = NULL;
  outbox->used = 0;
  outbox->capacity = 0;
  outbox->slot = NO_SLOT;
}

void rdma_outbox_flush(struct van_link *base) {
  struct rdma_link *link = rdma_link_of(base);
  if (link->outbox.message)
    queue_message(link);
  rdma_send_queue_post(link);
}

static bool is_full(const struct rdma_outbox *outbox) {
  return outbox->sends == outbox->max_sends || (outbox->peer_slots && !outbox->credits);
}

static bool make_room(struct rdma_link *link, size_t size) {
  struct rdma_outbox *outbox = &link->outbox;
  if (outbox->message == outbox->small) {
    if (outbox->used + size <= link->message_size && may_take_slot(link)) {
      move_to_slot(link);
      return true;
    }
    rdma_outbox_flush(&link->base);
  } else if (outbox->message) {
    queue_message(link);
  }
  size_t max_inline = link->endpoint->van->device.max_inline;
  /* `poll` does not run during a callback of the sink, but keepalives must still be sent then. */
  if (is_full(outbox) || (size > max_inline && !may_take_slot(link)))
    rdma_completions_retire_sends(link->endpoint);
  if (is_full(outbox)) {
    outbox->full = true;
  } else if (size <= max_inline) {
    outbox->message = outbox->small;
    outbox->capacity = max_inline;
    return true;
  } else if (may_take_slot(link)) {
    move_to_slot(link);
    return true;
  } else {
    link->endpoint->short_of_slots = true;
  }
  /* Only what is posted can complete and make room. */
  rdma_send_queue_post(link);
  return false;
}

/* Whether a body follows is not known yet, so there is always room for its source. */
void *rdma_outbox_reserve(struct van_link *base, size_t head_size) {
  struct rdma_link *link = rdma_link_of(base);
  struct rdma_outbox *outbox = &link->outbox;
  size_t size = FRAME_OVERHEAD + head_size;
  if (UNLIKELY(link->fault.status != PSLITE_OK) ||
      (outbox->used + size > outbox->capacity && !make_room(link, size)))
    return NULL;
  return outbox->message + outbox->used + sizeof(struct rdma_record);
}

/* A remote key is easy to guess. So a peer may READ only after the transport has sent it a body,
 * which shows that the transport trusts it. Some devices allow READs from the start, and there the
 * proof in the peer's hello is the only guard. */
static void allow_reads(struct rdma_link *link) {
  struct ibv_qp_attr attributes = {.qp_access_flags = IBV_ACCESS_REMOTE_READ};
  int number = link->endpoint->verbs->modify_qp(link->pair, &attributes, IBV_QP_ACCESS_FLAGS);
  if (number) {
    rdma_link_fail_here(link, "ibv_modify_qp failed to allow READs: %s", errno_text(number).text);
  }
  link->readable = true;
}

void rdma_outbox_send(struct van_link *base, size_t head_size, const struct span *body) {
  struct rdma_link *link = rdma_link_of(base);
  struct rdma_outbox *outbox = &link->outbox;
  struct rdma_record record = {.head_size = htole32((uint32_t)head_size),
                               .body_size = htole32(body ? (uint32_t)body->size : 0)};
  memcpy(outbox->message + outbox->used, &record, sizeof record);
  outbox->used += sizeof record + head_size;
  if (!body)
    return;
  const struct ibv_mr *registration =
      region_registration(body->region, link->endpoint->van->device.memory_domain);
  struct rdma_source source = {.address = htole64((uintptr_t)body->address),
                               .key = htole32(registration->rkey)};
  memcpy(outbox->message + outbox->used, &source, sizeof source);
  outbox->used += sizeof source;
  if (UNLIKELY(!link->readable))
    allow_reads(link);
}

void rdma_outbox_abandon(struct rdma_link *link) {
  queue_message(link);
  rdma_send_queue_abandon(link);
}
