#include "van/verbs/progress.h"

#include "base/text.h"
#include "van/verbs/completions.h"
#include "van/verbs/connection.h"
#include "van/verbs/events.h"
#include "van/verbs/fetch.h"
#include "van/verbs/inbox.h"
#include "van/verbs/link.h"
#include "van/verbs/pair.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#define SOURCE_COUNT 4

static void act_on_device_events(struct rdma_endpoint *endpoint) {
  const struct rdma_device *device = &endpoint->van->device;
  if (atomic_load(&endpoint->van->device_failed)) {
    rdma_link_fail_all(
        endpoint,
        "the RDMA device %s has failed or been removed (ibv_get_async_event); see `dmesg`",
        device->name);
    rdma_events_ignore(endpoint, device->context->async_fd);
  }
  if (!atomic_exchange(&endpoint->has_device_events, false))
    return;
  int event = atomic_load(&endpoint->fatal_event);
  if (event != NO_EVENT) {
    rdma_link_fail_all(endpoint, "the RDMA device %s reports: %s", device->name,
                       endpoint->verbs->event_type_str((enum ibv_event_type)event));
  }
  /* The frames that arrived before the error are still delivered. Also, a failed completion
   * explains the error better than the event does. */
  rdma_completions_drain(endpoint);
  LIST_EACH (entry, &endpoint->links) {
    struct rdma_link *link = CONTAINER_OF(entry, struct rdma_link, in_links);
    if (link->slots.refusal && link->fault.status == PSLITE_OK)
      rdma_link_fail_here(link, "ibv_post_recv failed: %s", errno_text(link->slots.refusal).text);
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
    rdma_link_fail_all_after(endpoint, "ibv_get_cq_event", errno);
    rdma_events_ignore(endpoint, endpoint->completion_channel->fd);
  }
}

/* Returns whether there were connection events. */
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
    } else if (source == endpoint->wakeup_fd) {
      eventfd_t wakes = 0;
      eventfd_read(source, &wakes);
    } else {
      rdma_events_read_device(endpoint->van);
    }
  }
  act_on_device_events(endpoint);
  return moved;
}

static void announce(struct rdma_link *link) {
  const struct rdma_endpoint *endpoint = link->endpoint;
  rdma_link_set_state(link, LINK_OPEN);
  if (link->incoming)
    link->owner = endpoint->sink->accepted(endpoint->context, &link->base, link->peer.text);
  else
    endpoint->sink->connected(link->owner);
}

static void report_failure(struct rdma_link *link) {
  rdma_link_set_state(link, LINK_ENDED);
  link->endpoint->sink->failed(link->owner, failure_message(&link->fault), link->absent);
}

static void take_turn(struct rdma_link *link) {
  if (UNLIKELY(link->state != LINK_OPEN)) {
    if (link->state == LINK_ESTABLISHED)
      announce(link);
    if (link->incoming && !link->owner) {
      rdma_discard_link(link);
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

/* Links that got no landing stay ahead of the links that got one, so that all links share the
 * transit slab in turn. */
static bool place_bodies(struct rdma_endpoint *endpoint) {
  struct list asking;
  struct list served;
  list_init(&asking);
  list_init(&served);
  list_move_all(&asking, &endpoint->waiting);
  bool worked = false;
  for (struct list *entry; (entry = list_pop(&asking));) {
    bool deferred = false;
    bool placed = rdma_fetch_bodies(CONTAINER_OF(entry, struct rdma_link, in_waiting), &deferred);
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
  worked |= rdma_completions_take(endpoint) > 0;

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
  if (!endpoint->notifying && endpoint->failure.status == PSLITE_OK) {
    int number = endpoint->verbs->req_notify_cq(endpoint->completion_queue, 0);
    if (number)
      rdma_link_fail_all_after(endpoint, "ibv_req_notify_cq", number);
    endpoint->notifying = true;
    /* Completions that came before the request raise no event. */
    rdma_completions_drain(endpoint);
  }
  endpoint->sleeping = list_empty(&endpoint->ready) && !endpoint->room_made &&
                       !endpoint->set_aside_count &&
                       !(endpoint->retry_places && !list_empty(&endpoint->waiting));
  return endpoint->sleeping;
}
