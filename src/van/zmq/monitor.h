/* Follows ZeroMQ's connections through the events of a channel's monitor socket. Nothing here
 * calls the sink: a link that has changed is put on the endpoint's `changed` list. */
#ifndef PSLITE_VAN_ZMQ_MONITOR_H
#define PSLITE_VAN_ZMQ_MONITOR_H

#include "van/zmq/zeromq.h"

/* Applies the waiting events to the channel's links, and takes a handle for each new connection.
 * Returns whether there were any events. */
bool zeromq_read_monitor(struct zeromq_channel *channel);

/* The same, as the `serve` function of a channel's monitor. */
bool zeromq_serve_monitor(struct zeromq_source *source);

/* Opens the listener's spare descriptor again, if it has been closed for a while. */
void zeromq_restore_spare(struct zeromq_endpoint *endpoint);

#endif
