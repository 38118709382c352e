/* A node's mailbox receives the requests for all of the node's communicators. It is made when the
 * first communicator opens. Until then the senders hold their requests back, as they do for any
 * application that has no handler yet. */
#ifndef PSLITE_COMMUNICATOR_MAILBOX_H
#define PSLITE_COMMUNICATOR_MAILBOX_H

#include "communicator/state.h"

/* Returns the node's mailbox, and starts it on first use. The lock must not be held. */
pslite_status mailbox_open(pslite_node *node, struct mailbox **opened, struct error *error);

/* Returns the communicator with that id, and makes an unopened one if there is none. Returns NULL
 * if there is no memory. */
pslite_communicator *mailbox_find(struct mailbox *mailbox, uint64_t id);

#endif
