/* Wakes RDMA endpoints, and passes the device's asynchronous events to the endpoints and links
 * that they concern. */
#ifndef PSLITE_VAN_VERBS_EVENTS_H
#define PSLITE_VAN_VERBS_EVENTS_H

#include "van/verbs/rdma.h"

/* Makes the endpoint's `fd` readable. Any thread may call it. */
void rdma_events_wake(struct rdma_endpoint *endpoint);

/* Has the endpoint's next thorough poll look for failures of the device and of its links. Any
 * thread may call it. */
void rdma_events_signal(struct rdma_endpoint *endpoint);

/* Removes a descriptor that cannot be read from the epoll set, where it would keep `fd` readable
 * forever. */
void rdma_events_ignore(struct rdma_endpoint *endpoint, int source);

/* Reads the device's events, and records each in the atomic fields of its endpoint or link. It
 * needs no lock. */
void rdma_events_read_device(struct rdma_van *van);

/* Has a sleeping lane poll, for work that came by no event. */
static inline void rdma_events_wake_if_asleep(struct rdma_endpoint *endpoint) {
  if (UNLIKELY(endpoint->sleeping))
    rdma_events_wake(endpoint);
}

#endif
