/* Polling an endpoint: completions and events first, which never call the sink, then each ready
 * link's turn with it. */
#include "van/verbs/rdma.h"

#include "base/clock.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define BATCH 32
#define SOURCE_COUNT 4
#define REAP_PAUSE (5 * MILLISECOND)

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

/* A failed completion has only its id, its status and its queue pair's number. */
static void take_completion(struct rdma_endpoint *endpoint, const struct ibv_wc *completion) {
  struct rdma_link *link = rdma_link_find(endpoint, completion->qp_num);
  if (UNLIKELY(!link || link->fault.status != PSLITE_OK))
    return;
  if (UNLIKELY(completion->status != IBV_WC_SUCCESS)) {
    rdma_link_fail(link, "a %s failed: %s.%s", completion->wr_id & RECEIVE_ID ? "receive" : "send",
                   endpoint->verbs->wc_status_str(completion->status),
                   advice_for(completion->status));
  } else if (!(completion->wr_id & RECEIVE_ID)) {
    rdma_outbox_complete(link, completion->wr_id);
  } else if (UNLIKELY(completion->opcode != IBV_WC_RECV ||
                      completion->byte_len > endpoint->plan.slot_size)) {
    rdma_link_fail(link, "the peer sent something other than a message");
  } else {
    /* A first message can overtake the confirmation. */
    if (UNLIKELY(link->state == LINK_ACCEPTING))
      rdma_connection_confirm(link);
    rdma_inbox_add(link, rdma_slot(endpoint, completion->wr_id & ~RECEIVE_ID),
                   completion->byte_len);
  }
}

static void ruin_by_call(struct rdma_endpoint *endpoint, const char *call, int number) {
  error_set_errno(&thread_error, number, "%s failed on %s", call, endpoint->van->device.name);
  rdma_endpoint_ruin(endpoint);
}

static int poll_batch(struct rdma_endpoint *endpoint, struct ibv_wc completions[BATCH]) {
  if (UNLIKELY(endpoint->ruin.status != PSLITE_OK))
    return 0;
  int count = endpoint->verbs->poll_cq(endpoint->completion_queue, BATCH, completions);
  if (UNLIKELY(count < 0)) {
    ruin_by_call(endpoint, "ibv_poll_cq", EIO);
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
    if (completions[i].wr_id & RECEIVE_ID)
      slots[slot_count++] = (unsigned)completions[i].wr_id;
  }
  int number = slot_count ? rdma_endpoint_post_receives(endpoint, slots, slot_count) : 0;
  if (UNLIKELY(number))
    ruin_by_call(endpoint, "ibv_post_srq_recv", number);
}

static void take_set_aside(struct rdma_endpoint *endpoint) {
  size_t count = endpoint->set_aside_count;
  for (size_t first = 0; first < count; first += BATCH)
    take_batch(endpoint, endpoint->set_aside + first, min_size(count - first, BATCH));
  endpoint->set_aside_count = 0;
}

