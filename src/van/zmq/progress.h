/* Tells the sink what has become of a link whose connection has changed. */
#ifndef PSLITE_VAN_ZMQ_PROGRESS_H
#define PSLITE_VAN_ZMQ_PROGRESS_H

#include "van/zmq/zeromq.h"

/* Only `poll` calls this. It may free a link in the state ZEROMQ_LINK_ARRIVED. */
void zeromq_advance(struct zeromq_link *link);

#endif
