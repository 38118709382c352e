#include "van/verbs/pair.h"

#include "base/clock.h"
#include "base/text.h"
#include "van/verbs/budget.h"
#include "van/verbs/completions.h"
#include "van/verbs/events.h"
#include "van/verbs/link.h"
#include "van/verbs/outbox.h"
#include "van/verbs/receive_queue.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>

#define DRAIN_TIME (10 * MILLISECOND)
#define DRAIN_TRIES 2

/* An overrun would make the completion queue unusable. So a link's send queue is only as deep as
 * the completion queue has room for. */
static pslite_status find_depth(struct rdma_endpoint *endpoint, unsigned *depth,
                                struct error *error) {
  struct rdma_van *van = endpoint->van;
  struct ibv_cq *queue = endpoint->completion_queue;
  size_t promised = endpoint->promised_completions + endpoint->plan.link_slots;
  *depth = endpoint->plan.depth;
  if (promised + *depth <= (size_t)queue->cqe)
    return PSLITE_OK;
  size_t larger = min_size(2 * (size_t)queue->cqe + 1, van->needs.max_completions);
  bool can_grow = larger > (size_t)queue->cqe && !van->device.provider.has_unsafe_resize;
  int number = can_grow ? endpoint->verbs->resize_cq(queue, (int)larger) : 0;
  while (*depth >= MIN_DEPTH && promised + *depth > (size_t)queue->cqe)
    *depth /= 2;
  if (*depth >= MIN_DEPTH)
    return PSLITE_OK;
  if (number && number != EOPNOTSUPP && number != ENOSYS)
    return rdma_device_refused(&van->device, van->memory, "ibv_resize_cq", larger * 64, number,
                               error);
  return FAIL(error, PSLITE_LIMIT,
              "a completion queue of %s holds %d entries, too few for another link.\n  Spread the "
              "links with PSLITE_THREADS, or allow another van in PSLITE_VAN.",
              van->device.name, queue->cqe);
}

static pslite_status create_pair(struct rdma_link *link, unsigned depth, struct error *error) {
  struct rdma_endpoint *endpoint = link->endpoint;
  struct rdma_van *van = endpoint->van;
  struct ibv_qp_init_attr attributes = {
      .qp_context = link,
      .send_cq = endpoint->completion_queue,
      .recv_cq = endpoint->completion_queue,
      .srq = endpoint->receive_queue,
      .cap = {.max_send_wr = depth, .max_recv_wr = endpoint->plan.link_slots}};
  link->pair = rdma_device_create_pair(&van->device, &attributes);
  if (link->pair)
    return PSLITE_OK;
  int number = errno;
  return rdma_device_refused(&van->device, van->memory,
                             van->device.provider.needs_operations ? "ibv_create_qp_ex"
                                                                   : "ibv_create_qp",
                             rdma_plan_link_charge(&van->needs, depth), number, error);
}

static void free_pair(struct rdma_link *link) {
  const struct rdma_van *van = link->endpoint->van;
  int number = rdma_device_destroy_pair(&van->device, link->pair);
  if (number) {
    /* The pair moves no data any more, but its events must not lead to a freed link. */
    link->pair->qp_context = NULL;
    log_write(van->log, PSLITE_LOG_WARNING, "ibv_destroy_qp failed on %s: %s", van->device.name,
              errno_text(number).text);
  }
  link->pair = NULL;
}

