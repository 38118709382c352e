/* What a node does on its control thread: it passes each event of the control plane to the part of
 * the node that handles it. */
#ifndef PSLITE_NODE_CONTROL_EVENTS_H
#define PSLITE_NODE_CONTROL_EVENTS_H

#include "control/control.h"

/* Their context is the pslite_node. */
extern const struct control_events node_control_events;

#endif
