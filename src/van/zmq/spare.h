/* Keeps a listener working when the process has no free descriptors. ZeroMQ's I/O thread retries
 * a failed accept without a pause. The listener therefore keeps a spare descriptor, and closes
 * it when that happens. The I/O thread then accepts the waiting connections one at a time, and
 * the van refuses each because it cannot get a handle for it. */
#ifndef PSLITE_VAN_ZMQ_SPARE_H
#define PSLITE_VAN_ZMQ_SPARE_H

#include "van/zmq/zeromq.h"

/* Called after an accept has failed for lack of descriptors. It closes the spare, unless the
 * limit can be raised. */
void zeromq_release_spare(struct zeromq_endpoint *endpoint);

/* Opens the spare again, if it has been closed for a while. */
void zeromq_restore_spare(struct zeromq_endpoint *endpoint);

#endif
