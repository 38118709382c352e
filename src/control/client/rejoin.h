/* How a node of a running job outlives its scheduler. When the session ends, the node connects to
 * the same address until a scheduler answers, tells it what it knows, and waits for it to take the
 * job up (scheduler/recovery.c). It then repeats what the old scheduler left unanswered.
 *
 * A barrier passes exactly once, even if the old scheduler had told only some of the nodes. Each
 * node counts how often each barrier has passed, and the new scheduler announces the highest count.
 * A node that is behind waits at a barrier that has passed.
 *
 * For the control thread, which holds the client's lock. The lock is released for events and logs.
 */
#ifndef PSLITE_CONTROL_CLIENT_REJOIN_H
#define PSLITE_CONTROL_CLIENT_REJOIN_H

#include "control/client/client.h"

void rejoin_on_welcome(struct client *client, const Ctl__Welcome *welcome);

/* The session has ended. Returns false if no scheduler can return, so the caller must lose it. */
bool rejoin_on_closed(struct client *client);

/* Returns whether the node has a reason to bear the scheduler's silence. */
bool rejoin_on_tick(struct client *client, bool is_silent);

void rejoin_on_connected(struct client *client);

/* These two return PSLITE_PROTOCOL unless the client is in CONTACT_REJOINING. */
pslite_status rejoin_on_recall(struct client *client, struct error *error);
pslite_status rejoin_on_resumption(struct client *client, const Ctl__Resumption *resumption,
                                   struct error *error);

/* Stops waiting, and counts the scheduler as lost. `reason` is a sentence. */
void rejoin_give_up(struct client *client, const char *reason);

#endif
