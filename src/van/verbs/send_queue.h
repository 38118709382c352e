/* A link's queue of SENDs and READs. Work is first queued, then posted to the device, and
 * retired when it has completed. */
#ifndef PSLITE_VAN_VERBS_SEND_QUEUE_H
#define PSLITE_VAN_VERBS_SEND_QUEUE_H

#include "van/verbs/rdma.h"

/* Queues a READ. The caller has checked that there is room. */
void rdma_send_queue_add_read(struct rdma_link *link, const struct rdma_work *work);

/* Posts all queued work with one call. */
void rdma_send_queue_post(struct rdma_link *link);

/* A credit message has arrived. */
void rdma_send_queue_take_credits(struct rdma_link *link);

/* The slot of a message has been posted again. Sends a credit message when one is due. */
void rdma_send_queue_owe_credit(struct rdma_link *link);

/* Retires the work up to and including `number`, which has completed. */
void rdma_send_queue_complete(struct rdma_link *link, uint64_t number);

/* Retires all the work of a link whose queue pair is gone. */
void rdma_send_queue_abandon(struct rdma_link *link);

/* Gives a send slot that the link held back to the endpoint. */
void rdma_send_queue_return_slot(struct rdma_link *link, int slot);

#endif
