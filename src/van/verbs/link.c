/* The life of a link and its queue pair: making, failing, fencing and freeing. */
#include "van/verbs/rdma.h"

#include "base/clock.h"
#include "base/text.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define DRAIN_TIME (10 * MILLISECOND)
#define DRAIN_TRIES 2

struct rdma_link *rdma_link_create(struct rdma_endpoint *endpoint, const struct sockaddr *peer) {
  struct rdma_link *link = calloc(1, sizeof *link);
  if (!link) {
    error_set(&thread_error, "no memory for an RDMA link to %s", net_format(peer).text);
    return NULL;
  }
  link->endpoint = endpoint;
  link->peer = net_format(peer);
  link->outbox.slot = NO_SLOT;
  atomic_init(&link->fatal_event, NO_EVENT);
  list_init(&link->in_ready);
  list_init(&link->in_waiting);
  list_append(&endpoint->links, &link->in_links);
  return link;
}

struct rdma_link *rdma_link_find(const struct rdma_endpoint *endpoint, uint32_t pair_number) {
  struct rdma_link *link = endpoint->buckets[pair_number % LINK_BUCKETS];
  while (link && link->pair->qp_num != pair_number)
    link = link->next_in_bucket;
  return link;
}

/* An overrun would ruin the completion queue, so a link gets only as deep a send queue as is sure
 * to fit in it. */
static pslite_status find_depth(struct rdma_endpoint *endpoint, unsigned *depth,
                                struct error *error) {
  struct rdma_van *van = endpoint->van;
  struct ibv_cq *queue = endpoint->completion_queue;
  *depth = endpoint->plan.depth;
  if (endpoint->promised_completions + *depth <= (size_t)queue->cqe)
    return PSLITE_OK;
  size_t larger = min_size(2 * (size_t)queue->cqe + 1, van->needs.max_completions);
  int number = larger > (size_t)queue->cqe ? endpoint->verbs->resize_cq(queue, (int)larger) : 0;
  while (*depth >= MIN_DEPTH && endpoint->promised_completions + *depth > (size_t)queue->cqe)
    *depth /= 2;
  if (*depth >= MIN_DEPTH)
    return PSLITE_OK;
  if (number)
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
      .cap = {.max_send_wr = depth, .max_send_sge = 1, .max_inline_data = van->device.max_inline},
      .qp_type = IBV_QPT_RC};
  link->pair = endpoint->verbs->create_qp(van->device.domain, &attributes);
  if (link->pair)
    return PSLITE_OK;
  int number = errno;
  return rdma_device_refused(&van->device, van->memory, "ibv_create_qp",
                             rdma_plan_link_charge(depth, van->needs.page_size), number, error);
}

pslite_status rdma_link_make_pair(struct rdma_link *link, struct error *error) {
  struct rdma_endpoint *endpoint = link->endpoint;
  unsigned fitting = 0;
  pslite_status status = find_depth(endpoint, &fitting, error);
  if (status != PSLITE_OK)
    return status;
  unsigned depth = fitting;
  while ((status = create_pair(link, depth, error)) != PSLITE_OK && depth > MIN_DEPTH)
    depth /= 2;
  if (status != PSLITE_OK)
    return status;
  if (depth < endpoint->plan.depth)
    log_step(endpoint->van->log, PSLITE_STEP_SHALLOWER_QUEUES,
             "the RDMA queue to %s holds %u sends, not %u: %s\n  The job continues, with fewer "
             "messages in flight.",
             link->peer.text, depth, endpoint->plan.depth,
             depth < fitting ? error->text
                             : "the completion queue can't grow for more links than were planned.");
  link->outbox.depth = depth;
  link->outbox.max_reads = (unsigned)min_size(depth / 2, VAN_MAX_LANDINGS);
  link->outbox.max_sends = depth - link->outbox.max_reads;
  endpoint->promised_completions += depth;
  struct rdma_link **bucket = &endpoint->buckets[link->pair->qp_num % LINK_BUCKETS];
  link->next_in_bucket = *bucket;
  *bucket = link;
  rdma_van_account(endpoint->van, 0, 1);
  return PSLITE_OK;
}

