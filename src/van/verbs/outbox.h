/* Packs the frames that a link sends into messages. A small message is sent inline, and a larger
 * one is built in one of the endpoint's send slots. */
#ifndef PSLITE_VAN_VERBS_OUTBOX_H
#define PSLITE_VAN_VERBS_OUTBOX_H

#include "van/verbs/rdma.h"

/* The van's `reserve`, `send` and `flush` operations. */
void *rdma_outbox_reserve(struct van_link *base, size_t head_size);
void rdma_outbox_send(struct van_link *base, size_t head_size, const struct span *body);
void rdma_outbox_flush(struct van_link *base);

/* Gives back the slots of a link whose queue pair is gone. */
void rdma_outbox_abandon(struct rdma_link *link);

#endif
