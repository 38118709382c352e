/* An RDMA link's state and its failure. Nothing here calls the sink. */
#ifndef PSLITE_VAN_VERBS_LINK_H
#define PSLITE_VAN_VERBS_LINK_H

#include "van/verbs/rdma.h"

/* Creates a link in the state LINK_RESOLVING, without a queue pair. Returns NULL and sets the
 * message if there is no memory. */
struct rdma_link *rdma_link_create(struct rdma_endpoint *endpoint, const struct sockaddr *peer,
                                   struct error *error);

/* The only function that changes a link's state. It updates the endpoint's lists and counts to
 * match. */
void rdma_link_set_state(struct rdma_link *link, enum link_state state);

/* Records why the link has ended, unless a reason is recorded already. `poll` reports it to the
 * sink. */
void rdma_link_fail(struct rdma_link *link, const char *format, ...) PRINTF_LIKE(2, 3);

/* As rdma_link_fail, for a cause on this host. The peer sees only a disconnection, and a
 * listener has no request that would report the cause. So the first such failure of an accepted
 * link is also logged. */
void rdma_link_fail_here(struct rdma_link *link, const char *format, ...) PRINTF_LIKE(2, 3);

/* Fails every link of the endpoint, and every link that is attempted later. */
void rdma_link_fail_all(struct rdma_endpoint *endpoint, const char *format, ...) PRINTF_LIKE(2, 3);

/* As rdma_link_fail_all, for a library call that failed with the errno value `number`. */
void rdma_link_fail_all_after(struct rdma_endpoint *endpoint, const char *call, int number);

/* Gives the link a turn with the sink in the next `poll`. */
static inline void rdma_link_make_ready(struct rdma_link *link) {
  if (list_empty(&link->in_ready))
    list_append(&link->endpoint->ready, &link->in_ready);
}

#endif
