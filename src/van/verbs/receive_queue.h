/* Gives receive slots to the device: in the queue that an endpoint's links share, or in a queue for
 * each link. Nothing here calls the sink. */
#ifndef PSLITE_VAN_VERBS_RECEIVE_QUEUE_H
#define PSLITE_VAN_VERBS_RECEIVE_QUEUE_H

#include "van/verbs/rdma.h"

#define RECEIVE_CHAIN 32 /* the most slots that one call posts */

/* Fills the shared queue, or else divides the endpoint's receive slots into a block for each
 * link. */
pslite_status rdma_receive_queue_open(struct rdma_endpoint *endpoint, struct error *error);

/* Posts slots to the shared queue. Returns 0 or an errno value. */
int rdma_receive_queue_post_shared(struct rdma_endpoint *endpoint, const unsigned *slots,
                                   unsigned count);

/* Finds the slots for a link. Give them back once its queue pair is gone. */
pslite_status rdma_receive_queue_take_slots(struct rdma_link *link, struct error *error);
void rdma_receive_queue_give_slots(struct rdma_link *link);

/* Fills the link's own queue, if it has one. Its queue pair must have left the state RESET. */
pslite_status rdma_receive_queue_fill(struct rdma_link *link, struct error *error);

/* Posts a slot to the link's own queue again. A device may refuse that once the queue pair has
 * failed, while messages are still in the completion queue. So a refusal returns false and is only
 * recorded, and a later poll ends the link. */
bool rdma_receive_queue_post_again(struct rdma_link *link, unsigned slot);

#endif
