#include "van/verbs/events.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

void rdma_events_wake(struct rdma_endpoint *endpoint) {
  eventfd_write(endpoint->wakeup_fd, 1);
}

void rdma_events_ignore(struct rdma_endpoint *endpoint, int source) {
  epoll_ctl(endpoint->base.fd, EPOLL_CTL_DEL, source, NULL);
}

void rdma_events_signal(struct rdma_endpoint *endpoint) {
  atomic_store(&endpoint->has_device_events, true);
  rdma_events_wake(endpoint);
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
    rdma_events_signal(endpoint);
  }
  if (link) {
    int none = NO_EVENT;
    atomic_compare_exchange_strong(&link->fatal_event, &none, (int)event->event_type);
    if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
      atomic_store(&link->drained, true);
    rdma_events_signal(link->endpoint);
  }
}

void rdma_events_read_device(struct rdma_van *van) {
  const struct verbs_calls *verbs = &van->device.libraries.verbs;
  struct ibv_async_event event;
  while (verbs->get_async_event(van->device.context, &event) == 0) {
    route_device_event(van, &event);
    verbs->ack_async_event(&event);
  }
  if (errno != EAGAIN && errno != EINTR)
    atomic_store(&van->device_failed, true);
}