PRINTF_LIKE(2, 0)
static void record_fault(struct rdma_link *link, const char *format, va_list arguments) {
  if (link->fault.status != PSLITE_OK)
    return;
  char cause[ERROR_CAPACITY];
  vsnprintf(cause, sizeof cause, format, arguments);
  error_set(&thread_error, "RDMA %s %s on %s %s: %s", link->incoming ? "from" : "to",
            link->peer.text, link->endpoint->van->device.name,
            link->state < LINK_ESTABLISHED ? "could not connect" : "ended", cause);
  failure_record(&link->fault, PSLITE_LINK_BROKEN, pslite_last_error());
  rdma_link_make_ready(link);
  rdma_progress_prompt(link->endpoint);
}

void rdma_link_fail(struct rdma_link *link, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fault(link, format, arguments);
  va_end(arguments);
}

void rdma_link_fail_here(struct rdma_link *link, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fault(link, format, arguments);
  va_end(arguments);
  if (!link->incoming || link->endpoint->warned_of_fault || !link->fault.message)
    return;
  link->endpoint->warned_of_fault = true;
  log_write(link->endpoint->van->log, PSLITE_LOG_WARNING, "%s", link->fault.message);
}

/* Destroying a queue pair discards its completions on some devices, and with them the shared
 * receive slots that it had taken. So first wait for the device to say that it has taken its last.
 * A device that never says so (Soft-RoCE before Linux 6.4) is soon not waited for. */
static void await_last_receive(struct rdma_link *link) {
  struct rdma_van *van = link->endpoint->van;
  rdma_progress_read_device_events(van);
  if (atomic_load(&van->silent_drains) >= DRAIN_TRIES && !atomic_load(&link->drained))
    return;
  int64_t deadline = clock_now() + DRAIN_TIME;
  while (!atomic_load(&link->drained) && clock_now() < deadline) {
    struct pollfd events = {.fd = van->device.context->async_fd, .events = POLLIN};
    poll(&events, 1, 1);
    rdma_progress_read_device_events(van);
  }
  if (!atomic_load(&link->drained))
    atomic_fetch_add(&van->silent_drains, 1);
}

/* Once the queue pair is destroyed, the device neither serves the peer's READs nor lands ours. */
static void destroy_pair(struct rdma_link *link) {
  struct rdma_endpoint *endpoint = link->endpoint;
  struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_ERR};
  bool has_received = link->pair->state >= IBV_QPS_RTR;
  if (endpoint->verbs->modify_qp(link->pair, &attributes, IBV_QP_STATE) == 0 && has_received)
    await_last_receive(link);
  rdma_progress_drain(endpoint);

  struct rdma_link **entry = &endpoint->buckets[link->pair->qp_num % LINK_BUCKETS];
  while (*entry != link)
    entry = &(*entry)->next_in_bucket;
  *entry = link->next_in_bucket;
  int number = rdma_device_destroy_pair(&endpoint->van->device, link->pair);
  if (number) {
    /* It is in the error state, so still fenced; its events must not lead to a freed link. */
    link->pair->qp_context = NULL;
    log_write(endpoint->van->log, PSLITE_LOG_WARNING, "ibv_destroy_qp failed on %s: %s",
              endpoint->van->device.name, errno_text(number).text);
  }
  link->pair = NULL;

  /* Other devices leave the completions, which a new pair with the same number must not meet. */
  rdma_progress_drain(endpoint);
  endpoint->promised_completions -= link->outbox.depth;
  rdma_van_account(endpoint->van, 0, -1);
}

bool rdma_link_stop(struct van_link *base) {
  struct rdma_link *link = rdma_link_of(base);
  struct rdma_endpoint *endpoint = link->endpoint;
  if (link->state == LINK_ACCEPTING)
    endpoint->accepting_count--;
  link->state = LINK_ENDED;
  if (link->fault.status == PSLITE_OK)
    link->fault.status = PSLITE_CANCELLED;
  if (link->pair) {
    /* It fails if the link never connected, and destroying the id then tells the peer. */
    endpoint->cm->disconnect(link->id);
    destroy_pair(link);
  }
  if (link->id)
    endpoint->cm->destroy_id(link->id);
  link->id = NULL;
  rdma_outbox_abandon(link);
  list_remove(&link->in_ready);
  list_remove(&link->in_waiting);
  /* Its landings are free for others now. */
  endpoint->retry_places = true;
  rdma_progress_prompt(endpoint);
  return true;
}

bool rdma_link_close(struct van_link *base) {
  struct rdma_link *link = rdma_link_of(base);
  list_remove(&link->in_links);
  failure_clear(&link->fault);
  free(link->inbox.bytes);
  free(link);
  return true;
}

void rdma_link_discard(struct rdma_link *link) {
  rdma_link_stop(&link->base);
  rdma_link_close(&link->base);
}
