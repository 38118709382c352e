/* Matches sends with receives. A send begins with an offer, which the receiver holds until one of
 * its receives takes it. A small message is part of the offer. A large one follows in pieces once
 * the offer has been answered, so it needs no memory but the receive's own buffer. */
#ifndef PSLITE_COMMUNICATOR_MESSAGES_H
#define PSLITE_COMMUNICATOR_MESSAGES_H

#include "communicator/state.h"

/* Starts the waiting sends and receives whose turn it is. */
void messages_start_waiting(pslite_communicator *communicator);

/* Takes ownership of an offer or a withdrawal. */
void messages_hear(pslite_communicator *communicator, struct notice *notice);

/* Fails the sends whose offers no receive has taken. */
void messages_reject_offers(pslite_communicator *communicator, const char *reason);

#endif