/* Returns how many completions it took from the queue. */
static int harvest(struct rdma_endpoint *endpoint) {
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

/* A failure waits with the receives, since what arrived before it is still delivered. Neither is
 * posted again meanwhile, so they are no more than the completion queue holds. */
void rdma_progress_reap(struct rdma_endpoint *endpoint) {
  int64_t now = clock_now();
  if (now - endpoint->reaped_at < REAP_PAUSE)
    return;
  endpoint->reaped_at = now;
  struct ibv_wc completions[BATCH];
  for (int count = BATCH; count == BATCH && can_set_batch_aside(endpoint);) {
    count = poll_batch(endpoint, completions);
    for (int i = 0; i < count; i++) {
      if (completions[i].status != IBV_WC_SUCCESS || (completions[i].wr_id & RECEIVE_ID))
        endpoint->set_aside[endpoint->set_aside_count++] = completions[i];
      else
        take_completion(endpoint, &completions[i]);
    }
  }
  rdma_progress_prompt(endpoint);
}

void rdma_progress_drain(struct rdma_endpoint *endpoint) {
  for (size_t taken = 0; taken < endpoint->promised_completions; taken += BATCH)
    if (harvest(endpoint) < BATCH)
      return;
}

static void signal_endpoint(struct rdma_endpoint *endpoint) {
  atomic_store(&endpoint->has_device_events, true);
  rdma_endpoint_wake(endpoint);
}

/* The event's queue can't be destroyed until it is acknowledged, so its owner is alive. */
static void route_device_event(struct rdma_van *van, const struct ibv_async_event *event) {
  struct rdma_endpoint *endpoint = NULL;
  struct rdma_link *link = NULL;
  switch (event->event_type) {
  case IBV_EVENT_CQ_ERR:
    endpoint = event->element.cq->cq_context;
    break;
  case IBV_EVENT_SRQ_ERR:
    endpoint = event->element.srq->srq_context;
    break;
  case IBV_EVENT_QP_LAST_WQE_REACHED:
    atomic_store(&van->silent_drains, 0);
    __attribute__((fallthrough));
  case IBV_EVENT_QP_FATAL:
  case IBV_EVENT_QP_REQ_ERR:
  case IBV_EVENT_QP_ACCESS_ERR:
    link = event->element.qp->qp_context;
    break;
  case IBV_EVENT_DEVICE_FATAL:
    atomic_store(&van->device_failed, true);
    break;
  case IBV_EVENT_PORT_ERR:
    log_write(van->log, PSLITE_LOG_WARNING, "RDMA port %d of %s has gone down",
              event->element.port_num, van->device.name);
    break;
  default:
    break;
  }
  if (endpoint) {
    atomic_store(&endpoint->fatal_event, (int)event->event_type);
    signal_endpoint(endpoint);
  }
  if (link) {
    int none = NO_EVENT;
    atomic_compare_exchange_strong(&link->fatal_event, &none, (int)event->event_type);
    if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
      atomic_store(&link->drained, true);
    signal_endpoint(link->endpoint);
  }
}

void rdma_progress_read_device_events(struct rdma_van *van) {
  const struct verbs_calls *verbs = &van->device.libraries.verbs;
  struct ibv_async_event event;
  while (verbs->get_async_event(van->device.context, &event) == 0) {
    route_device_event(van, &event);
    verbs->ack_async_event(&event);
  }
  if (errno != EAGAIN && errno != EINTR)
    atomic_store(&van->device_failed, true);
}

static void act_on_device_events(struct rdma_endpoint *endpoint) {
  const struct rdma_device *device = &endpoint->van->device;
  if (atomic_load(&endpoint->van->device_failed)) {
    error_set(&thread_error,
              "the RDMA device %s has failed or been removed (ibv_get_async_event); see `dmesg`",
              device->name);
    rdma_endpoint_ruin(endpoint);
    rdma_endpoint_ignore(endpoint, device->context->async_fd);
  }
  if (!atomic_exchange(&endpoint->has_device_events, false))
    return;
  int event = atomic_load(&endpoint->fatal_event);
  if (event != NO_EVENT) {
    error_set(&thread_error, "the RDMA device %s reports: %s", device->name,
              endpoint->verbs->event_type_str((enum ibv_event_type)event));
    rdma_endpoint_ruin(endpoint);
  }
  /* What arrived before the error is still delivered, and a completion explains it better. */
  rdma_progress_drain(endpoint);
  LIST_EACH (entry, &endpoint->links) {
    struct rdma_link *link = CONTAINER_OF(entry, struct rdma_link, in_links);
    event = atomic_load(&link->fatal_event);
    if (event == NO_EVENT)
      continue;
    rdma_link_fail_here(link, "the device shut the queue pair down: %s",
                        endpoint->verbs->event_type_str((enum ibv_event_type)event));
  }
}

static void read_completion_event(struct rdma_endpoint *endpoint) {
  struct ibv_cq *queue = NULL;
  void *context = NULL;
  if (endpoint->verbs->get_cq_event(endpoint->completion_channel, &queue, &context) == 0) {
    endpoint->verbs->ack_cq_events(queue, 1);
    endpoint->notifying = false;
  } else if (errno != EAGAIN && errno != EINTR) {
    ruin_by_call(endpoint, "ibv_get_cq_event", errno);
    rdma_endpoint_ignore(endpoint, endpoint->completion_channel->fd);
  }
}

/* Returns whether a connection has moved. */
static bool read_events(struct rdma_endpoint *endpoint) {
  struct epoll_event events[SOURCE_COUNT];
  int count = epoll_wait(endpoint->base.fd, events, SOURCE_COUNT, 0);
  bool moved = false;
  for (int i = 0; i < count; i++) {
    int source = events[i].data.fd;
    if (source == endpoint->completion_channel->fd) {
      read_completion_event(endpoint);
    } else if (source == endpoint->connection_channel->fd) {
      rdma_connection_read_events(endpoint);
      moved = true;
    } else if (source == endpoint->wake_fd) {
      eventfd_t wakes = 0;
      eventfd_read(source, &wakes);
    } else {
      rdma_progress_read_device_events(endpoint->van);
    }
  }
  act_on_device_events(endpoint);
  return moved;
}

static void announce(struct rdma_link *link) {
  const struct rdma_endpoint *endpoint = link->endpoint;
  link->state = LINK_OPEN;
  if (link->incoming)
    link->owner = endpoint->sink->accepted(endpoint->context, &link->base, link->peer.text);
  else
    endpoint->sink->connected(link->owner);
}

static void report_failure(struct rdma_link *link) {
  list_remove(&link->in_ready);
  list_remove(&link->in_waiting);
  link->state = LINK_ENDED;
  const char *reason = link->fault.message ? link->fault.message : "an RDMA link failed";
  link->endpoint->sink->failed(link->owner, reason, link->absent);
}

static void take_turn(struct rdma_link *link) {
  if (UNLIKELY(link->state != LINK_OPEN)) {
    if (link->state == LINK_ESTABLISHED)
      announce(link);
    if (link->incoming && !link->owner) {
      rdma_link_discard(link);
      return;
    }
  }
  bool more = rdma_inbox_deliver(link);
  if (UNLIKELY(link->state == LINK_ENDED))
    return;
  if (more)
    rdma_link_make_ready(link);
  if (UNLIKELY(link->fault.status != PSLITE_OK)) {
    if (!more)
      report_failure(link);
  } else if (link->inbox.frame_count > 0) {
    if (list_empty(&link->in_waiting))
      list_append(&link->endpoint->waiting, &link->in_waiting);
    link->endpoint->retry_places = true;
  }
}

/* Links that were refused stay ahead of those that were served, so that they share the transit
 * slab in turn. */
static bool place_bodies(struct rdma_endpoint *endpoint) {
  struct list asking;
  struct list served;
  list_init(&asking);
  list_init(&served);
  list_move_all(&asking, &endpoint->waiting);
  bool worked = false;
  for (struct list *entry; (entry = list_pop(&asking));) {
    bool deferred = false;
    bool placed = rdma_inbox_fetch(CONTAINER_OF(entry, struct rdma_link, in_waiting), &deferred);
    if (deferred)
      list_append(placed ? &served : &endpoint->waiting, entry);
    worked |= placed;
  }
  list_move_all(&endpoint->waiting, &served);
  return worked;
}

bool rdma_progress_poll(struct van_endpoint *base, bool thorough) {
  struct rdma_endpoint *endpoint = rdma_endpoint_of(base);
  endpoint->sleeping = false;
  bool worked = thorough && read_events(endpoint);
  worked |= harvest(endpoint) > 0;

  struct list turns;
  list_init(&turns);
  list_move_all(&turns, &endpoint->ready);
  for (struct list *entry; (entry = list_pop(&turns)); worked = true)
    take_turn(CONTAINER_OF(entry, struct rdma_link, in_ready));

  bool retry = endpoint->retry_places || thorough;
  endpoint->retry_places = false;
  if (retry && !list_empty(&endpoint->waiting))
    worked |= place_bodies(endpoint);
  worked |= endpoint->room_made;
  endpoint->room_made = false;
  return worked;
}

bool rdma_progress_arm(struct van_endpoint *base) {
  struct rdma_endpoint *endpoint = rdma_endpoint_of(base);
  if (!endpoint->notifying && endpoint->ruin.status == PSLITE_OK) {
    int number = endpoint->verbs->req_notify_cq(endpoint->completion_queue, 0);
    if (number)
      ruin_by_call(endpoint, "ibv_req_notify_cq", number);
    endpoint->notifying = true;
    /* Completions that came before the request raise no event. */
    rdma_progress_drain(endpoint);
  }
  endpoint->sleeping = list_empty(&endpoint->ready) && !endpoint->room_made &&
                       !endpoint->set_aside_count &&
                       !(endpoint->retry_places && !list_empty(&endpoint->waiting));
  return endpoint->sleeping;
}
