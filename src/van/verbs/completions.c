#include "van/verbs/completions.h"

#include "base/clock.h"
#include "van/verbs/events.h"
#include "van/verbs/inbox.h"
#include "van/verbs/link.h"
#include "van/verbs/receive_queue.h"
#include "van/verbs/send_queue.h"

#include <errno.h>
#include <stdlib.h>

#define BATCH RECEIVE_CHAIN
#define RETIRE_INTERVAL (5 * MILLISECOND)

static const char *advice_for(enum ibv_wc_status status) {
  switch (status) {
  case IBV_WC_RETRY_EXC_ERR:
    return "\n  The peer's device stopped answering: its process or host is gone, or the network "
           "drops packets. On a congested network, raise PSLITE_RDMA_ACK_TIMEOUT.";
  case IBV_WC_WR_FLUSH_ERR:
    return "\n  The device had shut the connection down.";
  case IBV_WC_REM_ACCESS_ERR:
    return "\n  The peer no longer exposes the memory that it named.";
  default:
    return "";
  }
}

static void take_message(struct rdma_link *link, unsigned slot, size_t size) {
  struct rdma_endpoint *endpoint = link->endpoint;
  /* The peer's first message can arrive before librdmacm confirms the connection. */
  if (UNLIKELY(link->state == LINK_ACCEPTING))
    rdma_link_set_state(link, LINK_ESTABLISHED);
  if (size == CREDIT_SIZE)
    rdma_send_queue_take_credits(link);
  else
    rdma_inbox_add(link, link->slots.address + slot * endpoint->plan.slot_size, size);
  if (!endpoint->receive_queue && rdma_receive_queue_post_again(link, slot) && size != CREDIT_SIZE)
    rdma_send_queue_owe_credit(link);
}

/* A failed completion has only its id, its status and its queue pair's number. */
static void take_completion(struct rdma_endpoint *endpoint, const struct ibv_wc *completion) {
  struct rdma_link **found = hash_table_find(&endpoint->links_by_pair, completion->qp_num);
  struct rdma_link *link = found ? *found : NULL;
  if (UNLIKELY(!link || link->fault.status != PSLITE_OK))
    return;
  if (UNLIKELY(completion->status != IBV_WC_SUCCESS)) {
    rdma_link_fail(link, "a %s failed: %s.%s", completion->wr_id & RECEIVE_ID ? "receive" : "send",
                   endpoint->verbs->wc_status_str(completion->status),
                   advice_for(completion->status));
  } else if (!(completion->wr_id & RECEIVE_ID)) {
    rdma_send_queue_complete(link, completion->wr_id);
  } else if (UNLIKELY(completion->opcode != IBV_WC_RECV ||
                      completion->byte_len > endpoint->plan.slot_size)) {
    rdma_link_fail(link, "the peer sent something other than a message");
  } else {
    take_message(link, (unsigned)completion->wr_id, completion->byte_len);
  }
}

static int poll_batch(struct rdma_endpoint *endpoint, struct ibv_wc completions[BATCH]) {
  if (UNLIKELY(endpoint->failure.status != PSLITE_OK))
    return 0;
  int count = endpoint->verbs->poll_cq(endpoint->completion_queue, BATCH, completions);
  if (UNLIKELY(count < 0)) {
    rdma_link_fail_all_after(endpoint, "ibv_poll_cq", EIO);
    return 0;
  }
  endpoint->base.completions += (unsigned)count;
  return count;
}

static void take_batch(struct rdma_endpoint *endpoint, const struct ibv_wc *completions,
                       size_t count) {
  unsigned slots[BATCH];
  unsigned slot_count = 0;
  for (size_t i = 0; i < count; i++) {
    take_completion(endpoint, &completions[i]);
    if ((completions[i].wr_id & RECEIVE_ID) && endpoint->receive_queue)
      slots[slot_count++] = (unsigned)completions[i].wr_id;
  }
  int number = slot_count ? rdma_receive_queue_post_shared(endpoint, slots, slot_count) : 0;
  if (UNLIKELY(number))
    rdma_link_fail_all_after(endpoint, "ibv_post_srq_recv", number);
}

static void take_set_aside(struct rdma_endpoint *endpoint) {
  size_t count = endpoint->set_aside_count;
  for (size_t first = 0; first < count; first += BATCH)
    take_batch(endpoint, endpoint->set_aside + first, min_size(count - first, BATCH));
  endpoint->set_aside_count = 0;
}

int rdma_completions_take(struct rdma_endpoint *endpoint) {
  if (UNLIKELY(endpoint->set_aside_count))
    take_set_aside(endpoint);
  struct ibv_wc completions[BATCH];
  int count = poll_batch(endpoint, completions);
  if (count > 0)
    take_batch(endpoint, completions, (size_t)count);
  return count;
}

static bool can_set_batch_aside(struct rdma_endpoint *endpoint) {
  if (endpoint->set_aside_count + BATCH <= endpoint->set_aside_capacity)
    return true;
  size_t capacity = 2 * (endpoint->set_aside_count + BATCH);
  struct ibv_wc *grown = realloc(endpoint->set_aside, capacity * sizeof *grown);
  if (!grown)
    return false;
  endpoint->set_aside = grown;
  endpoint->set_aside_capacity = capacity;
  return true;
}

/* Failed completions are set aside together with the messages, because the frames that arrived
 * before a failure must still be delivered. */
static bool must_wait(const struct ibv_wc *completion) {
  return completion->status != IBV_WC_SUCCESS ||
         ((completion->wr_id & RECEIVE_ID) && completion->byte_len != CREDIT_SIZE);
}

/* The slot of a message that is set aside is not posted again meanwhile, so at most a full
 * completion queue is set aside. */
void rdma_completions_retire_sends(struct rdma_endpoint *endpoint) {
  int64_t now = clock_now();
  if (now - endpoint->sends_retired_at < RETIRE_INTERVAL)
    return;
  endpoint->sends_retired_at = now;
  struct ibv_wc completions[BATCH];
  for (int count = BATCH; count == BATCH && can_set_batch_aside(endpoint);) {
    count = poll_batch(endpoint, completions);
    for (int i = 0; i < count; i++) {
      if (must_wait(&completions[i]))
        endpoint->set_aside[endpoint->set_aside_count++] = completions[i];
      else
        take_batch(endpoint, &completions[i], 1);
    }
  }
  rdma_events_wake_if_asleep(endpoint);
}

void rdma_completions_drain(struct rdma_endpoint *endpoint) {
  for (size_t taken = 0; taken < endpoint->promised_completions; taken += BATCH)
    if (rdma_completions_take(endpoint) < BATCH)
      return;
}
