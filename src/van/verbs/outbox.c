/* A link's send queue: building messages, posting work in chains, and retiring it. */
#include "van/verbs/rdma.h"

#include "base/text.h"

#include <errno.h>
#include <string.h>

/* A peer that has stopped receiving holds the slots sent to it. So the last half of them go only to
 * links that hold none, and the smallest messages, which go inline, need none. */
static bool may_take_slot(const struct rdma_link *link) {
  const struct rdma_endpoint *endpoint = link->endpoint;
  return endpoint->free_count > (link->outbox.slots_held ? endpoint->plan.send_slots / 2 : 0);
}

static void give_slot(struct rdma_link *link, int slot) {
  struct rdma_endpoint *endpoint = link->endpoint;
  endpoint->free_slots[endpoint->free_count++] = slot;
  link->outbox.slots_held--;
  if (UNLIKELY(endpoint->short_of_slots)) {
    endpoint->short_of_slots = false;
    endpoint->room_made = true;
    rdma_progress_prompt(endpoint);
  }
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
static void seal(struct rdma_link *link) {
  struct rdma_outbox *outbox = &link->outbox;
  if (outbox->used > 0) {
    outbox->work[outbox->queued++ % FULL_DEPTH] =
        (struct rdma_work){.address = outbox->message,
                           .size = (uint32_t)outbox->used,
                           .key = link->endpoint->message_key,
                           .slot = outbox->slot};
    outbox->sends++;
  } else if (outbox->slot != NO_SLOT) {
    give_slot(link, outbox->slot);
  }
  outbox->message = NULL;
  outbox->used = 0;
  outbox->capacity = 0;
  outbox->slot = NO_SLOT;
}

static void describe_work(const struct rdma_work *work, struct ibv_send_wr *request,
                          struct ibv_sge *piece) {
  *piece =
      (struct ibv_sge){.addr = (uintptr_t)work->address, .length = work->size, .lkey = work->key};
  *request = (struct ibv_send_wr){.sg_list = piece, .num_sge = 1, .opcode = IBV_WR_SEND};
  if (work->reads) {
    request->opcode = IBV_WR_RDMA_READ;
    request->wr.rdma.remote_addr = work->remote_address;
    request->wr.rdma.rkey = work->remote_key;
  } else if (work->slot == NO_SLOT) {
    request->send_flags = IBV_SEND_INLINE;
  }
}

/* Posts what is queued with one doorbell. A completion retires all the work before it, so one is
 * asked for only where a landing is whole, at the end of a chain that holds slots or READs, and
 * often enough that a full queue always has one coming. */
static void post(struct rdma_link *link) {
  struct rdma_outbox *outbox = &link->outbox;
  size_t count = outbox->queued - outbox->posted;
  if (count == 0 || UNLIKELY(link->fault.status != PSLITE_OK))
    return;
  struct ibv_send_wr requests[FULL_DEPTH];
  struct ibv_sge pieces[FULL_DEPTH];
  bool awaited = false;
  for (size_t i = 0; i < count; i++) {
    const struct rdma_work *work = &outbox->work[(outbox->posted + i) % FULL_DEPTH];
    bool last = i + 1 == count;
    describe_work(work, &requests[i], &pieces[i]);
    requests[i].wr_id = outbox->posted + i;
    requests[i].next = last ? NULL : &requests[i + 1];
    awaited |= work->reads || work->slot != NO_SLOT;
    if (++outbox->unsignalled >= outbox->max_sends / 2 || work->ends_landing || (last && awaited)) {
      requests[i].send_flags |= IBV_SEND_SIGNALED;
      outbox->unsignalled = 0;
      awaited = false;
    }
  }
  outbox->posted = outbox->queued;
  link->endpoint->base.work_requests += count;
  link->endpoint->base.doorbells++;
  struct ibv_send_wr *refused = NULL;
  int number = link->endpoint->verbs->post_send(link->pair, requests, &refused);
  if (UNLIKELY(number)) {
    rdma_link_fail_here(link, "ibv_post_send failed: %s",
                        errno_text(number < 0 ? errno : number).text);
  }
}

void rdma_outbox_flush(struct van_link *base) {
  struct rdma_link *link = rdma_link_of(base);
  if (link->outbox.message)
    seal(link);
  post(link);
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
    seal(link);
  }
  size_t max_inline = link->endpoint->van->device.max_inline;
  /* No poll comes while a callback runs, and the keepalive must still get out. */
  if (outbox->sends == outbox->max_sends || (size > max_inline && !may_take_slot(link)))
    rdma_progress_reap(link->endpoint);
  if (outbox->sends == outbox->max_sends) {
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
  post(link);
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

/* A key is easy to guess, so a peer may READ only once the transport has trusted it with a body. */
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
  const struct ibv_mr *registration = body->region->registration;
  struct rdma_source source = {.address = htole64((uintptr_t)body->address),
                               .key = htole32(registration->rkey)};
  memcpy(outbox->message + outbox->used, &source, sizeof source);
  outbox->used += sizeof source;
  if (UNLIKELY(!link->readable))
    allow_reads(link);
}

void rdma_outbox_read(struct rdma_link *link, const struct rdma_work *work) {
  struct rdma_outbox *outbox = &link->outbox;
  outbox->work[outbox->queued++ % FULL_DEPTH] = *work;
  outbox->reads++;
}

static void retire(struct rdma_link *link) {
  struct rdma_outbox *outbox = &link->outbox;
  const struct rdma_work *work = &outbox->work[outbox->completed++ % FULL_DEPTH];
  if (work->reads) {
    outbox->reads--;
    link->inbox.filled += work->ends_landing;
    rdma_link_make_ready(link);
    return;
  }
  outbox->sends--;
  if (work->slot != NO_SLOT)
    give_slot(link, work->slot);
  link->endpoint->room_made |= outbox->full;
  outbox->full = false;
}

void rdma_outbox_complete(struct rdma_link *link, uint64_t number) {
  while (link->outbox.completed <= number && link->outbox.completed < link->outbox.posted)
    retire(link);
}

void rdma_outbox_abandon(struct rdma_link *link) {
  seal(link);
  while (link->outbox.completed < link->outbox.queued)
    retire(link);
}
