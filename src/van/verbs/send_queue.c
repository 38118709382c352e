#include "van/verbs/send_queue.h"

#include "base/text.h"
#include "van/verbs/events.h"
#include "van/verbs/link.h"

#include <errno.h>

void rdma_send_queue_return_slot(struct rdma_link *link, int slot) {
  struct rdma_endpoint *endpoint = link->endpoint;
  endpoint->free_slots[endpoint->free_count++] = slot;
  link->outbox.slots_held--;
  if (UNLIKELY(endpoint->short_of_slots)) {
    endpoint->short_of_slots = false;
    endpoint->room_made = true;
    rdma_events_wake_if_asleep(endpoint);
  }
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
  } else if (work->slot == NO_SLOT && !work->returns_credits) {
    request->send_flags = IBV_SEND_INLINE;
  }
}

/* A completion retires all the work before it, so only some requests ask for one: the last READ
 * of a landing, the end of a chain that holds slots or READs, and enough others that a full
 * queue always has a completion coming. */
void rdma_send_queue_post(struct rdma_link *link) {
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

void rdma_send_queue_add_read(struct rdma_link *link, const struct rdma_work *work) {
  struct rdma_outbox *outbox = &link->outbox;
  outbox->work[outbox->queued++ % FULL_DEPTH] = *work;
  outbox->reads++;
}

static void report_room(struct rdma_link *link) {
  link->endpoint->room_made |= link->outbox.full;
  link->outbox.full = false;
}

void rdma_send_queue_take_credits(struct rdma_link *link) {
  struct rdma_outbox *outbox = &link->outbox;
  outbox->credits += rdma_credit_batch(outbox->peer_slots);
  if (UNLIKELY(outbox->credits >= outbox->peer_slots))
    rdma_link_fail(link, "the peer returned credits that it did not owe");
  report_room(link);
}

/* A message that is being built has a claim to one place in the queue. If there is no other place,
 * a completion is coming, and this is tried again then. */
static void return_credits(struct rdma_link *link) {
  struct rdma_endpoint *endpoint = link->endpoint;
  struct rdma_outbox *outbox = &link->outbox;
  unsigned batch = rdma_credit_batch(endpoint->plan.link_slots);
  if (outbox->owed_credits < batch ||
      outbox->sends + (outbox->message != NULL) >= outbox->max_sends)
    return;
  outbox->owed_credits -= batch;
  outbox->work[outbox->queued++ % FULL_DEPTH] = (struct rdma_work){.address = link->slots.address,
                                                                   .size = CREDIT_SIZE,
                                                                   .key = link->slots.key,
                                                                   .slot = NO_SLOT,
                                                                   .returns_credits = true};
  outbox->sends++;
  rdma_send_queue_post(link);
}

void rdma_send_queue_owe_credit(struct rdma_link *link) {
  if (!link->outbox.peer_slots)
    return;
  link->outbox.owed_credits++;
  return_credits(link);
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
    rdma_send_queue_return_slot(link, work->slot);
  report_room(link);
}

void rdma_send_queue_complete(struct rdma_link *link, uint64_t number) {
  while (link->outbox.completed <= number && link->outbox.completed < link->outbox.posted)
    retire(link);
  if (link->outbox.owed_credits)
    return_credits(link);
}

void rdma_send_queue_abandon(struct rdma_link *link) {
  while (link->outbox.completed < link->outbox.queued)
    retire(link);
}
