#include "van/verbs/stop.h"

#include "van/verbs/events.h"
#include "van/verbs/link.h"
#include "van/verbs/outbox.h"
#include "van/verbs/pair.h"

#include <stdlib.h>

bool rdma_stop_link(struct van_link *base) {
  struct rdma_link *link = rdma_link_of(base);
  struct rdma_endpoint *endpoint = link->endpoint;
  rdma_link_set_state(link, LINK_ENDED);
  if (link->fault.status == PSLITE_OK)
    link->fault.status = PSLITE_CANCELLED;
  if (link->pair) {
    /* This call fails if the link never connected. Destroying the id then tells the peer. */
    endpoint->cm->disconnect(link->id);
    rdma_pair_destroy(link);
  }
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