pslite_status rdma_pair_create(struct rdma_link *link, struct error *error) {
  struct rdma_endpoint *endpoint = link->endpoint;
  unsigned fitting = 0;
  pslite_status status = find_depth(endpoint, &fitting, error);
  if (status == PSLITE_OK)
    status = rdma_receive_queue_take_slots(link, error);
  if (status != PSLITE_OK)
    return status;
  unsigned depth = fitting;
  while ((status = create_pair(link, depth, error)) != PSLITE_OK && depth > MIN_DEPTH)
    depth /= 2;
  if (status != PSLITE_OK)
    return status;
  if (!hash_table_put(&endpoint->links_by_pair, link->pair->qp_num, &link)) {
    free_pair(link);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an RDMA link to %s", link->peer.text);
  }
  if (depth < endpoint->plan.depth)
    log_step(endpoint->van->log, PSLITE_STEP_SHALLOWER_QUEUES,
             "the RDMA queue to %s holds %u sends, not %u: %s\n  The job continues, with fewer "
             "messages in flight.",
             link->peer.text, depth, endpoint->plan.depth,
             depth < fitting ? error->text
                             : "the completion queue can't grow for more links than were planned.");
  link->outbox.depth = depth;
  link->outbox.max_reads = (unsigned)min_size(depth / 2, endpoint->plan.reads);
  link->outbox.max_sends = depth - link->outbox.max_reads;
  endpoint->promised_completions += depth + endpoint->plan.link_slots;
  rdma_budget_account(endpoint->van, 0, 1);
  return PSLITE_OK;
}

/* On some devices, destroying a queue pair discards its completions, and the shared receive
 * slots that it had taken are lost with them. So this waits until the device reports that the
 * pair has taken its last slot. A device that never reports this (Soft-RoCE before Linux 6.4) is
 * no longer waited for after a few tries. */
static void await_last_receive(struct rdma_link *link) {
  struct rdma_van *van = link->endpoint->van;
  rdma_events_read_device(van);
  if (atomic_load(&van->silent_drains) >= DRAIN_TRIES && !atomic_load(&link->drained))
    return;
  int64_t deadline = clock_now() + DRAIN_TIME;
  while (!atomic_load(&link->drained) && clock_now() < deadline) {
    struct pollfd events = {.fd = van->device.context->async_fd, .events = POLLIN};
    poll(&events, 1, 1);
    rdma_events_read_device(van);
  }
  if (!atomic_load(&link->drained))
    atomic_fetch_add(&van->silent_drains, 1);
}

/* After this call, the device neither serves the peer's READs nor completes this node's. */
static void destroy_pair(struct rdma_link *link) {
  struct rdma_endpoint *endpoint = link->endpoint;
  struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
  bool has_shared_slots = endpoint->receive_queue && link->pair->state >= IBV_QPS_RTR;
  if (endpoint->verbs->modify_qp(link->pair, &attributes, IBV_QP_STATE) == 0 && has_shared_slots)
    await_last_receive(link);
  rdma_completions_drain(endpoint);

  hash_table_remove(&endpoint->links_by_pair, link->pair->qp_num);
  free_pair(link);

  /* Other devices keep the completions. They are removed now, so that a new pair with the same
   * number does not get them. */
  rdma_completions_drain(endpoint);
  endpoint->promised_completions -= link->outbox.depth + endpoint->plan.link_slots;
  rdma_budget_account(endpoint->van, 0, -1);
}

bool rdma_stop_link(struct van_link *base) {
  struct rdma_link *link = rdma_link_of(base);
  struct rdma_endpoint *endpoint = link->endpoint;
  rdma_link_set_state(link, LINK_ENDED);
  if (link->fault.status == PSLITE_OK)
    link->fault.status = PSLITE_CANCELLED;
  if (link->pair) {
    /* This call fails if the link never connected. Destroying the id then tells the peer. */
    endpoint->cm->disconnect(link->id);
    destroy_pair(link);
  }
  rdma_receive_queue_give_slots(link);
  if (link->id)
    endpoint->cm->destroy_id(link->id);
  link->id = NULL;
  rdma_outbox_abandon(link);
  list_remove(&link->in_ready); /* retiring its READs has made it ready again */
  /* Other links can now use the landings that this link had. */
  endpoint->retry_places = true;
  rdma_events_wake_if_asleep(endpoint);
  return true;
}

bool rdma_close_link(struct van_link *base) {
  struct rdma_link *link = rdma_link_of(base);
  list_remove(&link->in_links);
  failure_clear(&link->fault);
  free(link->inbox.bytes);
  free(link);
  return true;
}

void rdma_discard_link(struct rdma_link *link) {
  (void)rdma_stop_link(&link->base);
  (void)rdma_close_link(&link->base);
}
