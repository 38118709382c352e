/* Starts outgoing links of the zmq van. progress.c reports how each attempt ends. */
#ifndef PSLITE_VAN_ZMQ_DIAL_H
#define PSLITE_VAN_ZMQ_DIAL_H

#include "van/zmq/zeromq.h"

/* The van's `connect` operation. */
pslite_status zeromq_connect(struct van_endpoint *base, const struct van_address *address,
                             void *owner, struct van_link **result, struct error *error);

#endif
