/* Writes and checks the private data of a connect and of its accept.
 *
 * Some devices let the peer READ as soon as a connection exists, whatever its access flags say. So
 * each end proves the job's secret before its peer readies a queue pair. A proof is a hash that is
 * keyed with the secret. It covers the direction, the rest of the hello, both IP addresses and the
 * listener's port. A listener takes each nonce once, and its accept repeats the nonce, so neither
 * hello can be used a second time. */
#ifndef PSLITE_VAN_VERBS_HELLO_H
#define PSLITE_VAN_VERBS_HELLO_H

#include "van/verbs/rdma.h"

/* An incoming link must have taken its peer's hello first. */
struct rdma_hello rdma_hello_write(struct rdma_link *link);

/* Checks a request that has arrived on `id`, and uses up its nonce. A wrong proof, and nothing
 * else, is PSLITE_REFUSED. */
pslite_status rdma_hello_check_request(struct rdma_endpoint *endpoint, struct rdma_cm_id *id,
                                       const struct rdma_hello *hello, struct error *error);

pslite_status rdma_hello_check_answer(const struct rdma_link *link, const struct rdma_hello *hello,
                                      struct error *error);

/* Sets the link's sizes and credits from its peer's hello, which has been checked. */
void rdma_hello_take(struct rdma_link *link, const struct rdma_hello *hello);

#endif
