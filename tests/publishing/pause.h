/* Stops a node just before it issues a chosen request of a publish or a fetch. The thread that
 * stops is the one that drives the node's links, so the test must not wait for that node's tickets
 * meanwhile. Only the main thread calls these functions. */
#ifndef PSLITE_TESTS_PUBLISHING_PAUSE_H
#define PSLITE_TESTS_PUBLISHING_PAUSE_H

#include "publishing/protocol.h"
#include "support/harness.h"

/* In place of a command: a piece that is neither the first of its call nor the first of a stripe.
 */
#define LATER_PIECE 1

/* The node stops before each such request, until pause_end. A node that leaves goes on. */
void pause_before(pslite_node *node, int32_t command);
bool pause_is_reached(void);

/* Lets the stopped request go. Unless `status` is PSLITE_OK, the request fails with it instead. */
void pause_pass(pslite_status status);

void pause_end(void);

#endif
