/* Reads an endpoint's completions and events. It calls no sink: the links that are concerned get a
 * turn afterwards. */
#ifndef PSLITE_VAN_FABRIC_COMPLETIONS_H
#define PSLITE_VAN_FABRIC_COMPLETIONS_H

#include "van/fabric/fabric.h"

/* Lets the provider work, and takes a bounded number of completions. Returns whether it took any.
 */
bool fabric_completions_take(struct fabric_endpoint *endpoint);

/* Logs the errors that belong to no operation. */
void fabric_completions_read_events(struct fabric_endpoint *endpoint);

#endif
